"""Write the rows that are most worth labelling to a table, for a person to fill in and `mpd add` to read."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from mpd.files import staged
from mpd.inference.model import Model
from mpd.serving.batch.request import input_chunks, texts_and_errors
from mpd.serving.batch.results import added_schema
from mpd.tables.chunks import Chunk
from mpd.tables.options import TableOptions, plain
from mpd.tables.sources import find_sources, is_gzip
from mpd.tables.survey import survey
from mpd.tables.writing import Writer, output_format
from mpd.texts import Text
from mpd.training.suggestion import suggest

ADDED = "label", "prediction", "confidence"  # they take the place of any columns of the input so named


def write_suggestions(
    model: Model,
    source: str,
    options: TableOptions,
    out: Path,
    count: int,
    sample: int | None = None,
    format_name: str | None = None,
) -> int:
    """Write the table, and return its number of rows. Rows whose text can't be read are skipped."""
    form, sources = output_format(out, format_name), find_sources(source, options)
    # A file is read twice, so that its size doesn't matter. A pipe can't be.
    piped = any(one.path is None or one.is_pipe for one in sources)
    held = list(input_chunks(sources, options, model.pairs, pa.schema([]))) if piped else None

    def chunks() -> Iterable[Chunk]:
        return held or input_chunks(sources, options, model.pairs, pa.schema([]))

    def texts(chunks: Iterable[Chunk]) -> Iterator[Text | None]:
        for chunk in chunks:
            found, errors = texts_and_errors(chunk, options, model.pairs)
            yield from (None if error else text for text, error in zip(found, errors, strict=True))

    with staged(out, [one.path for one in sources]) as new:
        rows = _rows_at(chunks(), suggest(model, texts(chunks()), count, True, sample))
        # These are the very texts that a cascade hands on, and a hint is not worth a paid call.
        stages = [model.first, *(stage for stage in model.stages[1:] if not stage.hosted)]
        cached = replace(model, stages=[replace(one, embedder=one.embedder.cached()) for one in stages])
        scores = cached.score([text for text in texts(rows) if text])
        answers = added_schema(model.space, "").types[:2]
        schema = pa.schema(zip(ADDED, [pa.string(), *answers], strict=True))
        added = pa.table([[None] * len(rows), scores.predictions, scores.confidence], schema=schema)
        rows = [_without_added(row) for row in rows]
        writer = Writer(form, survey(rows), schema, is_gzip(out), options.exact_cells)
        spool = new.with_name("spool")  # in the private work folder, which is removed at the end
        encoded = (writer.encode(row, added.slice(index, 1)) for index, row in enumerate(rows))
        spool.write_bytes(writer.header() + b"".join(encoded))
        writer.finish(spool, new).replace(new)
    return len(rows)


def _rows_at(chunks: Iterable[Chunk], indices: list[int]) -> list[Chunk]:
    """Return the rows at `indices`, in that order, each as a chunk of its own."""
    found, start = {}, 0
    for chunk in chunks:
        for at in [index - start for index in indices if 0 <= index - start < len(chunk)]:
            columns = {name: column[at : at + 1] for name, column in chunk.columns.items()}
            found[start + at] = Chunk(chunk.source, [chunk.numbers[at]], columns, titles=chunk.titles)
        start += len(chunk)
    return [found[index] for index in indices]


def _without_added(row: Chunk) -> Chunk:
    kept = {
        name: column for name, column in row.columns.items() if plain(row.titles.get(name, name)) not in ADDED
    }
    return replace(row, columns=kept)
