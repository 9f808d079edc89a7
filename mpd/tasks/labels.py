"""Checking labels as users give them, and matching them to classes."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from mpd.errors import MPDError
from mpd.texts import as_python, column_names, is_blank

MAX_CLASSES = 2000

_SEVERAL = list | tuple | set | frozenset | np.ndarray
_INVISIBLE = re.compile("[\xad\u200b\u200e\u200f\u2060\ufeff]")
_DOTLESS_I = "\u0131"
_MISSING = "nan", "NaN", "<NA>"  # what `astype(str)` makes of a missing value
_WRAPPED = re.compile(r"""(\*{1,3}|["'`])(.+)\1\.?|[\u201c\u2018](.+)[\u201d\u2019]\.?""")
_WHOLE_NUMBER = re.compile(r"(-?\d+)(?:\.0*)?")


def label_key(label: object, exact: bool = False) -> str:
    """Two labels stand for the same class if their keys are equal.

    Spaces, invisible characters and the way a whole number was saved (1, "1", "1.0") make no difference.
    Unless `exact`, neither do letter case, full-width letters and a final full stop. Anything else does:
    `C` and `C#`, 1 and -1, "7" and "007".
    """
    normal = unicodedata.normalize("NFC" if exact else "NFKC", str(label))
    key = " ".join(_INVISIBLE.sub("", normal).split())
    if number := _WHOLE_NUMBER.fullmatch(key):
        return number[1]
    if exact:
        return key
    # Python lowers the Turkish İ to an i with a second dot.
    return re.sub(r"(?<=[^. ]) ?\.$", "", key.casefold().replace("i\u0307", "i"))


def as_classes(labels: Sequence[Any], classes: Sequence[Any] = (), exact: bool = False) -> list[Any]:
    """Replace each label, in lists too, by the class that it stands for. `exact` is as in `label_key`.

    A label that is none of `classes` gets its commonest spelling, converted to the classes' type if possible.
    Unless `exact`, quotes and Markdown round a label are dropped.
    """
    counts = Counter(part for row in label_sets(labels) for part in row)
    dotless = {_turkish_key(label) for label in (*classes, *counts) if _DOTLESS_I in str(label) and not exact}

    def plain(label: Any) -> Any:
        return label if exact else _unwrapped(label)

    def key(label: Any) -> str:
        """A capital I is read as Turkish if another label has the dotless i in its place."""
        label = plain(label)
        if dotless and (turkish := _turkish_key(label)) in dotless:
            return turkish
        return label_key(label, exact)

    same, by_key = {label: label for label in classes}, {key(label): label for label in classes}
    spelling = {}
    for label, _ in counts.most_common():
        if label in same or key(label) in by_key:
            spelling[label] = same.get(label, by_key.get(key(label)))
        else:
            typed = _of_type(plain(label), classes[0]) if len(classes) else plain(label)
            spelling[label] = by_key[key(label)] = same.get(typed, typed)
    return map_labels(spelling.__getitem__, labels)


def _unwrapped(label: Any) -> Any:
    """The label without what an LLM puts round its answer, as in `**timer**` and `"timer"`."""
    for _ in range(3):
        if not isinstance(label, str) or not (found := _WRAPPED.fullmatch(label.strip())):
            break
        inner = found[2] or found[3]
        if (found[1] and found[1][0] in inner) or not any(
            map(str.isalnum, inner)
        ):  # "a" or "b"; a rating of ***
            break
        label = inner.strip()
    return label


def _turkish_key(label: Any) -> str:
    return label_key(unicodedata.normalize("NFC", str(label)).replace("I", _DOTLESS_I))


def _of_type(label: Any, like: Any) -> Any:
    """Convert a label to the type of `like`: "3" becomes 3 among numbers, and "3.0" "3" among strings."""
    whole = _WHOLE_NUMBER.fullmatch(str(label))
    if isinstance(like, str):
        return whole[1] if whole and "." not in like else str(label)
    if (number := as_number(label)) is None:
        return label
    return int(whole[1]) if whole and not isinstance(like, float) else number


def map_labels(change: Callable[[Any], Any], labels: Sequence[Any]) -> list[Any]:
    """Apply `change` to every label, in lists too. Repeats and None are then removed from each list."""
    return [
        [part for part in dict.fromkeys(map(change, row)) if part is not None]
        if isinstance(row, list)
        else change(row)
        for row in labels
    ]


def matrix_classes(values: Any, classes: Sequence[Any] = ()) -> list[Any] | None:
    """The class of each column, if `values` is an indicator matrix: a column of 0 and 1 for each label.

    A DataFrame's columns are named by their titles. Others are `classes`, in order, or else are numbered.
    """
    titles, values = column_names(values), as_python(values)
    if getattr(values, "ndim", 1) == 2:
        width = values.shape[1]
    elif (
        (width := _indicator_width(values)) == 2 and len(classes) > 2 and all(sum(row) == 1 for row in values)
    ):
        return None  # among more classes, [0, 1] is a list of two of them
    if width < 2:
        return None
    if titles and titles != list(range(width)):
        return [_label(title, 0) for title in titles]
    if len(classes) and width != len(classes):
        if list(classes) != list(range(len(classes))) or width < len(classes):
            raise MPDError(
                f"The labels have {width} columns of 0 and 1, but there are {len(classes)} classes."
            )
        return list(range(width))
    return list(classes) or list(range(width))


def _indicator_width(rows: Any) -> int:
    """The rows' length, if all are equally long and hold nothing but 0 and 1. Otherwise 0."""
    if isinstance(rows, str) or not hasattr(rows, "__len__"):
        return 0
    widths = set()
    for row in rows:
        if not isinstance(row, list | tuple | np.ndarray) or not all(cell in (0, 1) for cell in row):
            return 0
        widths.add(len(row))
    return widths.pop() if len(widths) == 1 else 0


def as_labels(
    values: Iterable[Any], classes: Sequence[Any] = (), kept: Sequence[bool] | None = None
) -> list[Any]:
    """Plain Python labels, or lists of them, from a list, array, tensor, column or indicator matrix.

    `classes` says what a matrix's columns stand for, as in `matrix_classes`. `kept` has a flag for each
    text, and the labels of texts that were not kept are left out unchecked.
    """
    given, values = values, as_python(values)
    if (
        isinstance(values, str | bytes | dict)
        or not isinstance(values, Iterable)
        or not getattr(values, "ndim", 1)
    ):
        raise MPDError("Expected a list of labels, one for each text.")
    rows: np.ndarray | list[Any]
    if getattr(values, "ndim", 1) == 2:
        matrix = np.asarray(values.toarray() if hasattr(values, "toarray") else values)
        if matrix.shape[1] != 1 and not _indicator_width(matrix.tolist()):
            raise MPDError("A table of labels needs one column, or a column of 0 and 1 for each label.")
        columns, rows = matrix_classes(given, classes), matrix[:, 0] if matrix.shape[1] == 1 else matrix
    else:
        rows = list(map(as_python, values))
        columns = matrix_classes(rows, classes)
    if kept is not None and len(kept) != len(rows):
        raise MPDError(f"There are {len(kept)} texts and {len(rows)} labels. Give one label for each text.")
    numbered = [(index, row) for index, row in enumerate(rows) if kept is None or kept[index]]
    if columns:
        return [[columns[column] for column in np.flatnonzero(row)] for _, row in numbered]
    labels = [
        [_label(part, index) for part in row] if isinstance(row, _SEVERAL) else _label(row, index)
        for index, row in numbered
    ]
    refuse_broken_matrix(labels)
    return labels


def refuse_broken_matrix(labels: list[Any]) -> None:
    """Refuse an indicator matrix with a gap or a stray value, which would be read as the classes 0 and 1."""
    binary = [isinstance(row, list) and set(row) <= {0, 1, "0", "1"} for row in labels]
    wide = sum(is_binary and len(row) > 2 for is_binary, row in zip(binary, labels, strict=True))
    if wide and all(binary):
        raise MPDError(
            "The labels are lists of 0 and 1, of different lengths or with gaps. Give each a number for "
            "every class."
        )
    if 2 * wide > len(labels):
        odd = labels[binary.index(False)]
        raise MPDError(f"The labels are lists of 0 and 1, but one is {odd!r:.100}. Fix or remove that row.")


def _label(value: Any, index: int) -> Any:
    value = as_python(value)
    if not isinstance(value, str | int | float) or (isinstance(value, float) and not math.isfinite(value)):
        raise MPDError(f"At index {index}, the label is {value!r}. Use a string, a number or a boolean.")
    if isinstance(value, str) and not value.strip():
        raise MPDError(f"At index {index}, the label is empty.")
    return value


def as_none_label(label: Any) -> Any:
    if is_blank(label) or not isinstance(label := as_python(label), str | int):
        raise MPDError(
            f"The none label is a name such as none, not {label!r}. If those rows have an empty label, give "
            "the same name to --empty-label."
        )
    return label


def refuse_missing(labels: Sequence[Any], classes: Sequence[Any] = ()) -> None:
    """Refuse a missing value that was turned into a string, unless one of `classes` has that name."""
    for index, row in enumerate(label_sets(labels)):
        for label in row:
            if label in _MISSING and label not in classes:
                raise MPDError(
                    f"At index {index}, the label is {label!r}, which is a missing value as a string. "
                    "Leave out the rows that have no label. If it is a real class, name it in fit's classes."
                )


def label_kind(labels: Sequence[Any]) -> str:
    return "multi" if any(isinstance(label, list) for label in labels) else "single"


def label_sets(labels: Sequence[Any]) -> list[list[Any]]:
    return [label if isinstance(label, list) else [label] for label in labels]


def find_classes(labels: Sequence[Any]) -> list[Any]:
    """The distinct labels, sorted as scikit-learn sorts them."""
    found = {label for labels_of_row in label_sets(labels) for label in labels_of_row}
    if len({isinstance(label, str) for label in found}) > 1:
        raise MPDError("The labels mix strings and numbers. Use one or the other.")
    if len(found) < 2:
        raise MPDError(
            f"A classifier needs two classes or more, and the labels have {len(found)}: {list(found)}."
        )
    if len(found) > MAX_CLASSES:
        raise MPDError(
            f"{len(found):,} classes are over the limit of {MAX_CLASSES:,}. Is that the right column? "
            "If most are mistakes, name the real classes with --valid-labels."
        )
    return sorted(found)


def as_number(label: Any) -> float | None:
    try:
        number = float(label)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def as_numbers(labels: Sequence[Any]) -> list[float]:
    """A regression's labels as floats. Any other label is an error."""
    numbers = []
    for label in labels:
        if (number := as_number(label)) is None:
            raise MPDError(f"The label {label!r} is not a number such as 3.5, and this is a regression.")
        numbers.append(number)
    return numbers
