"""Find the header of a CSV file or a worksheet, and turn the rows below it into chunks."""

import re
from collections.abc import Iterator, Sequence
from itertools import count as counting
from typing import Any

from mpd.errors import MPDError
from mpd.tables.chunks import CHUNK_SIZE, Chunk, cell_text, check_width, no_column
from mpd.tables.hints import likely_columns, likely_flags
from mpd.tables.options import TableOptions, plain
from mpd.tables.sources import Source

HEAD_ROWS = 100  # how far down a header is looked for


def filled(row: Sequence[Any]) -> int:
    """Count the cells that are not blank."""
    return sum(bool(cell_text(cell).strip()) for cell in row)


def find_header(head: Sequence[Sequence[Any]], options: TableOptions) -> int | None:
    """Return the index of the first row that names a text column, or None."""
    wanted = options.header_names
    for index, row in enumerate(head):
        if options.header_row in (None, index + 1) and any(plain(cell_text(cell)) in wanted for cell in row):
            return index
    return None


def check_title(where: str, head: Sequence[Sequence[Any]], header: int, options: TableOptions) -> None:
    """Refuse a header that may be data, as in a chat export whose column `type` holds the word text."""
    if options.header_row or header == 0:
        return
    above = [filled(row) for row in head[:header]]
    if above[-1] >= filled(head[header]) or sum(width >= max(filled(head[header]), 3) for width in above):
        raise MPDError(
            f"{where}: row {header + 1} holds {options.text_columns[0]!r}, but those above look like data.\n"
            f"If it is the header, add --header-row {header + 1}. If not, name the column with --text-column."
        )


def survey_header(header: list[str], below: Sequence[Sequence[Any]]) -> tuple[list[str], int]:
    """Return the columns' names, and how many of the rows `below` the header are further header rows.

    Qualtrics adds a row of questions and a row of ImportIds. SurveyMonkey adds a row of answer types and
    options, and names a question only above its first option.
    """
    rows = [[cell_text(cell) for cell in row if cell not in (None, "")] for row in below[:2]]
    for count, row in enumerate(rows, 1):
        if row and all(re.match(r"""\{["']ImportId["']:""", cell) for cell in row):
            return header, count
    if rows and len(header) > 1 and "Open-Ended Response" in rows[0] and below[0][0] in (None, ""):
        names = header + [""] * (len(below[0]) - len(header))
        for at in range(1, len(below[0])):
            if not names[at] and below[0][at]:
                names[at] = names[at - 1]
        return names, 1
    return header, 0


def no_header(where: str, head: Sequence[Sequence[Any]], options: TableOptions) -> MPDError:
    if not any(map(filled, head)):
        return MPDError(f"{where} is empty. It needs a header, then a row for each text.")
    rows = [list(map(cell_text, row)) for row in head[(options.header_row or 1) - 1 :] if filled(row)] or [[]]
    start = 0 if options.header_row else next((at for at, row in enumerate(rows) if filled(row) > 1), 0)
    first, *below = rows[start:]
    first, more_headers = survey_header(first, below)
    columns: dict[str, list[str]] = {}
    for at, name in enumerate(first):
        columns.setdefault(name, []).extend(row[at] for row in below[more_headers:] if at < len(row))
    if any(name and name in cells for name, cells in columns.items()):  # the first row is like the others
        guess = likely_columns(rows[start:])
    else:
        guess = likely_flags(columns, options)
    more = ", or use --columns if there is no header, or --input-format or --encoding if those are wrong"
    return no_column(where, options.text_columns[0], "--text-column", columns, guess, more)


class Grid:
    """Builds chunks from the rows below a header."""

    def __init__(self, source: Source, header: list[str]) -> None:
        check_width(source, len(header))
        self.source, self.header, self.keys = source, header, _unique(header)
        self.titles = {key: title for key, title in zip(self.keys, header, strict=True) if key != title}
        self.most_rows = CHUNK_SIZE // (8 * len(header))  # short rows are padded, and that takes room too

    def of_columns(self, numbers: list[int], columns: list[Any], problems: dict[int, str]) -> Chunk:
        return Chunk(self.source, numbers, dict(zip(self.keys, columns, strict=True)), problems, self.titles)

    def of_rows(self, numbered: list[tuple[int, list[Any]]]) -> Chunk:
        width, problems = len(self.header), {}
        if width > 1:  # files joined with `cat` repeat their header
            numbered = [(number, row) for number, row in numbered if row != self.header]
        for index, (_, row) in enumerate(numbered):
            if len(row) != width:
                if filled(extra := row[width:]):
                    problems[index] = (
                        f"the row has more cells than the header; the rest are {cell_text(extra)}"
                    )
                row[:] = row[:width] + [None] * (width - len(row))
        columns = [[row[index] for _, row in numbered] for index in range(width)]
        return self.of_columns([number for number, _ in numbered], columns, problems)


def _unique(header: list[str]) -> list[str]:
    """Number repeated names as pandas does: note, note.1, note.2."""
    taken = set(header)
    repeats: dict[str, Iterator[int]] = {}
    keys = []
    for title in header:
        key = title
        if title in repeats:
            while key in taken:
                key = f"{title}.{next(repeats[title])}"
            taken.add(key)
        repeats.setdefault(title, counting(1))
        keys.append(key)
    return keys
