"""Reading JSON Lines and JSON."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from mpd.errors import MPDError
from mpd.tables.chunks import Chunk, check_width, grouped, utf8
from mpd.tables.hints import ROWS, likely_columns
from mpd.tables.json_rows import find_rows
from mpd.tables.options import TableOptions
from mpd.tables.sources import Source, read_lines

MAX_JSON = 256_000_000  # characters in a JSON document, which has to be parsed whole
MAX_DEPTH = 100


class Record(NamedTuple):
    number: int
    cells: dict[str, Any]
    written: str
    problem: str | None = None
    value: Any = None  # of a row that is no object


def read_jsonl(source: Source, options: TableOptions, count: int) -> Iterator[Chunk]:
    return _chunks(source, _line_records(source, read_lines(source, options), options), options, count)


def read_json(source: Source, options: TableOptions, count: int) -> Iterator[Chunk]:
    lines = read_lines(source, options, MAX_JSON)
    head = list(islice(lines, 4))
    if re.match(r"\s*\{[^\n]*\}\s*\n\s*\{", "".join(head)):
        # Spark and Hugging Face datasets write JSON Lines under this name.
        return _chunks(source, _line_records(source, chain(head, lines), options), options, count)
    rows = find_rows(source.name, _parse_document(source, chain(head, lines)), options)
    records = (_record(n, row, json.dumps(row, ensure_ascii=False), options) for n, row in enumerate(rows, 1))
    return _chunks(source, records, options, count)


def _line_records(source: Source, lines: Iterable[str], options: TableOptions) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if not (line := line.strip()):
            continue
        if number == 1 and line in ("[", "{"):  # its lines that hold one string would pass for rows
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
        raise MPDError(f"{source.name} is not valid JSON: {error}. Mend it, or check --encoding.") from None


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
