"""Write xlsx workbooks. A text cell never becomes a formula."""

import datetime
import io
import json
import math
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any
from unittest.mock import patch

import openpyxl
from openpyxl.cell import WriteOnlyCell

from mpd.errors import MPDError
from mpd.tables.cells import as_strings
from mpd.tables.chunks import MAX_COLUMNS, Chunk, as_values, cell_text, utf8
from mpd.tables.formulas import escape_formula

MAX_ROWS = 1_048_575  # below the header
MAX_CELL = 32_767
# What XML can't hold, and text that looks like the escape for it.
UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
TIMES: dict[str, Any] = {"datetime": datetime.datetime, "date": datetime.date, "time": datetime.time}
REMEDY = "Write .csv or .parquet instead."


def fitting(chunks: Iterable[Chunk], added: int) -> Iterator[Chunk]:
    """Yield the chunks, but raise as soon as they exceed a worksheet's limits."""
    rows, names = 0, set[str]()
    for chunk in chunks:
        rows += len(chunk)
        names.update(chunk.columns)
        if rows > MAX_ROWS or len(names) + added > MAX_COLUMNS:
            raise MPDError(
                f"A worksheet holds {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns at most. {REMEDY}"
            )
        for cells in [
            chunk.problems.items(),
            *(enumerate(as_strings(column).to_pylist()) for column in chunk.columns.values()),
        ]:
            for index, text in cells:
                # Excel counts in UTF-16, and an escape is seven characters long.
                if (
                    text
                    and len(text) > MAX_CELL // 7
                    and len(_escaped(text).encode("utf-16-le")) > 2 * MAX_CELL
                ):
                    raise MPDError(
                        f"{chunk.place(index)} has a cell of over {MAX_CELL:,} characters, "
                        f"which a worksheet can't hold. {REMEDY}"
                    )
        yield chunk


def spool_rows(columns: Sequence[Any]) -> bytes:
    rows = zip(*(map(_spooled, as_values(column)) for column in columns), strict=True)
    return json.dumps(list(rows)).encode() + b"\n"


def write_workbook(spool: Path, path: Path) -> None:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("scores")
    sheet.freeze_panes = "A2"
    packed = io.BytesIO()
    try:
        # openpyxl builds the sheet in a temporary file. Beside the spool, it is removed after a kill too.
        with spool.open("rb") as lines, patch.object(tempfile, "tempdir", str(spool.parent)):
            for line in lines:
                for row in json.loads(line):
                    sheet.append([_cell(sheet, value) for value in row])
        book.save(packed)
    except Exception as error:
        with suppress(Exception):  # if left open, it prints a second error when garbage-collected
            sheet.close()
        if "IO_" not in str(error):  # how lxml, which openpyxl uses if it is there, reports a failed write
            raise
        raise OSError(f"the worksheet can't be built in {spool.parent} ({error})") from None
    path.write_bytes(packed.getbuffer())


def _escaped(text: str) -> str:
    return UNSAFE.sub(lambda match: f"_x{ord(match[0]):04X}_", utf8(text).decode())


def _spooled(value: Any) -> Any:
    """Convert a cell to a value that JSON and Excel keep exactly. What Excel would round becomes text."""
    if isinstance(value, Decimal) and len(value.as_tuple().digits) <= 15:
        value = float(value)
    if value is None or isinstance(value, bool) or (isinstance(value, int) and abs(value) < 10**15):
        return value
    if isinstance(value, float) and not math.isinf(value):
        return None if math.isnan(value) else value
    if isinstance(value, datetime.timedelta):
        return ["timedelta", value.total_seconds()]
    for name, kind in TIMES.items():
        if (
            isinstance(value, kind)
            and not getattr(value, "tzinfo", None)
            and getattr(value, "year", 1900) >= 1900
            and not getattr(value, "microsecond", 0) % 1000
        ):
            return [name, value.isoformat()]
    return _escaped(cell_text(value)) or None


def _cell(sheet: Any, value: Any) -> Any:
    if isinstance(value, list):
        kind, time = value
        return datetime.timedelta(seconds=time) if kind == "timedelta" else TIMES[kind].fromisoformat(time)
    if isinstance(value, str) and (value.startswith(("=", "#")) or escape_formula(value) != value):
        value = WriteOnlyCell(sheet, value)
        value.data_type = "s"  # or openpyxl would make it a formula or an error
        value.quotePrefix = True  # or Excel would, once the cell is edited
    elif isinstance(value, float) and float(f"{value:.16g}") != value:  # openpyxl writes only 16 digits
        value = WriteOnlyCell(sheet, repr(value))
        value.data_type = "n"
    return value
