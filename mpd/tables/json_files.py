"""Read JSON Lines, and find the rows in a JSON document."""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

from mpd.errors import MPDError
from mpd.tables.chunks import Chunk, check_width, grouped, utf8
from mpd.tables.hints import ROWS, likely_columns
from mpd.tables.options import TableOptions, plain
from mpd.tables.sources import Source, read_lines

MAX_JSON = 256_000_000  # characters in a JSON document, which has to be parsed whole
MAX_DEPTH = 100
SEARCH_DEPTH = 8  # how deep in a document a list of rows is looked for


class Record(NamedTuple):
    number: int
    cells: dict[str, Any]
    written: str  # the row's JSON, as it was in the file
    problem: str | None = None
    value: Any = None  # the parsed row, if it is not an object


def read_jsonl(source: Source, options: TableOptions, count: int) -> Iterator[Chunk]:
    return _chunks(source, _line_records(source, read_lines(source, options), options), options, count)


def read_json(source: Source, options: TableOptions, count: int) -> Iterator[Chunk]:
    lines = read_lines(source, options, MAX_JSON)
    head = list(islice(lines, 4))
    if re.match(r"\s*\{[^\n]*\}\s*\n\s*\{", "".join(head)):
        # Spark and Hugging Face datasets write JSON Lines under this name.
        return _chunks(source, _line_records(source, chain(head, lines), options), options, count)
    rows = _find_rows(source.name, _parse_document(source, chain(head, lines)), options)
    records = (_record(n, row, json.dumps(row, ensure_ascii=False), options) for n, row in enumerate(rows, 1))
    return _chunks(source, records, options, count)


def _line_records(source: Source, lines: Iterable[str], options: TableOptions) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if not (line := line.strip()):
            continue
        if number == 1 and line in (
            "[",
            "{",
        ):  # otherwise its lines that hold one string would be read as rows
            raise MPDError(f"{source.name} looks like one JSON document. Add --input-format json.")
        try:
            yield _record(number, json.loads(line), line, options)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too large or too deep")
            yield Record(number, {}, "{}", f"the line is not valid JSON ({cause}): {line}")


def _record(number: int, value: Any, written: str, options: TableOptions) -> Record:
    if written.count("[") + written.count("{") > MAX_DEPTH and _too_deep(value):
        return Record(number, {}, "{}", f"the row is nested over {MAX_DEPTH} deep: {written}")
    if isinstance(value, dict):
        return Record(number, value, written)
    if value is None or isinstance(value, str):
        cells = {options.text_name: value}
        return Record(number, cells, json.dumps(cells, ensure_ascii=False))
    if isinstance(value, list) and options.columns and len(value) <= len(options.columns):
        cells = dict(zip(options.columns, value, strict=False))
        return Record(number, cells, json.dumps(cells, ensure_ascii=False))
    return Record(number, {}, "{}", f"the row is not a JSON object: {written}", value)


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
    return bool(level)


def _parse_document(source: Source, lines: Iterable[str]) -> Any:
    parts, size = [], 0
    for line in lines:
        parts.append(line)
        if (size := size + len(line)) > MAX_JSON:
            raise MPDError(
                f"{source.name} has over {MAX_JSON:,} characters. Save it as JSON Lines, which streams."
            )
    try:
        return json.loads("".join(parts))
    except (ValueError, RecursionError) as error:
        raise MPDError(f"{source.name} is not valid JSON: {error}. Fix it, or check --encoding.") from None


def _chunks(source: Source, records: Iterable[Record], options: TableOptions, count: int) -> Iterator[Chunk]:
    empty = True
    for group in grouped(records, lambda record: len(record.written) + len(record.problem or ""), count):
        keys = dict.fromkeys(chain.from_iterable(record.cells for record in group))
        check_width(source, len(keys))
        problems = {index: record.problem for index, record in enumerate(group) if record.problem}
        columns = {utf8(key).decode(): [record.cells.get(key) for record in group] for key in keys}
        chunk = Chunk(
            source, [r.number for r in group], columns, problems, objects=[r.written for r in group]
        )
        if empty and 0 in problems and not any(map(chunk.find, options.header_names)):
            if isinstance(group[0].value, list) and group[0].value:
                flag = likely_columns([r.value for r in group[:ROWS] if isinstance(r.value, list)])
                raise MPDError(
                    f"The rows of {source.name} are lists. Name all their columns, perhaps: {flag}"
                )
            raise MPDError(f"{chunk.place(0)}: {problems[0][:160]!r}. Check --input-format and --encoding.")
        empty = False
        yield chunk
    if empty:
        yield Chunk(source, [], {options.text_name: []})


def _find_rows(where: str, document: Any, options: TableOptions) -> list[Any]:
    """Return the rows at --rows-path, or else at the top level, or else in the only list that has texts."""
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
    """Return the rows of a list, a single object or one of pandas' JSON layouts. None if it is not one."""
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
    """If the rows are lists and the first is a header, turn the others into objects."""
    if options.columns or not rows or not isinstance(rows[0], list) or not _has_text(rows[0], options):
        return rows
    header = list(map(str, rows[0]))
    fits = [isinstance(row, list) and len(row) <= len(header) for row in rows]
    return [
        dict(zip(header, row, strict=False)) if fit else row for row, fit in zip(rows, fits, strict=True)
    ][1:]


def _rows_at(value: Any, steps: Sequence[str], outer: dict[str, Any], options: TableOptions) -> Iterator[Any]:
    """Yield the rows at a path. Each inherits its parents' scalars, and the key at a `*` as its label."""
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
