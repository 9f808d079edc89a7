"""Reading CSV and TSV. Every cell stays the string that was typed.

The standard library's reader is used rather than Arrow's, because it lets a ragged row keep its place and
reports a quote that never closes.
"""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from mpd.errors import MPDError
from mpd.tables.chunks import Chunk
from mpd.tables.grids import HEAD_ROWS, check_title, filled, find_header, grid_chunks, no_header
from mpd.tables.options import TableOptions
from mpd.tables.sources import MAX_LINE, Source, read_lines

DELIMITERS = ",;\t|"
NO_DELIMITER = "\uffff"  # not a character, so in no text


def read_delimited(source: Source, options: TableOptions, count: int) -> Iterator[Chunk]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    lines = read_lines(source, options)
    head = list(islice(lines, HEAD_ROWS + (options.header_row or 0)))
    dialect: dict[str, Any] = {"quoting": csv.QUOTE_NONE if options.no_quotes else csv.QUOTE_MINIMAL}
    usual = "\t" if source.format == "tsv" else ","
    if options.columns:
        header, above, used = list(options.columns), options.header_row or 0, options.header_row or 0
        dialect["delimiter"] = options.delimiter or usual
    else:
        dialect["delimiter"], index = _find_header(source, head, usual, dialect, options)
        reader = csv.reader(head, **dialect)
        header, above, used = next(islice(reader, index, None)), index + 1, reader.line_num
        if len(header) > 1 and all(name.startswith(" ") for name in header[1:]):  # typed as: a, b, "c, d"
            dialect["skipinitialspace"] = True
            header = next(islice(csv.reader(head, **dialect), index, None))
    if len(header) == 1 and not options.delimiter:  # a comma in a lone column is part of the text
        dialect["delimiter"] = NO_DELIMITER
    rows = _rows(source, chain(head[used:], lines), dialect, above, len(header))
    return grid_chunks(source, header, rows, lambda row: sum(map(len, row[1])) + 8 * len(header), count)


def _find_header(
    source: Source, head: list[str], usual: str, dialect: dict[str, Any], options: TableOptions
) -> tuple[str, int]:
    """The delimiter is the one that makes the text column's name a cell of its own."""
    grids, found = {}, {}
    for delimiter in options.delimiter or usual + DELIMITERS.replace(usual, ""):
        grids[delimiter] = list(csv.reader(head, delimiter=delimiter, **dialect))
        spaced = list(csv.reader(head, delimiter=delimiter, skipinitialspace=True, **dialect))
        if (index := find_header(spaced, options)) is not None and index < len(grids[delimiter]):
            found[delimiter] = index
    if not found:
        raise no_header(
            source.name, max(grids.values(), key=lambda grid: sum(map(filled, grid[:3]))), options
        )
    delimiter = min(found, key=lambda each: (found[each], -len(grids[each][found[each]])))
    check_title(source.name, grids[delimiter], found[delimiter], options)
    return delimiter, found[delimiter]


def _rows(
    source: Source, lines: Iterable[str], dialect: dict[str, Any], above: int, width: int
) -> Iterator[tuple[int, list[str]]]:
    number = above
    try:
        for number, row in enumerate(csv.reader(lines, strict=True, **dialect), above + 1):
            # In a lone column, "" is how a missing text is written, and it keeps its place.
            if row and (width == 1 or row[0].strip() or "".join(row).strip()):
                yield number, row
    except csv.Error as error:
        cause = (
            f"a cell has over {MAX_LINE:,} characters" if "limit" in str(error) else "a quote is not closed"
        )
        raise MPDError(
            f'{source.name}, row {number + 1}: {cause}. A cell that starts with " must end with one.\n'
            "Mend the row, or add --no-quotes if this file does not quote its cells."
        ) from None
