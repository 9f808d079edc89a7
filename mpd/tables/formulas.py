"""Keep a spreadsheet from running a CSV cell as a formula (CSV injection).

Such a cell is written with an apostrophe before it, which the CSV reader removes again. A formula that
already follows apostrophes gets one more, so the round trip is lossless.
"""

import re

# Both patterns mean the same in Python's re and in RE2, with which Arrow escapes whole columns.
_SPACE = r"[ \t\r\n]*"
_NUMBER = r"[-+](?:[$€£]?[0-9.,][0-9., ]*(?:[eE][-+]?[0-9]+)?[%$€£]?|inf|Inf|Infinity|[-+]*)"
_MENTION = r"@[^(|\[\\]*"  # without these characters it can't call a function, a program or another file
FORMULA_START = rf"'*{_SPACE}[-=+@＝＋－＠]"
HARMLESS = rf"'*{_SPACE}(?:{_NUMBER}|{_MENTION})"

_starts_as_formula, _is_harmless = re.compile(FORMULA_START).match, re.compile(HARMLESS).fullmatch


def escape_formula(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would run. Numbers and `@name` texts are kept."""
    return "'" + cell if _starts_as_formula(cell) and not _is_harmless(cell) else cell


def unescape_formula(cell: str) -> str:
    """Undo `escape_formula`."""
    return cell[1:] if cell[:1] == "'" and _starts_as_formula(cell) and not _is_harmless(cell) else cell
