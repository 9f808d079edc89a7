"""`Chunk`, a batch of rows in any format, with helpers that look up its columns and convert its cells."""

import base64
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from mpd.errors import MPDError
from mpd.records import join_fields
from mpd.tables.hints import ROWS, likely_flags
from mpd.tables.nested import follow
from mpd.tables.options import TableOptions, plain
from mpd.tables.sources import Source

CHUNK_ROWS = 4096
CHUNK_SIZE = 8_000_000  # characters, or bytes of Parquet
MAX_COLUMNS = 16_384  # as in Excel
# What a spreadsheet shows, and saves, where a formula has failed. Such a cell is a missing value.
EXCEL_ERRORS = frozenset(
    ("#N/A", "#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!")
)

T = TypeVar("T")


@dataclass(frozen=True)
class Chunk:
    source: Source
    numbers: list[int]  # each row's number in its file, as a spreadsheet or an editor shows it
    columns: dict[str, Any]  # lists, or Arrow arrays from Parquet, so that no type is lost
    problems: dict[int, str] = field(default_factory=dict)  # malformed rows, by position
    titles: dict[str, str] = field(default_factory=dict)  # the original names of columns that were renumbered
    objects: list[str] | None = None  # from JSON, each row as it was written
    metadata: dict[bytes, bytes] | None = None  # from Parquet
    derived: dict[str, list[Any]] = field(
        default_factory=dict
    )  # read in place of `columns`, but never written

    def __len__(self) -> int:
        return len(self.numbers)

    def place(self, index: int) -> str:
        if self.source.format == "document":
            return self.source.name
        unit = "line" if self.source.format in ("jsonl", "txt") else "row"
        return f"{self.source.name}, {unit} {self.numbers[index]}"

    def find(self, name: str) -> list[str]:
        """Return the keys of the columns called `name`, ignoring letter case and spaces."""
        return [key for key in self.columns if plain(name) in (plain(self.titles.get(key, key)), plain(key))]

    def has(self, name: str, flag: str = "--text-column") -> bool:
        """Whether `name` is a column, or a dotted path that finds something."""
        return bool(self.find(name)) or any(cell is not None for cell in self.values(name, flag))

    def repeated(self, name: str) -> list[str]:
        """The keys of the columns whose header is `name`, if the header repeats it. Otherwise none."""
        keys = [key for key in self.find(name) if plain(self.titles.get(key, key)) == plain(name)]
        keys = [key for key in keys if self.titles.get(key, key) == name] or keys
        return keys if len(keys) > 1 and len({self.titles.get(key, key) for key in keys}) == 1 else []

    def require(self, name: str, flag: str, options: TableOptions | None = None) -> None:
        """Raise if there is no such column. With `options`, the message suggests the likely flags."""
        if self.has(name, flag):
            return
        head: dict[str, list[Any]] = {}
        for key, column in self.columns.items():
            head.setdefault(self.titles.get(key, key), []).extend(as_values(column[:ROWS]))
        guess = likely_flags(head, options) if options else ""
        raise no_column(self.source.name, name, flag, self.columns, guess)

    def values(self, name: str, flag: str) -> list[Any]:
        """Return a column's cells, or the values at a dotted path, with None where there is none."""
        if name in self.derived:
            return self.derived[name]
        keys, steps = self.find(name), name.split(".")
        for end in range(len(steps) - 1, 0, -1) if not keys else ():
            if self.find(outer := ".".join(steps[:end])):
                return [follow(cell, steps[end:]) for cell in self.values(outer, flag)]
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
        return as_values(self.columns[keys[0]]) if keys else [None] * len(self)

    def text_columns(self, options: TableOptions) -> tuple[str, ...]:
        """The columns to read. A file such as `mpd label` writes has them joined already, as `text`."""
        others = (name for name in options.text_columns if plain(name) != "text")
        if options.accept_joined_text and self.has("text") and not any(map(self.has, others)):
            return ("text",)
        return options.text_columns

    def require_texts(self, options: TableOptions, pairs: bool) -> None:
        for name in self.text_columns(options):
            self.require(name, "--text-column", options)
        if pairs:
            self.require(options.text2_column or "text2", "--text2-column")

    def texts(self, options: TableOptions, pairs: bool) -> list[Any]:
        """Each row's text, or pair of texts. A cell that is not text is returned as it is."""
        fields = [self._texts(name, "--text-column") for name in self.text_columns(options)]
        first = fields[0] if len(fields) == 1 else list(map(join_fields, zip(*fields, strict=True)))
        name2 = (options.text2_column or "text2") if pairs else None
        return first if name2 is None else list(zip(first, self._texts(name2, "--text2-column"), strict=True))

    def _texts(self, name: str, flag: str) -> list[Any]:
        cells = self.values(name, flag)
        if set(map(type, cells)) == {str} and EXCEL_ERRORS.isdisjoint(cells):
            return cells
        if not self.find(name):  # a path through a list of one
            cells = [cell[0] if isinstance(cell, list) and len(cell) == 1 else cell for cell in cells]
        return list(map(_as_text, cells))


