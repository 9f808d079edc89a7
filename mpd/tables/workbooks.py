"""Read xlsx workbooks. A formula gives the value that was last saved with it."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path
from typing import IO, Any

import openpyxl

from mpd.errors import MPDError
from mpd.tables.chunks import Chunk, at_least_one, cell_text, grouped
from mpd.tables.grids import HEAD_ROWS, Grid, check_title, filled, find_header, no_header, survey_header
from mpd.tables.options import TableOptions, plain
from mpd.tables.sources import Source

MAX_UNPACKED = 1_000_000_000  # bytes of XML; a workbook's strings are all held in memory
# How Excel writes a character that XML can't hold, such as a carriage return.
ESCAPED = re.compile("_x((?i:00[01][0-9A-F]|005F|FFF[EF]))_")


def read_workbook(
    source: Source, file: Path | IO[bytes], options: TableOptions, count: int
) -> Iterator[Chunk]:
    try:
        with ExitStack() as stack:
            stream = stack.enter_context(file.open("rb")) if isinstance(file, Path) else file
            if sum(part.file_size for part in zipfile.ZipFile(stream).infolist()) > MAX_UNPACKED:
                raise MPDError(f"{source.name} unpacks to over {MAX_UNPACKED:,} bytes. Save it as CSV.")
            with warnings.catch_warnings(action="ignore"):  # about styles, which are not read
                book = stack.enter_context(
                    closing(openpyxl.load_workbook(stream, read_only=True, data_only=True))
                )
            yield from _read_sheet(source, _choose_sheet(source, book, options), options, count)
    except MPDError:
        raise
    except (zipfile.BadZipFile, KeyError, SyntaxError, TypeError, ValueError) as error:
        raise MPDError(
            f"{source.name} can't be read as a workbook: {error}.\n"
            "Save it as .xlsx with no password, or check --input-format."
        ) from None


def _choose_sheet(source: Source, book: Any, options: TableOptions) -> Any:
    names = ", ".join(repr(sheet.title) for sheet in book.worksheets)
    if options.sheet is not None:
        for sheet in book.worksheets:
            if plain(sheet.title) == plain(options.sheet):
                return sheet
        raise MPDError(f"{source.name} has no sheet {options.sheet!r}. Give --sheet one of {names}.")
    heads = [(sheet, _head(sheet, options)) for sheet in book.worksheets if sheet.sheet_state == "visible"]
    sheets = [sheet for sheet, head in heads if find_header(head, options) is not None]
    sheets = sheets or [sheet for sheet, head in heads if any(map(filled, head))] or book.worksheets[:1]
    if len(sheets) != 1:
        raise MPDError(
            f"{source.name} has several sheets that may hold the texts. Give --sheet one of {names}."
        )
    return sheets[0]


def _read_sheet(source: Source, sheet: Any, options: TableOptions, count: int) -> Iterator[Chunk]:
    if options.columns:
        header, above = list(options.columns), options.header_row or 0
    else:
        where, head = f"{source.name} (sheet {sheet.title!r})", _head(sheet, options)
        if (index := find_header(head, options)) is None:
            raise no_header(where, head, options)
        check_title(where, head, index, options)
        header, above = list(map(cell_text, head[index])), index + 1
        header += [""] * (max(map(len, head[index:])) - len(header))  # columns of notes often have no name
        header, more_headers = survey_header(header, head[above:])
        above += more_headers
    rows = (row for row in islice(enumerate(_rows(sheet), 1), above, None) if filled(row[1]))
    grid = Grid(source, header)
    groups = grouped(rows, lambda row: len(str(row)), min(count, grid.most_rows))
    return at_least_one(map(grid.of_rows, groups), grid.of_rows([]))


def _head(sheet: Any, options: TableOptions) -> list[list[Any]]:
    return list(islice(_rows(sheet), HEAD_ROWS + (options.header_row or 0)))


def _rows(sheet: Any) -> Iterator[list[Any]]:
    sheet.reset_dimensions()  # some programs record a wrong size, and the rows beyond it would be dropped
    for cells in sheet.iter_rows():
        row = list(map(_value, cells))
        while row and row[-1] is None:
            row.pop()
        yield row


def _value(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, str):
        return ESCAPED.sub(lambda match: chr(int(match[1], 16)), value)
    if type(value) is int and re.fullmatch("00+", cell.number_format):  # 7, shown as 007
        return str(value).zfill(len(cell.number_format))
    return value
