"""Records: texts that come as named fields, such as a ticket's title and body, and are read as one text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mpd.errors import MPDError
from mpd.texts import as_python, column_names, is_blank


def join_fields(fields: Sequence[Any]) -> Any:
    """Join a row's text columns with newlines, leaving out the blank ones."""
    present = [cell for cell in fields if cell is not None]
    for cell in present:
        if not isinstance(cell, str):
            return cell  # so that the row is reported as having a text of the wrong type
    return "\n".join(cell for cell in present if cell.strip())


def with_fields(rows: Any) -> tuple[Any, tuple[str, ...]]:
    """The rows, which can then be read again, and their fields if they are a list or a column of records."""
    if column_names(rows):
        return rows, ()
    rows = as_python(rows)
    if isinstance(rows, Iterator) or (isinstance(rows, np.ndarray) and rows.ndim == 1):
        rows = list(rows)
    return rows, field_names(rows) if isinstance(rows, list | tuple) else ()


def field_names(rows: Sequence[Any]) -> tuple[str, ...]:
    """The fields of the records among `rows`, in the order in which they first occur."""
    names = tuple(dict.fromkeys(name for row in rows if isinstance(row, Mapping) for name in row))
    if not all(isinstance(name, str) for name in names):
        raise MPDError(f"The fields of a record are named by strings, not {names!r:.200}.")
    return names


def refuse_label_field(rows: Sequence[Any], labels: Sequence[Any]) -> None:
    """A classifier would learn to read its answer from a field that holds the label."""
    for name in field_names(rows):
        pairs = zip(rows, labels, strict=False)
        # As strings, since pandas' NA is neither equal nor unequal to anything.
        same = (isinstance(row, Mapping) and str(row.get(name)) == str(label) for row, label in pairs)
        if labels and all(same):
            raise MPDError(f"The field {name!r} holds each record's label. Give only the fields of the text.")


def join_records(rows: Iterable[Any], names: Sequence[str]) -> Iterable[Any]:
    """Join the fields `names` of each dict or row of a table. Other rows are returned as they are."""
    if not names or isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable):
        return rows
    if set(names) <= set(titles := column_names(rows)):
        rows = (dict(zip(titles, row, strict=True)) for row in as_python(rows).tolist())
    elif len(titles) > 1:
        raise MPDError(f"The table needs the columns {', '.join(names)}, or one column of joined texts.")
    return list(_joined(as_python(rows), names))


def _joined(rows: Iterable[Any], names: Sequence[str]) -> Iterator[Any]:
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            yield row
            continue
        absent = [name for name in names if name not in row]
        if absent and not row.keys() <= set(names):  # so that a misspelt field is not silently unread
            raise MPDError(
                f"At index {index}, the record has no field {absent[0]!r}. The text's fields "
                f"are {', '.join(names)}. Give an empty one as null (None)."
            )
        fields = [None if is_blank(row.get(name)) else row[name] for name in names]
        for name, value in zip(names, fields, strict=True):
            if not isinstance(value, str | None):
                raise MPDError(
                    f"At index {index}, the field {name!r} is of type {type(value).__name__}, not a string."
                )
        yield join_fields(fields)
