"""Score on one machine.

With a costly model, one thread reads and tokenises, one runs the model and one writes. With a cheap one,
worker processes score and format whole chunks, which this process reads and writes.
"""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, TypeVar

import pyarrow as pa

from mpd.errors import MPDError
from mpd.inference.model import Model
from mpd.machine import allowed_cpus
from mpd.serving.batch.calls import expected_calls
from mpd.serving.batch.layout import SurveyNeeded, confirming, full_survey, guessed_survey
from mpd.serving.batch.outputs import Output, Spool
from mpd.serving.batch.processes import process_pool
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
from mpd.serving.batch.workspace import ResumePoint, Workspace, check_unchanged, identify, stamp, workspace
from mpd.serving.forking import CAN_FORK, check_off_gpu, check_workers
from mpd.tables.chunks import Chunk
from mpd.tables.sources import Source, find_sources, is_gzip
from mpd.tables.survey import survey
from mpd.tables.writing import TEXT_FORMATS, Writer, output_format

MAX_WORKERS = 8  # by default, as one process can't read for more
MIN_SHARED_BYTES = 500_000  # a smaller input is scored in less time than workers take to start

T = TypeVar("T")


class _Unfilled(Exception):
    """Some rows fell back. Raising it keeps the checkpoint, by which a second run knows its own output."""


def score_to_file(
    model: Model, request: Request, listener: Listener = SILENT, workers: int | None = None
) -> Summary:
    """Score into `request.out`, resuming an interrupted run of the same request if there is one.

    `workers` is the number of processes. By default, only a cheap model gets more than one.
    """
    out = Path(request.out).expanduser()
    if out.is_dir():
        raise MPDError(f"{out} is a folder. Give --out a file's name, such as {out / 'scored.csv'}.")
    form = output_format(out, request.output_format)
    scorer = ChunkScorer.of(model, request)
    sources = find_sources(request.source, request.options)
    with suppress(_Unfilled), workspace(request, sources) as work:
        sources = [work.copy_of(source, n) if source.is_pipe else source for n, source in enumerate(sources)]
        run = _Run(scorer, sources, form, listener, _worker_count(scorer, sources, workers))
        if (summary := run.publish(work)).fallback:
            raise _Unfilled
    return summary


def score_to_stream(
    model: Model, request: Request, stream: IO[bytes], listener: Listener = SILENT, workers: int | None = None
) -> Summary:
    """Score into a pipe, a chunk at a time. Nothing is kept, so nothing can be resumed."""
    scorer = ChunkScorer.of(model, request)
    sources = find_sources(request.source, request.options)
    usual = {"tsv": "tsv", "jsonl": "jsonl", "json": "jsonl"}.get(sources[0].format, "csv")
    if (form := request.output_format or usual) not in TEXT_FORMATS:
        raise MPDError(f"The {form} format can't be streamed. Give --out a file's name.")
    run = _Run(scorer, sources, form, listener, _worker_count(scorer, sources, workers))
    chunks, total = run.read(sources), None
    if any(source.is_pipe for source in sources):
        surveyed = survey([first := next(chunks)])
        chunks = chain([first], chunks)
    else:
        surveyed = survey(run.read(sources))
        total = surveyed.rows
    writer = Writer(form, surveyed, scorer.schema, exact_cells=request.options.exact_cells)
    output = Output(stream, writer, Summary.empty(model.limits))
    stream.write(output.writer.header())
    run.score(chunks, output, total)
    require_scored_rows(output.summary)
    return output.summary


def _worker_count(scorer: ChunkScorer, sources: Sequence[Source], asked: int | None) -> int:
    check_workers(asked)
    if asked:
        if asked > 1:
            check_off_gpu(scorer.encoders)
            if scorer.model.hosted:
                raise MPDError(
                    "One process makes its calls side by side, and counts them. Leave out --workers."
                )
        return asked
    size = sum(MIN_SHARED_BYTES if source.is_pipe else stamp(source.path)[0] for source in sources)
    if not (CAN_FORK and scorer.is_cheap and size >= MIN_SHARED_BYTES):
        return 1
    return min(getattr(scorer.encoders[0], "threads", allowed_cpus()), MAX_WORKERS)


