"""Convert a column to strings, JSON or an Arrow type, for writing."""

import math
from typing import Any

import pyarrow as pa

from mpd.tables.chunks import as_values, cell_text, json_text, utf8


def as_strings(column: Any) -> pa.Array:
    if not isinstance(column, list):
        plain = pa.types.is_primitive(column.type) and not pa.types.is_duration(column.type)
        if plain or column.type in (pa.string(), pa.large_string()):
            return column.cast(pa.string())
        column = as_values(column)
    if not set(map(type, column)) <= {str, type(None)}:
        column = [None if cell is None else cell_text(cell) for cell in column]
    try:
        return pa.array(column, pa.string())
    except UnicodeError:
        return pa.array([text and utf8(text) for text in column], pa.string())


def as_json(column: Any) -> list[str]:
    values = as_values(column)
    if set(map(type, values)) == {float} and math.isfinite(sum(values)):
        return list(map(repr, values))  # as JSON writes them, in a fifth of the time
    return [json_text(_finite(cell)) for cell in values]


def as_arrow(column: Any, kind: pa.DataType) -> pa.Array:
    if kind == pa.string():
        return as_strings(column)
    return pa.array(column, kind) if isinstance(column, list) else column.cast(kind)


def _finite(value: Any) -> Any:
    """Replace NaN by None and infinities by strings, as JSON has neither."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return {key: _finite(part) for key, part in value.items()} if isinstance(value, dict) else value
