"""Score on one machine. One thread reads and tokenises, one runs the model and one writes."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, TypeVar

import pyarrow as pa

from mpd.errors import MPDError
from mpd.inference.model import Model
from mpd.serving.batch.outputs import Output, Spool
from mpd.serving.batch.request import (
    SILENT,
    Listener,
    Request,
    input_chunks,
    require_scored_rows,
    texts_and_errors,
)
from mpd.serving.batch.results import Summary
from mpd.serving.batch.slices import ChunkScorer, SortedChunk
from mpd.serving.batch.workspace import ResumePoint, check_unchanged, identify, stamp, workspace
from mpd.tables.chunks import Chunk
from mpd.tables.sources import Source, find_sources, is_gzip
from mpd.tables.survey import Survey, survey
from mpd.tables.writing import TEXT_FORMATS, Writer, output_format

T = TypeVar("T")


def score_to_file(model: Model, request: Request, listener: Listener = SILENT) -> Summary:
    """Score into `request.out`, resuming an interrupted run of the same request if there is one."""
    out = Path(request.out).expanduser()
    if out.is_dir():
        raise MPDError(f"{out} is a folder. Give --out a file's name, such as {out / 'scored.csv'}.")
    form = output_format(out, request.output_format)
    scorer = ChunkScorer.of(model, request)
    sources = find_sources(request.source, request.options)
    with workspace(request, sources) as work:
        sources = [work.copy_of(source, n) if source.is_pipe else source for n, source in enumerate(sources)]
        stamps = [stamp(source.path) for source in sources]
        identity = identify(request, sources, model.fingerprint, "local")
        resume_point = work.resume(identity, request, listener)
        if resume_point and work.is_published(resume_point):
            return Summary(**resume_point.state["summary"])
        work.check_target(request.overwrite)
        if resume_point and Spool.is_whole(work, resume_point):
            listener.note(f"Going on from the checkpoint in {work.folder}.")
        else:
            resume_point = ResumePoint(identity, _first_pass(sources, scorer, request, form), {})
            work.start()
        writer = Writer(form, resume_point.surveyed, scorer.schema, is_gzip(out), request.options.exact_cells)
        with Spool.opened(work, resume_point, writer, Summary.empty(model.limits)) as spool:
            chunks = islice(_chunks(sources, scorer, request), spool.chunks, None)
            _score_chunks(
                chunks, scorer, request, spool, listener, resume_point.surveyed.rows, resume_point.scores
            )
            resume_point = spool.save()
        check_unchanged(work, sources, stamps)
        work.require_scored_rows(spool.summary)
        work.publish(writer.finish(spool.path, work.files / "finished"), resume_point, request.overwrite)
        return spool.summary


def score_to_stream(
    model: Model, request: Request, stream: IO[bytes], listener: Listener = SILENT
) -> Summary:
    """Score into a pipe, a chunk at a time. Nothing is kept, so nothing can be resumed."""
    scorer = ChunkScorer.of(model, request)
    sources = find_sources(request.source, request.options)
    usual = {"tsv": "tsv", "jsonl": "jsonl", "json": "jsonl"}.get(sources[0].format, "csv")
    if (form := request.output_format or usual) not in TEXT_FORMATS:
        raise MPDError(f"The {form} format can't be streamed. Give --out a file's name.")
    chunks, total = _chunks(sources, scorer, request), None
    if any(source.is_pipe for source in sources):
        surveyed = survey([first := next(chunks)])
        chunks = chain([first], chunks)
    else:
        surveyed = _first_pass(sources, scorer, request, form)
        total = surveyed.rows
    writer = Writer(form, surveyed, scorer.schema, exact_cells=request.options.exact_cells)
    output = Output(stream, writer, Summary.empty(model.limits))
    stream.write(output.writer.header())
    _score_chunks(chunks, scorer, request, output, listener, total)
    require_scored_rows(output.summary)
    return output.summary


def _score_chunks(
    chunks: Iterable[Chunk],
    scorer: ChunkScorer,
    request: Request,
    output: Output,
    listener: Listener,
    total: int | None,
    known: pa.Table | None = None,
) -> None:
    """Score chunks into `output`. `known` holds the first chunk's scores from an interrupted run."""

    def prepare(chunk: Chunk) -> tuple[Chunk, SortedChunk]:
        return chunk, scorer.prepare(*texts_and_errors(chunk, request.options, scorer.model.pairs))

    def write(chunk: Chunk, sorted_chunk: SortedChunk, scores: pa.Table) -> None:
        if len(scores) == len(sorted_chunk.order):
            output.write(chunk, scorer.added(sorted_chunk, scores))
        else:
            output.keep(scores)

    done = output.summary.rows
    with _prefetched(map(prepare, chunks)) as sorted_chunks, _in_background(write) as write_later:
        for chunk, sorted_chunk in sorted_chunks:
            listener.progress(done + sorted_chunk.rows_done(len(known or ())), total)
            for scores in scorer.run(sorted_chunk, known):
                write_later(chunk, sorted_chunk, scores)
                listener.progress(done + sorted_chunk.rows_done(len(scores)), total)
            done, known = done + len(chunk), None


def _chunks(sources: list[Source], scorer: ChunkScorer, request: Request) -> Iterator[Chunk]:
    return input_chunks(sources, request.options, scorer.model.pairs, scorer.schema)


def _first_pass(sources: list[Source], scorer: ChunkScorer, request: Request, form: str) -> Survey:
    chunks = _chunks(sources, scorer, request)
    if form == "xlsx":
        from mpd.tables.workbook_writing import fitting

        chunks = fitting(chunks, len(scorer.schema))
    return survey(chunks)


@contextmanager
def _prefetched(items: Iterable[T]) -> Iterator[Iterator[T]]:
    """Iterate over `items` one step ahead, in a thread. Its exceptions are raised in the caller."""
    ready: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
    wanted, stopped = threading.Semaphore(0), threading.Event()

    def produce() -> None:
        try:
            for item in items:
                ready.put(("item", item))
                wanted.acquire()
                if stopped.is_set():
                    return
            ready.put(("end", None))
        except BaseException as error:
            ready.put(("error", error))

    def consume() -> Iterator[T]:
        while (message := ready.get())[0] == "item":
            wanted.release()
            yield message[1]
        if message[0] == "error":
            raise message[1]

    # A daemon, because it may be waiting on a pipe that never closes.
    thread = threading.Thread(target=produce, daemon=True)
    thread.start()
    try:
        yield consume()
    finally:
        stopped.set()
        wanted.release()
        thread.join(timeout=2)


@contextmanager
def _in_background(function: Callable[..., None]) -> Iterator[Callable[..., None]]:
    """Wrap `function` to run in a thread. Each call waits for the last one, and raises its exception."""
    calls: list[Future[None]] = []
    with ThreadPoolExecutor(1) as pool:

        def call(*args: Any) -> None:
            if calls:
                calls.pop().result()
            calls.append(pool.submit(function, *args))

        yield call
        if calls:
            calls.pop().result()