def as_values(column: Any) -> list[Any]:
    """Convert a column, which is a list or an Arrow array, to Python values with no rounding."""
    if isinstance(column, list):
        return column
    import pyarrow as pa  # slow to import

    if pa.types.is_float32(column.type):  # or 0.1 would become 0.10000000149
        column = column.cast(pa.string()).cast(pa.float64())
    try:
        return column.to_pylist()
    except (ValueError, OverflowError):  # Python's times have no nanoseconds, and only the years 1 to 9999
        return column.cast(_times_as_strings(column.type)).to_pylist()


def _times_as_strings(kind: Any) -> Any:
    """Return an Arrow type with every date or time in it replaced by a string."""
    import pyarrow as pa

    if pa.types.is_struct(kind):
        return pa.struct([part.with_type(_times_as_strings(part.type)) for part in kind])
    if pa.types.is_map(kind):
        return pa.map_(_times_as_strings(kind.key_type), _times_as_strings(kind.item_type))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.large_list(_times_as_strings(kind.value_type))
    return pa.string() if pa.types.is_temporal(kind) else kind


def _as_text(value: Any) -> Any:
    # A review that reads 10 is a number to a spreadsheet, and pandas writes NaN for a missing one.
    if type(value) in (int, float):
        return str(value) if value == value else None
    return None if isinstance(value, str) and value in EXCEL_ERRORS else value


def utf8(text: str) -> bytes:
    """Encode as UTF-8. A lone surrogate, which JSON can hold, becomes its escape, such as \\ud83d."""
    return text.encode("utf-8", "backslashreplace")


def cell_text(value: Any) -> str:
    """Convert any cell to the string that a CSV file would hold."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool | list | dict):
        return json_text(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return "" if value is None else str(value)


json_text = json.JSONEncoder(ensure_ascii=False, default=cell_text).encode


def no_column(
    where: str, name: str, flag: str, present: Iterable[str], guess: str, more: str = ""
) -> MPDError:
    names = [repr(column[:40]) for column in present]
    listed = ", ".join(names[:12]) + (", ..." if len(names) > 12 else "") or "none"
    perhaps = f" Perhaps: {guess}" if guess else ""
    return MPDError(
        f"{where} has no column {name!r}; it has {listed}.\nName the right one with {flag}{more}.{perhaps}"
    )


def check_width(source: Source, width: int) -> None:
    if width > MAX_COLUMNS:
        raise MPDError(f"{source.name} has over {MAX_COLUMNS:,} columns. Keep the ones that you need.")


def at_least_one(chunks: Iterable[Chunk], empty: Chunk) -> Iterator[Chunk]:
    """Yield the chunks that have rows or, if there are none, `empty`, which carries the columns."""
    full = filter(len, chunks)
    yield next(full, empty)
    yield from full


def grouped(rows: Iterable[T], size: Callable[[T], int], count: int) -> Iterator[list[T]]:
    """Yield batches of `count` rows, or fewer if their total size reaches CHUNK_SIZE."""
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
