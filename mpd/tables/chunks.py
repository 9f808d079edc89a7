"""Some rows of a table, whatever its format, and the columns that matter in them."""

import base64
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from mpd.errors import MPDError
from mpd.tables.sources import Source

CHUNK_ROWS = 4096
CHUNK_SIZE = 8_000_000  # characters, or bytes of Parquet
MAX_COLUMNS = 16_384  # as in Excel

T = TypeVar("T")


@dataclass(frozen=True)
class Chunk:
    source: Source
    numbers: list[int]  # each row's number in its file, as a spreadsheet or an editor shows it
    columns: dict[str, Any]  # lists, or Arrow arrays from Parquet, so that no type is lost
    problems: dict[int, str] = field(default_factory=dict)  # malformed rows, by position
    titles: dict[str, str] = field(default_factory=dict)  # the header's words for columns that share a name
    objects: list[str] | None = None  # from JSON, each row as it was written
    metadata: dict[bytes, bytes] | None = None  # from Parquet

    def __len__(self) -> int:
        return len(self.numbers)

    def place(self, index: int) -> str:
        unit = "line" if self.source.format in ("jsonl", "txt") else "row"
        return f"{self.source.name}, {unit} {self.numbers[index]}"

    def find(self, name: str) -> list[str]:
        """The columns that the user may mean by `name`, whatever their letter case and spaces."""
        return [key for key in self.columns if plain(name) in (plain(self.titles.get(key, key)), plain(key))]

    def require(self, name: str, flag: str) -> None:
        if not self.find(name):
            raise no_column(self.source.name, name, flag, self.columns)

    def values(self, name: str, flag: str) -> list[Any]:
        keys = self.find(name)
        if len(keys) > 1 and self.objects:  # each row of JSON may spell the key its own way
            rows = zip(*(self.columns[key] for key in keys), strict=True)
            found = [[cell for cell in row if cell is not None] for row in rows]
            if max(map(len, found)) < 2:
                return [cells[0] if cells else None for cells in found]
        if len(keys) > 1:
            keys = [key for key in keys if self.titles.get(key, key) == name] or keys
        if len(keys) > 1:
            raise MPDError(
                f"{self.source.name} has {len(keys)} columns called {name!r}. "
                f"Rename one, or give its exact spelling with {flag}."
            )
        column = self.columns[keys[0]] if keys else [None] * len(self)
        return column if isinstance(column, list) else column.to_pylist()

    def texts(self, name: str, name2: str | None) -> list[Any]:
        """The texts, or pairs if there is a second column. Cells that are not text are passed on."""
        first = map(_as_text, self.values(name, "--text-column"))
        if name2 is None:
            return list(first)
        return list(zip(first, map(_as_text, self.values(name2, "--text2-column")), strict=True))


def _as_text(value: Any) -> Any:
    # A review that reads 10 is a number to a spreadsheet, and pandas writes NaN for a missing one.
    if type(value) in (int, float):
        return str(value) if value == value else None
    return value


def plain(name: str) -> str:
    return " ".join(name.split()).casefold()


def utf8(text: str) -> bytes:
    """JSON can hold half of an emoji, which UTF-8 can't. It is written as JSON wrote it: \\ud83d."""
    return text.encode("utf-8", "backslashreplace")


def cell_text(value: Any) -> str:
    """Any cell as a CSV file holds it."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool | list | dict):
        return json_text(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return "" if value is None else str(value)


json_text = json.JSONEncoder(ensure_ascii=False, default=cell_text).encode


def no_column(where: str, name: str, flag: str, present: Iterable[str], more: str = "") -> MPDError:
    names = [repr(column[:40]) for column in present]
    listed = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "") or "none"
    return MPDError(
        f"{where} has no column {name!r}; it has {listed}.\nName the right one with {flag}{more}."
    )


def check_width(source: Source, width: int) -> None:
    if width > MAX_COLUMNS:
        raise MPDError(f"{source.name} has over {MAX_COLUMNS:,} columns. Keep the ones that you need.")


def at_least_one(chunks: Iterable[Chunk], empty: Chunk) -> Iterator[Chunk]:
    """The chunks that have rows. A table with none gives `empty`, which carries its columns."""
    full = filter(len, chunks)
    yield next(full, empty)
    yield from full


def grouped(rows: Iterable[T], size: Callable[[T], int], count: int) -> Iterator[list[T]]:
    """Runs of `count` rows, or of fewer where they are large."""
    group: list[T] = []
    total = 0
    for row in rows:
        group.append(row)
        total += size(row)
        if len(group) == count or total >= CHUNK_SIZE:
            yield group
            group, total = [], 0
    if group:
        yield group
