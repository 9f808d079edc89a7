"""Read CSV and TSV. Every cell is a string.

Python's csv module is the reference parser, because it keeps a ragged row in place and reports a quote that
never closes. Arrow's parser is much faster, and is used for long runs of well-formed rows.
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
    """For a file with no header, return the delimiter that splits the most rows into `width` cells."""
    return max(
        usual + DELIMITERS,
        key=lambda each: sum(len(row) == width for row in csv.reader(head, delimiter=each, **dialect)),
    )


def _find_header(
    source: Source, head: list[str], usual: str, dialect: dict[str, Any], options: TableOptions
) -> tuple[str, int]:
    """Return the delimiter that makes the text column's name a whole cell, and the index of that row."""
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
    """Parse the lines into chunks. `above` is the number of rows before them."""
    standard = not dialect["quoting"] and "skipinitialspace" not in dialect
    for run in grouped(lines, len, count):
        if standard and len(run) >= LONG_RUN:
            _finish_quoted_cell(run, lines)
            if columns := _parse_with_arrow("".join(run), grid.header, dialect["delimiter"], unescape):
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


def _finish_quoted_cell(run: list[str], lines: Iterator[str]) -> None:
    """If the run ends inside a quoted cell, extend it by a few lines to close the quote."""
    quotes = "".join(run).count('"')
    for line in islice(lines, LONG_RUN * (quotes % 2)):
        run.append(line)
        if (quotes := quotes + line.count('"')) % 2 == 0:
            break


def _parse_with_arrow(text: str, header: list[str], delimiter: str, unescape: bool) -> list[Any] | None:
    """Return the columns, or None if a quote is out of place or a row is ragged, empty or a header."""
    if len(text) * len(header) > MAX_RESERVED or not delimiter.isascii():
        return None
    import pyarrow as pa  # slow to import, and a short file does not need it
    import pyarrow.compute as pc
    import pyarrow.csv

    between = f"\\x{{{ord(delimiter):x}}}"
    cell = rf'"(?:[^"\x00]|"")*"|[^"{between}\r\n\x00][^{between}\r\n\x00]*|'
    # Arrow would drop a misplaced quote, and let one that never closes swallow the rest.
    if not pc.match_substring_regex(text, rf"^(?:(?:{cell})(?:[{between}\r\n]|$))*$").as_py():
        return None
    names, data = list(map(str, range(len(header)))), b"\n" + text.encode()  # a first line would lose its BOM
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, skip_rows=1, block_size=len(data), use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None

    def unescaped(column: pa.Array) -> pa.Array:
        if not (escaped := pc.starts_with(column, "'")).true_count:
            return column
        cells = list(map(unescape_formula, column.filter(escaped).to_pylist()))
        return pc.replace_with_mask(column, escaped, pa.array(cells, pa.string()))

    def has_row(columns: Iterable[pa.Array], cells: list[str]) -> bool:
        matching = pa.scalar(True)
        for column, value in zip(columns, cells, strict=True):
            if not (matching := pc.and_(matching, pc.equal(column, value))).true_count:
                return False
        return True

    columns = [column.combine_chunks() for column in table.columns]
    if unescape and "'" in text:
        columns = list(map(unescaped, columns))
    if has_row(map(pc.utf8_trim_whitespace, columns), [""] * len(header)) or has_row(columns, header):
        return None
    return columns


def _rows(
    source: Source, lines: Iterable[str], count: int, dialect: dict[str, Any], above: int
) -> Iterator[tuple[int, list[str]]]:
    """Yield the numbered rows that begin in the first `count` lines."""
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
            "Fix the row, or add --no-quotes if this file does not quote its cells."
        ) from None
