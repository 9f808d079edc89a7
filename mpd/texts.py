"""Checking the texts that users pass in, and converting them from other libraries' containers."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import filterfalse, takewhile
from typing import Any

import numpy as np

from mpd.characters import composed, plain_spacing
from mpd.errors import MPDError

Text = str | tuple[str, str]  # one text, or a pair


def problem(text: object) -> str | None:
    """Why a text or a pair can't be scored, or None if it can."""
    if isinstance(text, tuple) and len(text) == 2:
        return _problem(text[0], "the first text") or _problem(text[1], "the second text")
    return _problem(text, "the text")


def all_valid(texts: Sequence[Any]) -> bool:
    """Whether these are all single texts with no `problem`. Much faster than checking each one."""
    filled = set(map(type, texts)) == {str} and all(texts) and not any(map(str.isspace, texts))
    return filled and not any(map(problem, filterfalse(str.isascii, texts)))


def _problem(text: object, name: str) -> str | None:
    if _is_missing(text):
        return f"{name} is missing"
    if isinstance(text, Mapping):
        return f"{name} is a dict, which only a classifier that was trained on several text fields can read"
    if not isinstance(text, str):
        return f"{name} is of type {type(text).__name__}, not a string"
    if not text or text.isspace():
        return f"{name} is empty"
    try:
        text.encode()
    except UnicodeEncodeError:
        return f"{name} is not valid Unicode"
    return None


def column_names(table: Any) -> list[Any]:
    """The names of a pandas, Polars or Arrow table's columns. Anything else has none."""
    return list(table.column_names if hasattr(table, "column_names") else getattr(table, "columns", ()))


def as_python(values: Any) -> Any:
    """Convert another library's column, tensor or scalar to Python's own types, and its table to numpy.

    numpy arrays, sparse matrices and Python's own values are returned as they are.
    """
    if isinstance(values, np.ndarray) and values.ndim:
        return values
    if hasattr(values, "itercolumns"):  # an Arrow table
        columns = [np.fromiter(column.to_pylist(), object) for column in values.itercolumns()]
        return np.column_stack(columns) if columns else []
    if hasattr(values, "columns") and hasattr(values, "to_numpy"):  # a pandas or Polars table
        return values.to_numpy()
    for method in "to_pylist", "as_py", "to_list", "tolist":
        if hasattr(values, method):
            converted = getattr(values, method)()
            return np.array(converted) if getattr(values, "ndim", 1) == 2 else converted
    return values


def as_texts(rows: Iterable[Any], pairs: bool | None = None) -> list[Text]:
    """Checked texts from a list, array, column or table. `pairs` says which kind the caller needs."""
    return select_texts(rows, pairs, skip_blank=False)[0]


def _listed(rows: Iterable[Any]) -> list[Any]:
    if len(names := column_names(rows)) > 2:
        raise MPDError(
            f"Expected a column of texts, or two for pairs, but the table has {len(names)}: "
            f"{', '.join(map(str, names)):.200}. Select the column of texts."
        )
    rows = as_python(rows)
    if isinstance(rows, str | bytes | Mapping):
        raise MPDError(f"Expected a list of texts, not one {type(rows).__name__}. For one text, pass [text].")
    if not isinstance(rows, Iterable):
        raise MPDError(f"Expected a list of texts, not {type(rows).__name__}.")
    return list(rows)


def select_texts(given: Iterable[Any], pairs: bool | None, skip_blank: bool) -> tuple[list[Text], list[bool]]:
    """As `as_texts`, with a flag for each row: whether it was kept. `skip_blank` leaves out blank texts."""
    rows = _listed(given)
    if all_valid(rows) and not pairs:
        return rows, [True] * len(rows)
    texts, kept = [], []
    for index, text in enumerate(map(_unwrap, rows)):
        kept.append(not (skip_blank and is_blank(text)))
        if not kept[-1]:
            continue
        if reason := problem(text):
            table = len(column_names(given)) == 2 and not is_blank(text)
            hint = " A table's two columns are read as pairs. For single texts, select their column." * table
            raise MPDError(f"At index {index}, {reason}.{hint}")
        if pairs is None:
            pairs = isinstance(text, tuple)
        if isinstance(text, tuple) != pairs:
            wanted, found = ("pairs of texts", "one text") if pairs else ("single texts", "a pair")
            raise MPDError(f"Expected {wanted}, but index {index} holds {found}.")
        texts.append(text)
    return texts, kept


def is_blank(text: object) -> bool:
    if isinstance(text, tuple):
        return any(map(is_blank, text))
    return _is_missing(text) or (isinstance(text, str) and not text.strip())


def _is_missing(text: object) -> bool:
    """None, NaN, or pandas' NA, which is recognised by name so that pandas need not be imported."""
    return text is None or (isinstance(text, float) and text != text) or type(text).__name__ == "NAType"


def _unwrap(row: Any) -> Any:
    """A table's row as a text or a pair."""
    row = row.tolist() if isinstance(row, np.ndarray) else as_python(row)
    if isinstance(row, Sequence) and not isinstance(row, str | bytes) and len(row) in (1, 2):
        return row[0] if len(row) == 1 else tuple(row)
    return row


def text_key(text: Text) -> Text:
    """Equal for texts that differ only in spaces, invisible characters or how accents are stored."""
    if isinstance(text, tuple):
        return str(text_key(text[0])), str(text_key(text[1]))
    return composed(" ".join(plain_spacing(text).split()))


def tidied(text: Text) -> Text:
    """Make a pair read as one sentence: drop the first text's final stop and the second's opening capital.

    "I", acronyms, and names that occur in the first text keep their capitals. A single text is unchanged.
    """
    if isinstance(text, str):
        return text
    first, second = text[0].rstrip().rstrip(".!?"), text[1].lstrip()
    word = "".join(takewhile(str.isalpha, second))
    is_name = word == "I" or word[1:] != word[1:].lower() or (len(word) > 3 and f" {word}" in first)
    return first, second if is_name else second[:1].lower() + second[1:]
