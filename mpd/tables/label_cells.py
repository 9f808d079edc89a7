"""Parse the cells of label columns.

A row's labels are one value, a list of values, or None if nobody has labelled it.
"""

import logging
import math
import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from mpd.errors import MPDError
from mpd.tables.chunks import EXCEL_ERRORS, Chunk, cell_text
from mpd.tables.hints import MARKS
from mpd.tables.nested import follow, is_indicator, is_rejected, parsed
from mpd.tasks.labels import (
    as_labels,
    as_number,
    label_key,
    label_sets,
    map_labels,
    matrix_classes,
    refuse_broken_matrix,
)

LABEL_KEYS = ("choices", "labels", "label", "value", "name")  # under which an object keeps its label
UNMARKED = {"0", "false", "no", "n"}
JOINERS = "|;,#+/&"
NOT_A_NUMBER = "NaN", "<NA>"  # how pandas prints a missing value. Its "nan" is also a language's code.
SCIENTIFIC = re.compile(r"-?\d(\.\d+)?[eE]\+\d\d")  # as numpy saves any number, and a spreadsheet may

log = logging.getLogger("mpd")


def cell_labels(place: str, cell: Any, separator: str | None) -> Any:
    """Return the label or labels in a cell. `place` names its row in errors."""
    cell = parsed(cell)
    if isinstance(cell, dict):
        if is_indicator(cell) and not (len(cell) == 1 and cell.keys() & LABEL_KEYS):
            return [name for name, mark in cell.items() if mark]
        if not (key := next((key for key in LABEL_KEYS if key in cell), None)):
            raise MPDError(
                f"{place}: the label is a dict, with the keys {', '.join(map(str, list(cell)[:8]))}.\n"
                f"Name the right one in a dotted path, such as --label-column label.{next(iter(cell))}."
            )
        return None if is_rejected(cell) else cell_labels(place, cell[key], separator)
    if isinstance(cell, list):
        if any(isinstance(item, list) and not all(isinstance(part, str) for part in item) for item in cell):
            raise MPDError(f"{place}: the labels look like spans. mpd needs labels for whole texts.")
        found = [labels for item in cell if (labels := cell_labels(place, item, None)) is not None]
        return [label for row in label_sets(found) for label in row] if found or not cell else None
    if (label := _plain_label(place, cell)) is None or not separator:
        return label
    return _split(cell_text(label), separator)


def _split(text: str, separator: str) -> list[str]:
    """Split a cell into labels, without the brackets that Spark and PostgreSQL print: [a, b] and {a,b}."""
    inner = re.fullmatch(r"[\[{]([^\[\]{}]*)[\]}]", text)
    return [part.strip() for part in (inner[1] if inner else text).split(separator) if part.strip()]


def _plain_label(place: str, cell: Any) -> Any:
    if isinstance(cell, Decimal):
        cell = float(cell)
    if isinstance(cell, str):
        if SCIENTIFIC.fullmatch(cell := cell.strip()) and float(cell).is_integer():
            return str(int(Decimal(cell)))
        return None if not label_key(cell) or cell in EXCEL_ERRORS or cell in NOT_A_NUMBER else cell
    if cell is None or (isinstance(cell, float) and not math.isfinite(cell)):
        return None
    if not isinstance(cell, int | float):
        raise MPDError(
            f"{place}: the label is a {type(cell).__name__}. Use a string, a number or true/false."
        )
    return cell


