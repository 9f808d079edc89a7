"""A first pass over the input, which infers its schema and finds errors before the slow scoring starts."""

import datetime
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from mpd.tables.chunks import Chunk, check_width

TYPES = {
    str: pa.string(),
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    datetime.datetime: pa.timestamp("us"),
    datetime.date: pa.date32(),
    datetime.time: pa.time64("us"),
    datetime.timedelta: pa.duration("us"),
}

# Metadata that lists a file's columns. A reader that trusts it would not see the columns that are added.
OTHER_SCHEMAS = (b"org.apache.spark.sql.parquet.row.metadata", b"parquet.avro.schema", b"avro.schema")


@dataclass(frozen=True)
class Survey:
    schema: pa.Schema  # every column of every file, in order of first appearance
    titles: dict[str, str]
    rows: int


def survey(chunks: Iterable[Chunk]) -> Survey:
    types: dict[str, pa.DataType] = {}
    titles: dict[str, str] = {}
    long_integers: set[str] = set()
    rows, metadata = 0, {}
    for chunk in chunks:
        rows += len(chunk)
        titles |= chunk.titles
        metadata[chunk.source] = chunk.metadata
        for name, column in chunk.columns.items():
            types[name] = _common(types.get(name, pa.null()), found := _type_of(column))
            if isinstance(column, list) and pa.types.is_floating(found) | pa.types.is_integer(found):
                long_integers.update(name for cell in column if type(cell) is int and abs(cell) > 2**53)
        check_width(chunk.source, len(types))
    types |= {name: pa.string() for name in long_integers if pa.types.is_floating(types[name])}
    if len(metadata) > 1:  # it describes one file, as pandas' index and dtypes do
        return Survey(pa.schema({name: _widened(kind) for name, kind in types.items()}), titles, rows)
    kept = next(iter(metadata.values()), None) or {}
    kept = {key: value for key, value in kept.items() if not key.startswith(OTHER_SCHEMAS)}
    return Survey(pa.schema(types, kept or None), titles, rows)


def _widened(kind: pa.DataType) -> pa.DataType:
    """Give a categorical column a 32-bit index, as the categories of all files may not fit a smaller one."""
    return pa.dictionary(pa.int32(), kind.value_type, kind.ordered) if pa.types.is_dictionary(kind) else kind


def _type_of(column: Any) -> pa.DataType:
    if not isinstance(column, list):
        return column.type
    kinds = set(map(type, column)) - {type(None)}
    if int in kinds and any(type(cell) is int and not -(2**63) <= cell < 2**63 for cell in column):
        return pa.string()
    found = pa.null()
    for kind in kinds:
        found = _common(found, TYPES.get(kind, pa.string()))
    return found


def _common(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    """Return a type that holds both, or else string."""
    if one == other:
        return one
    try:
        both = [pa.schema({"column": one}), pa.schema({"column": other})]
        return pa.unify_schemas(both, promote_options="permissive").types[0]
    except pa.ArrowException:
        return pa.string()
