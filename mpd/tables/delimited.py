"""Reading CSV and TSV. Every cell stays the string that was typed.

Python's reader decides what a file means, because it lets a ragged row keep its place and reports a quote
that never closes. Arrow's takes over for long runs of regular rows.
"""

import csv
import logging
from collections.abc import Iterable, Iterator
from itertools import chain, islice, tee
from typing import Any

from mpd.errors import MPDError
from mpd.tables.chunks import Chunk, at_least_one, grouped
from mpd.tables.formulas import unescape_formula
from mpd.tables.grids import HEAD_ROWS, Grid, check_title, filled, find_header, no_header, survey_header
from mpd.tables.options import TableOptions
from mpd.tables.sources import MAX_LINE, Source, read_lines

DELIMITERS = ",;\t|"
NO_DELIMITER = "\x1f"  # ASCII's unit separator, which no typed text holds
LONG_RUN = 50  # lines, from which Arrow is worth calling
# Arrow reserves room for the whole run in every column, so a wide table would take gigabytes.
MAX_RESERVED = 500_000_000  # characters in a run, times its columns
FENCE = "```"

log = logging.getLogger("mpd")


def read_delimited(source: Source, options: TableOptions, count: int) -> Iterator[Chunk]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    lines = read_lines(source, options)
    head = list(islice(lines, HEAD_ROWS + (options.header_row or 0)))
    dialect: dict[str, Any] = {"quoting": csv.QUOTE_NONE if options.no_quotes else csv.QUOTE_MINIMAL}
    usual = "," if source.format == "csv" else "\t"
    fenced = False  # whether the table is in a Markdown code block, as chat assistants write it
    if options.columns:
        header, above, used = list(options.columns), options.header_row or 0, options.header_row or 0
        dialect["delimiter"] = options.delimiter or _fitting_delimiter(
            head[above:], len(header), usual, dialect
        )
    else:
        dialect["delimiter"], index = _find_header(source, head, usual, dialect, options)
        header = next(islice(csv.reader(head, **dialect), index, None))
        if len(header) > 1 and all(name.startswith(" ") for name in header[1:]):  # typed as: a, b, "c, d"
            dialect["skipinitialspace"] = True
        reader = csv.reader(head, **dialect)
        rows, ends = zip(*((row, reader.line_num) for row in islice(reader, index + 3)), strict=True)
        header, more_headers = survey_header(rows[index], rows[index + 1 :])
        above, used = index + 1 + more_headers, ends[index + more_headers]
        fenced = sum(line.startswith(FENCE) for line in head[: ends[index - 1] if index else 0]) % 2 == 1
    if len(header) == 1 and not options.delimiter:  # a comma in a lone column is part of the text
        dialect["delimiter"] = NO_DELIMITER
    unescape = not options.exact_cells
    grid = Grid(source, list(map(unescape_formula, header)) if unescape else header)
    body: Iterator[str] = chain(head[used:], lines)
    if fenced:
        body = _up_to_fence(source, body, dialect)
    chunks = _chunks(grid, body, dialect, above, min(count, grid.most_rows), unescape)
    return at_least_one(chunks, grid.of_rows([]))


def _up_to_fence(source: Source, lines: Iterator[str], dialect: dict[str, Any]) -> Iterator[str]:
    """Yield the lines before the fence that closes a Markdown code block. A quoted cell may hold a fence."""
    lines, copies = tee(lines)
    reader, done = csv.reader(copies, **dialect), 0
    for _ in reader:
        row_lines, done = list(islice(lines, reader.line_num - done)), reader.line_num
        if row_lines[0].strip() == FENCE:
            if rest := sum(bool(line.strip()) for line in lines):
                log.warning("%s: lines left out after the closing %s: %d.", source.name, FENCE, rest)
            return
        yield from row_lines


def _fitting_delimiter(head: list[str], width: int, usual: str, dialect: dict[str, Any]) -> str:
    """With no header, the delimiter is the one that gives most rows as many cells as there are columns."""
    return max(
        usual + DELIMITERS,
        key=lambda each: sum(len(row) == width for row in csv.reader(head, delimiter=each, **dialect)),
    )


def _find_header(
    source: Source, head: list[str], usual: str, dialect: dict[str, Any], options: TableOptions
) -> tuple[str, int]:
    """The delimiter is the one that makes the text column's name a cell of its own."""
    grids, found = {}, {}
    for delimiter in options.delimiter or usual + DELIMITERS.replace(usual, ""):
        grids[delimiter] = list(csv.reader(head, delimiter=delimiter, **dialect))
        spaced = list(csv.reader(head, delimiter=delimiter, skipinitialspace=True, **dialect))
        if not options.exact_cells:
            spaced = [list(map(unescape_formula, row)) for row in spaced]
        if (index := find_header(spaced, options)) is not None and index < len(grids[delimiter]):
            found[delimiter] = index
    if not found:
        raise no_header(
            source.name, max(grids.values(), key=lambda grid: sum(map(filled, grid[:3]))), options
        )
    delimiter = min(found, key=lambda each: (found[each], -len(grids[each][found[each]])))
    check_title(source.name, grids[delimiter], found[delimiter], options)
    return delimiter, found[delimiter]


def _chunks(
    grid: Grid, lines: Iterator[str], dialect: dict[str, Any], above: int, count: int, unescape: bool
) -> Iterator[Chunk]:
    """`above` counts the rows that have been read."""
    usual = not dialect["quoting"] and "skipinitialspace" not in dialect
    delimiter = dialect["delimiter"]
    for run in grouped(lines, len, count):
        if usual and len(run) >= LONG_RUN and (columns := _regular(run, lines, grid, delimiter, unescape)):
            yield grid.of_columns(list(range(above + 1, above + len(columns[0]) + 1)), columns, {})
            above += len(columns[0])
            continue
        rows = list(_rows(grid.source, chain(run, lines), len(run), dialect, above))
        above += len(rows)
        if unescape:
            rows = [(number, list(map(unescape_formula, row))) for number, row in rows]
        # In a lone column, "" is how a missing text is written, and it keeps its place.
        lone = len(grid.header) == 1
        yield grid.of_rows([(number, row) for number, row in rows if (row if lone else "".join(row).strip())])


def _regular(
    run: list[str], lines: Iterator[str], grid: Grid, delimiter: str, unescape: bool
) -> list[Any] | None:
    from mpd.tables.regular_csv import parse_regular

    quotes = "".join(run).count('"')
    for line in islice(lines, LONG_RUN * (quotes % 2)):  # the run may end inside a quoted cell
        run.append(line)
        if (quotes := quotes + line.count('"')) % 2 == 0:
            break
    if len(text := "".join(run)) * len(grid.header) > MAX_RESERVED or not delimiter.isascii():
        return None
    return parse_regular(text, grid.header, delimiter, unescape)


def _rows(
    source: Source, lines: Iterable[str], count: int, dialect: dict[str, Any], above: int
) -> Iterator[tuple[int, list[str]]]:
    """The numbered rows that begin in the first `count` lines."""
    number, reader = above, csv.reader(lines, strict=True, **dialect)
    try:
        for number, row in enumerate(reader, above + 1):
            yield number, row
            if reader.line_num >= count:
                return
    except csv.Error as error:
        cause = (
            f"a cell has over {MAX_LINE:,} characters" if "limit" in str(error) else "a quote is not closed"
        )
        raise MPDError(
            f'{source.name}, row {number + 1}: {cause}. A cell that starts with " must end with one.\n'
            "Mend the row, or add --no-quotes if this file does not quote its cells."
        ) from None
