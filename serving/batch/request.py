"""A scoring request, and reading and checking its input."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import pyarrow as pa

from mpd.errors import MPDError
from mpd.serving.batch.results import Summary
from mpd.tables.chunks import CHUNK_ROWS, Chunk
from mpd.tables.options import TableOptions, plain
from mpd.tables.reading import read_chunks
from mpd.tables.sources import Source
from mpd.texts import all_valid, problem


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `mpd score` that decide what is written."""

    source: str
    out: str
    options: TableOptions = field(default_factory=TableOptions)
    output_format: str | None = None
    threshold: float | None = None
    max_novelty: float | None = None
    prefix: str = ""
    overwrite: bool = False
    fallback: bool = True  # whether an earlier stage answers the rows that a hosted one fails on
    api_timeout: float | None = None  # seconds for a call to a hosted model

    def __post_init__(self) -> None:
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise MPDError(f"--threshold is a probability, from 0 to 1, not {self.threshold}.")
        if self.max_novelty is not None and not 0 <= self.max_novelty <= 1:
            raise MPDError(f"--max-novelty is a share, from 0 to 1, not {self.max_novelty}.")

    def shows_novelty(self, stored_limit: float | None) -> bool:
        """Whether the output has a novelty column. It does if novelty has any limit, even 1."""
        return self.max_novelty is not None or stored_limit is not None


@dataclass(frozen=True)
class Listener:
    """Callbacks for a run's messages and progress."""

    note: Callable[[str], None] = lambda message: None
    progress: Callable[[int, int | None], None] = lambda done, total: None  # in rows; a pipe has no total


SILENT = Listener()


def input_chunks(
    sources: Iterable[Source], options: TableOptions, pairs: bool, added: pa.Schema, count: int = CHUNK_ROWS
) -> Iterator[Chunk]:
    """Yield every file's chunks. Raise if a text column is missing, or an `added` column exists already."""
    if options.text2_column and not pairs:
        raise MPDError("This classifier takes single texts, not pairs. Leave out --text2-column.")
    new = set(map(plain, added.names))
    for source in sources:
        chunks = read_chunks(source, options, count)
        first = next(chunks)
        if len(first):
            first.require_texts(options, pairs)
        for chunk in chain([first], chunks):
            if taken := [name for name in chunk.columns if plain(name) in new]:
                raise MPDError(
                    f"{source.name} already has a column {taken[0]!r}, which scoring adds. "
                    "To keep both, name the new columns with --prefix, such as --prefix new_."
                )
            yield chunk


def require_scored_rows(summary: Summary) -> None:
    """Raise if the input has rows and every one of them failed."""
    if summary.rows and summary.failed == summary.rows:
        raise MPDError(
            f"No row could be scored, of {summary.rows:,}. The first is {summary.failures[0]}.\n"
            "Check that --text-column names the column of texts."
        )


def texts_and_errors(chunk: Chunk, options: TableOptions, pairs: bool) -> tuple[list[Any], list[str | None]]:
    """Return each row's text, and its error, which is None if the row can be scored."""
    texts = chunk.texts(options, pairs)
    errors: list[str | None] = [None] * len(texts) if all_valid(texts) else list(map(problem, texts))
    for index, reason in chunk.problems.items():
        errors[index] = reason
    return texts, errors
