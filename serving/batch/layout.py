"""The output's columns and their types: from a pass over the whole input, or from its first rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from mpd.errors import MPDError
from mpd.tables.chunks import Chunk
from mpd.tables.sources import Source, is_gzip
from mpd.tables.survey import Survey, survey

_SAMPLE = 1 << 20  # bytes, whose lines give the mean length of a row

Reader = Callable[[Sequence[Source]], Iterator[Chunk]]


class SurveyNeeded(Exception):
    """The first rows did not tell enough of the input."""


def full_survey(chunks: Iterable[Chunk], form: str, added: pa.Schema) -> Survey:
    if form == "xlsx":
        from mpd.tables.workbook_writing import fitting

        chunks = fitting(chunks, len(added))
    return survey(chunks)


def guessed_survey(read: Reader, sources: Sequence[Source]) -> Survey:
    """The survey of the first chunks. Its `rows` are an estimate, or 0 if there is none."""
    # Two files are enough for `survey` to see that there are several.
    found = survey(next(read([source])) for source in sources[:2])
    return replace(found, rows=_estimated_rows(sources))


def confirming(chunks: Iterable[Chunk], guess: Survey, form: str) -> Iterator[Chunk]:
    """Yield the chunks, or raise `SurveyNeeded` at one that the guess does not hold for or that is faulty."""
    types = dict(zip(guess.schema.names, guess.schema.types, strict=True))
    try:
        for chunk in chunks:
            if form != "jsonl":  # there, each row names its own columns
                if not (
                    chunk.columns.keys() <= types.keys() and chunk.titles.items() <= guess.titles.items()
                ):
                    raise SurveyNeeded
                typed = survey([chunk]).schema if form == "parquet" else ()
                if any(column.type not in (types[column.name], pa.null()) for column in typed):
                    raise SurveyNeeded
            yield chunk
    except MPDError:  # the survey reports it, and leaves no checkpoint in the way of a corrected input
        raise SurveyNeeded from None


def _estimated_rows(sources: Sequence[Source]) -> int:
    paths, form = [Path(str(source.path)) for source in sources], sources[0].format
    if form in ("json", "xlsx", "document") or any(map(is_gzip, paths)):
        return 0
    if form == "parquet":
        rows, size = pq.read_metadata(paths[0]).num_rows, paths[0].stat().st_size
    else:
        with paths[0].open("rb") as file:
            sample = file.read(_SAMPLE)
        rows, size = sample.count(b"\n"), len(sample)
    return rows * sum(path.stat().st_size for path in paths) // max(size, 1)