def join_columns(
    names: Sequence[str], rows: Sequence[Sequence[Any]], places: Sequence[str]
) -> tuple[list[Any], list[Any] | None]:
    """Gather each row's labels from several columns. If those hold 0 and 1, also return them as classes."""
    unmarked = [
        next(
            (row for row, cell in enumerate(column) if cell is not None and label_key(cell) not in MARKS),
            None,
        )
        for column in zip(*rows, strict=True)
    ]
    if all(row is None for row in unmarked):
        return [
            [
                name
                for name, c in zip(names, row, strict=True)
                if c is not None and label_key(c) not in UNMARKED
            ]
            for row in rows
        ], list(names)
    if any(row is None and any(cells[at] is not None for cells in rows) for at, row in enumerate(unmarked)):
        at, row = next((at, row) for at, row in enumerate(unmarked) if row is not None)
        raise MPDError(
            f"{places[row]}: the column {names[at]!r} holds {rows[row][at]!r}, where other label columns "
            "hold only 0 and 1. Fix the cell, or leave that --label-column out."
        )
    return [[label for cell in label_sets(row) for label in cell if label is not None] for row in rows], None


def from_indicators(labels: list[Any], names: Sequence[str]) -> tuple[list[Any], list[Any] | None]:
    """Decode multi-hot rows into labels, and return the classes in order. Other labels only get `names`."""
    found = {label for row in label_sets(labels) for label in row}
    marks = {label: as_number(label) for label in found}
    if set(marks.values()) <= {0, 1} and all(isinstance(row, list) for row in labels):
        rows = [[marks[label] for label in row] for row in labels]
        if classes := matrix_classes(rows, names):
            return as_labels(rows, names), classes
    refuse_broken_matrix(labels)
    return _named(labels, names) if names else labels, None


def _named(labels: list[Any], names: Sequence[str]) -> list[Any]:
    by_number = {str(number): name for number, name in enumerate(names)}

    def name(label: Any) -> str:
        if label_key(label) not in by_number:
            raise MPDError(f"--label-names names the labels 0 to {len(names) - 1}, but a row has {label!r}.")
        return by_number[label_key(label)]

    return map_labels(name, labels)


def warn_of_joined(labels: Sequence[Any]) -> None:
    """Warn of a label such as `a|b` whose parts also occur in other labels, as it is probably two."""
    found = [label for label in dict.fromkeys(labels) if isinstance(label, str)]
    for joiner in JOINERS:
        split = {label: list(map(label_key, _split(label, joiner))) for label in found}
        uses = Counter(part for parts in split.values() for part in set(parts))
        for label, parts in split.items():
            if len(parts) > 1 and all(uses[part] > 1 for part in parts):
                log.warning(
                    "%r is read as one class. If it is several labels, add --label-separator '%s'.",
                    label,
                    joiner,
                )
                return


def class_label_names(chunk: Chunk, column: str) -> list[str]:
    """Return the names of a Hugging Face ClassLabel column, which are in the Parquet file's metadata."""
    if not (metadata := (chunk.metadata or {}).get(b"huggingface")):
        return []
    feature = follow(metadata.decode(errors="replace"), ["info", "features"])
    for step in chunk.find(column)[:1] or column.split("."):
        if not step.isdecimal() or not (inner := follow(feature, ["feature"])):
            inner = follow(feature, [step]) or follow(feature, ["feature", step])  # a list wraps its items
        feature = inner
    names = follow(feature, ["names"]) or follow(feature, ["feature", "names"])
    return list(map(str, names)) if isinstance(names, list) else []


def decode_class_labels(chunk: Chunk, cells: list[Any], names: Sequence[Any]) -> list[Any]:
    """Replace ClassLabel numbers by `names`, if there are any. A negative number means no label."""

    def decode(number: Any) -> Any:
        if type(number) is not int:
            return number
        if names and number >= len(names):
            raise MPDError(
                f"{chunk.source.name} has the label {number}, but names only the labels 0 to "
                f"{len(names) - 1}. Fix the file, or add --label-numbers."
            )
        return None if number < 0 else names[number] if names else number

    return [list(map(decode, cell)) if isinstance(cell, list) else decode(cell) for cell in cells]


def are_numbered(classes: Sequence[Any], names: Sequence[str]) -> bool:
    """Whether `classes` are a ClassLabel's numbers, and not its `names`, which may be numerals too."""
    if not classes or None in map(as_number, classes):
        return False
    return not (set(classes) <= set(names) or set(names) <= set(classes))
