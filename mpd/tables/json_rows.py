"""Finding the rows in a JSON document."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from mpd.errors import MPDError
from mpd.tables.options import TableOptions, plain

SEARCH_DEPTH = 8


def find_rows(where: str, document: Any, options: TableOptions) -> list[Any]:
    """Those at --rows-path; else the document's own; else those of the one list in it that has texts."""
    if options.rows_path:
        if not (rows := list(_rows_at(document, options.rows_path.split("."), {}, options))):
            raise MPDError(f"{where} has no rows at --rows-path {options.rows_path}.{_choices(document)}")
        return _with_header(rows, options)
    if (own := _as_rows(document, options)) is not None:
        return _with_header(own, options)
    lists = [(path, rows) for path, rows in _lists(document) if isinstance(rows[0], dict | list)]
    lists = [(path, rows) for path, rows in lists if _has_text(rows[0], options)] or lists
    if len(lists) != 1:
        raise MPDError(
            f'{where} does not hold one list of rows, like [{{"{options.text_name}": "..."}}]. '
            f"Save it so, or check --text-column.{_choices(document)}"
        )
    [(path, rows)] = lists
    if isinstance(rows[0], dict) and not _has_text(rows[0], options):
        for key, cell in rows[0].items():
            if isinstance(cell, list) and cell and isinstance(cell[0], str):
                raise MPDError(
                    f"The rows of {where} have no {options.text_name!r}. Use --text-column.\n"
                    f"If {key!r} lists each row's texts, add --rows-path {shlex.quote(f'{path}.{key}')}."
                )
    return _with_header(rows, options)


def _has_text(row: Any, options: TableOptions) -> bool:
    names = options.header_names
    return isinstance(row, dict | list) and any(isinstance(key, str) and plain(key) in names for key in row)


def _as_rows(value: Any, options: TableOptions) -> list[Any] | None:
    """A list of rows, one row, or a table in one of the forms that pandas writes."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    parts = list(value.values())
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return [
            dict(zip(map(str, value["columns"]), row, strict=False)) if isinstance(row, list) else row
            for row in value["data"]
        ]
    if not _has_text(value, options):
        by_index = len(parts) > 1 and all(
            isinstance(part, dict) and _has_text(part, options) for part in parts
        )
        return parts if by_index else None
    if all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts):
        return [{key: column[index] for key, column in value.items()} for index in parts[0]]
    if all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
        return [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
    return [value]


def _with_header(rows: list[Any], options: TableOptions) -> list[Any]:
    """Rows that are lists may have a first row that names the columns."""
    if options.columns or not rows or not isinstance(rows[0], list) or not _has_text(rows[0], options):
        return rows
    header = list(map(str, rows[0]))
    fits = [isinstance(row, list) and len(row) <= len(header) for row in rows]
    return [
        dict(zip(header, row, strict=False)) if fit else row for row, fit in zip(rows, fits, strict=True)
    ][1:]


def _rows_at(value: Any, steps: Sequence[str], outer: dict[str, Any], options: TableOptions) -> Iterator[Any]:
    """A row also gets the plain values of the listed objects around it, and as its label the key at a `*`."""
    if not steps:
        for row in _as_rows(value, options) or []:
            row = {options.text_name: row} if isinstance(row, str) else row
            yield outer | row if isinstance(row, dict) else row
    elif isinstance(value, list):
        for item in value:
            if isinstance(item, dict):
                own = {key: part for key, part in item.items() if not isinstance(part, dict | list)}
                yield from _rows_at(item, steps, outer | own, options)
    elif isinstance(value, dict) and steps[0] == "*":
        for key, part in value.items():
            yield from _rows_at(part, steps[1:], outer | {options.label_columns[0]: key}, options)
    elif isinstance(value, dict):
        yield from _rows_at(value.get(steps[0]), steps[1:], outer, options)


def _lists(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, list[Any]]]:
    if isinstance(value, list) and value:
        yield ".".join(path), value
    elif isinstance(value, dict) and len(path) < SEARCH_DEPTH:
        for key, part in value.items():
            yield from _lists(part, (*path, key))


def _choices(document: Any) -> str:
    lists = {path: rows for path, rows in _lists(document) if path}
    if len(lists) > 1 and all(isinstance(rows[0], str) and "." not in path for path, rows in lists.items()):
        return "\nIf each key is a class that lists its texts, add --rows-path '*'."
    return f"\nGive --rows-path one of: {', '.join(map(shlex.quote, list(lists)[:12]))}." if lists else ""