@dataclass(frozen=True)
class _Run:
    scorer: ChunkScorer
    sources: list[Source]
    form: str  # of the output
    listener: Listener
    workers: int

    def read(self, sources: Sequence[Source]) -> Iterator[Chunk]:
        scorer = self.scorer
        return input_chunks(sources, scorer.request.options, scorer.model.pairs, scorer.schema)

    def publish(self, work: Workspace) -> Summary:
        """Resume the work or start it, and give the finished file the target's name."""
        request, stamps = self.scorer.request, [stamp(source.path) for source in self.sources]
        identity = identify(request, self.sources, self.scorer.model.fingerprint, "local")
        point = work.resume(identity, request, self.listener)
        replaces = point.replaces if point else None
        if point and work.is_published(point):
            if not (summary := Summary(**point.state["summary"])).fallback:
                return summary
            self.listener.note(f"Filling in {summary.fallback:,} rows. Answers that are cached take no call.")
            point, replaces = None, stamp(work.target)
        work.check_target(request.overwrite or replaces == stamp(work.target))
        if point and Spool.is_whole(work, point):
            self.listener.note(f"Going on from the checkpoint in {work.folder}.")
        else:
            point = self.start(work, identity, guess=self.scorer.is_cheap and self.form != "xlsx")
        try:
            spool = self.fill_spool(work, replace(point, replaces=replaces))
        except SurveyNeeded:
            spool = self.fill_spool(work, self.start(work, identity, guess=False))
        check_unchanged(work, self.sources, stamps)
        work.require_scored_rows(spool.summary)
        finished = spool.writer.finish(spool.path, work.files / "finished")
        work.publish(finished, spool.resume_point, request.overwrite or replaces == stamp(work.target))
        spool.path.unlink(missing_ok=True)
        return spool.summary

    def start(self, work: Workspace, identity: dict[str, str], guess: bool) -> ResumePoint:
        """Drop any earlier work, and settle the columns.

        A pass over the whole input finds its faults before hours are spent on it. For a cheap model that
        pass would be a large part of the run, so the columns are a `guess` from the first rows.
        """
        work.start()
        if guess:
            return ResumePoint(identity, guessed_survey(self.read, self.sources), {}, guessed=True)
        return ResumePoint(identity, full_survey(self.read(self.sources), self.form, self.scorer.schema), {})

    def fill_spool(self, work: Workspace, resume_point: ResumePoint) -> Spool:
        """Score all the rows after the resume point, and save a last checkpoint."""
        request, surveyed = self.scorer.request, resume_point.surveyed
        packed = is_gzip(Path(request.out))
        writer = Writer(self.form, surveyed, self.scorer.schema, packed, request.options.exact_cells)
        with Spool.opened(work, resume_point, writer, Summary.empty(self.scorer.model.limits)) as spool:
            chunks: Iterable[Chunk] = islice(self.read(self.sources), spool.chunks, None)
            if resume_point.guessed:
                chunks = confirming(chunks, surveyed, self.form)
            self.score(chunks, spool, surveyed.rows or None, resume_point.scores)
            spool.save()
        self.listener.progress(spool.summary.rows, spool.summary.rows)
        return spool

    def score(
        self, chunks: Iterable[Chunk], output: Output, total: int | None, known: pa.Table | None = None
    ) -> None:
        """Score chunks into `output`. `known` holds the first chunk's scores from an interrupted run."""
        if self.scorer.model.hosted and (first := next(chunks := iter(chunks), None)) is not None:
            texts = [None if error else text for text, error in zip(*self._texts(first), strict=True)]
            if note := expected_calls(self.scorer.model, texts, total and total - output.summary.rows):
                self.listener.note(note)
            chunks = chain([first], chunks)
        if self.workers > 1 or self.scorer.is_cheap:
            self._score_whole_chunks(chunks, output, total)
        else:
            self._score_in_slices(chunks, output, total, known)

    def _score_whole_chunks(self, chunks: Iterable[Chunk], output: Output, total: int | None) -> None:
        def score(chunk: Chunk) -> tuple[Summary, bytes]:
            added, summary = self.scorer.whole(*self._texts(chunk)), Summary.empty(self.scorer.model.limits)
            summary.add(added, chunk.place)
            return summary, output.writer.encode(chunk, added)

        def write(results: Iterable[tuple[Summary, bytes]]) -> None:
            self.listener.progress(output.summary.rows, total)
            for summary, data in results:
                output.append(data, summary)
                self.listener.progress(output.summary.rows, total and max(total, output.summary.rows))

        if self.workers == 1:
            with _prefetched(chunks) as ahead:
                return write(map(score, ahead))
        with (
            process_pool(score, self.workers) as submit,
            _prefetched(map(submit, chunks), 3 * self.workers) as futures,
        ):
            write(map(Future.result, futures))

    def _score_in_slices(
        self, chunks: Iterable[Chunk], output: Output, total: int | None, known: pa.Table | None
    ) -> None:
        scorer, listener = self.scorer, self.listener

        def prepare(chunk: Chunk) -> tuple[Chunk, SortedChunk]:
            return chunk, scorer.prepare(*self._texts(chunk))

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

    def _texts(self, chunk: Chunk) -> tuple[list[Any], list[str | None]]:
        return texts_and_errors(chunk, self.scorer.request.options, self.scorer.model.pairs)


@contextmanager
def _prefetched(items: Iterable[T], steps: int = 1) -> Iterator[Iterator[T]]:
    """Iterate over `items` some `steps` ahead, in a thread. Its exceptions are raised in the caller."""
    ready: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
    wanted, stopped = threading.Semaphore(steps - 1), threading.Event()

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
