"""Arrow's CSV parser, for lines that hold no surprise. It is much faster than Python's."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mpd.tables.formulas import unescape_formula


def parse_regular(text: str, header: list[str], delimiter: str, unescape: bool) -> list[pa.Array] | None:
    """The columns, or None if a quote is out of place or a row is ragged, empty or a repeat of the header."""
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
    columns = [column.combine_chunks() for column in table.columns]
    if unescape and "'" in text:
        columns = list(map(_unescaped, columns))
    if _has_row(map(pc.utf8_trim_whitespace, columns), [""] * len(header)) or _has_row(columns, header):
        return None
    return columns


def _unescaped(column: pa.Array) -> pa.Array:
    quoted = pc.starts_with(column, "'")
    if not quoted.true_count:
        return column
    cells = list(map(unescape_formula, column.filter(quoted).to_pylist()))
    return pc.replace_with_mask(column, quoted, pa.array(cells, pa.string()))


def _has_row(columns: Iterable[pa.Array], cells: list[str]) -> bool:
    matching = pa.scalar(True)
    for column, cell in zip(columns, cells, strict=True):
        matching = pc.and_(matching, pc.equal(column, cell))
        if not matching.true_count:
            return False
    return True
