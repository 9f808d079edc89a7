"""Write a table with added columns, in a way that can be interrupted and resumed.

Every chunk becomes bytes that are appended to a spool file. For a text format the spool is the output.
Parquet and xlsx end in an index, so they are made from the spool once it is complete.
"""

import gzip
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mpd.errors import MPDError
from mpd.tables.cells import as_arrow, as_json, as_strings
from mpd.tables.chunks import Chunk, json_text, utf8
from mpd.tables.formulas import FORMULA_START, HARMLESS
from mpd.tables.options import OUTPUT_FORMATS
from mpd.tables.sources import format_of, is_gzip
from mpd.tables.survey import Survey

TEXT_FORMATS = ("csv", "tsv", "jsonl")
ROW_GROUP_BYTES = 4_000_000
PLAIN_TYPES = {pa.bool_(), pa.int8(), pa.int32(), pa.int64(), pa.float32(), pa.float64()}  # never need quotes
# By a cell's first byte. Most cells start with a letter or a digit, and a formula never does.
_MAY_START_FORMULA = np.array([not bytes([byte]).isalnum() for byte in range(256)])


def output_format(target: Path, asked: str | None) -> str:
    form = asked or format_of(target)
    if form not in OUTPUT_FORMATS or (not asked and target.suffix.lower() == ".xlsm"):
        raise MPDError(f"End {target} with one of .{', .'.join(OUTPUT_FORMATS)}, or add --output-format.")
    if is_gzip(target) and form not in TEXT_FORMATS:
        raise MPDError(f"The {form} format is compressed already. Leave the .gz off {target}.")
    return str(form)


@dataclass(frozen=True)
class Writer:
    """Encodes a header and chunks as the bytes of the spool."""

    format: str
    surveyed: Survey
    added: pa.Schema  # the columns that follow the input's
    gzip: bool = False
    exact_cells: bool = False  # if set, formulas in CSV and TSV are not escaped

    def header(self) -> bytes:
        titles = [self.surveyed.titles.get(name, name) for name in self.surveyed.schema.names]
        if self.format in ("jsonl", "parquet"):
            return self._packed(b"") if self.format == "jsonl" else b""
        return self._grid([[title] for title in titles + self.added.names])

    def encode(self, chunk: Chunk, added: pa.Table) -> bytes:
        if self.format == "jsonl":
            return self._packed(_json_lines(chunk, added))
        if self.format != "parquet":
            return self._grid(_columns(chunk, self.surveyed), added.columns)
        table = input_table(chunk, self.surveyed)
        for field, column in zip(added.schema, added.columns, strict=True):
            table = table.append_column(field, column)
        return ipc_bytes(table)

    def finish(self, spool: Path, finished: Path) -> Path:
        """Return the complete file: the spool itself, or one made from it at `finished`."""
        if self.format in TEXT_FORMATS:
            return spool
        if self.format == "parquet":
            _write_parquet(_spooled_tables(spool), finished)
        else:
            from mpd.tables.workbook_writing import write_workbook

            write_workbook(spool, finished)
        return finished

    def _grid(self, columns: Sequence[Any], added: Sequence[pa.ChunkedArray] = ()) -> bytes:
        if self.format == "xlsx":
            from mpd.tables.workbook_writing import spool_rows

            return spool_rows([*columns, *added])
        delimiter = "\t" if self.format == "tsv" else ","
        return self._packed(_delimited(columns, added, delimiter, escape=not self.exact_cells))

    def _packed(self, data: bytes) -> bytes:
        # A gzip file may be many members, one after another.
        return gzip.compress(data, compresslevel=4, mtime=0) if self.gzip else data


def input_table(chunk: Chunk, surveyed: Survey) -> pa.Table:
    """Convert a chunk to an Arrow table with the schema of the whole input."""
    try:
        return pa.table(
            list(map(as_arrow, _columns(chunk, surveyed), surveyed.schema.types)), schema=surveyed.schema
        )
    except pa.ArrowException as error:
        raise MPDError(
            f"A column of {chunk.source.name} does not fit the type that it has in the other files "
            f"({error}).\nScore this file by itself, or write JSON Lines."
        ) from None


def ipc_bytes(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with pa.ipc.new_stream(sink, table.schema, options=options) as stream:
        stream.write_table(table)
    return sink.getvalue().to_pybytes()


def _columns(chunk: Chunk, surveyed: Survey) -> list[Any]:
    if late := chunk.columns.keys() - set(surveyed.schema.names):
        raise MPDError(
            f"The column {min(late)!r} first appears after {chunk.place(0)}, when the header has been "
            "written. Use --output-format jsonl, or write to a file."
        )
    return [chunk.columns.get(name, [None] * len(chunk)) for name in surveyed.schema.names]


def _delimited(
    columns: Sequence[Any], added: Sequence[pa.ChunkedArray], delimiter: str, escape: bool
) -> bytes:
    def encode(column: Any) -> pa.Array:
        texts = as_strings(column)
        if not isinstance(column, list) and column.type in PLAIN_TYPES:
            return texts
        return _quoted(_escape_formulas(texts) if escape else texts, delimiter)

    cells = list(map(encode, columns))
    for are_scores, run in groupby(added, lambda column: column.type == pa.float32()):
        if are_scores:
            cells.append(_score_cells(list(run), delimiter))
        else:
            cells += map(encode, run)
    cells[-1] = pc.binary_join_element_wise(cells[-1], "", "\n", null_handling="replace")
    lines = pc.binary_join_element_wise(*cells, delimiter, null_handling="replace")
    return _bytes_of(lines)[0].tobytes()


def _bytes_of(texts: pa.Array | pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """A column's UTF-8, and each cell's offset in it. numpy scans those faster than a regex scans cells."""
    if isinstance(texts, pa.ChunkedArray):
        texts = texts.chunk(0) if texts.num_chunks == 1 else texts.combine_chunks()
    _, offsets, data = texts.buffers()
    offsets = np.frombuffer(offsets, np.int32)[texts.offset :][: len(texts) + 1]
    return np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def _escape_formulas(texts: pa.Array) -> pa.Array:
    """`escape_formula` for a whole column."""
    data, offsets = _bytes_of(texts)
    if not len(data) or not _MAY_START_FORMULA[data.take(offsets[:-1], mode="clip")].any():
        return texts
    formulas = pc.match_substring_regex(texts, f"^{FORMULA_START}")
    if not pc.any(formulas).as_py():
        return texts
    formulas = pc.and_not(formulas, pc.match_substring_regex(texts, f"^{HARMLESS}$"))
    return pc.if_else(formulas, pc.binary_join_element_wise("'", texts, ""), texts)


def _quoted(texts: pa.Array, delimiter: str) -> pa.Array:
    """Quote only the cells that need it. Arrow's own writer would quote every string."""
    data, offsets = _bytes_of(texts)
    quotes = data == ord('"')
    found = np.flatnonzero(quotes | (data == ord(delimiter)) | (data == ord("\n")) | (data == ord("\r")))
    if not len(found):
        return texts
    marks = pa.array(["", '"']).take((np.diff(np.searchsorted(found, offsets)) > 0).view(np.int8))
    return pc.binary_join_element_wise(
        marks, pc.replace_substring(texts, '"', '""') if quotes.any() else texts, marks, ""
    )


def _score_cells(columns: Sequence[pa.ChunkedArray], delimiter: str) -> pa.Array:
    """Format adjacent score columns as one delimited string for each row."""
    lists = _scores_as_json(np.column_stack([column.to_numpy() for column in columns]))
    if any(column.null_count for column in columns):
        lists = lists.replace(b"null", b"")
    if delimiter != ",":
        lists = lists.replace(b",", delimiter.encode())
    ends = np.flatnonzero(np.frombuffer(lists, np.uint8) == ord("]"))[: len(columns[0])]
    return _split(lists, np.append(0, ends + 1), 2, -1)  # each starts with "[[" or ",["


def _scores_as_json(scores: np.ndarray) -> bytes:
    """Format each float32 with the fewest digits that round-trip. orjson does that faster than Arrow."""
    return orjson.dumps(np.ascontiguousarray(scores), option=orjson.OPT_SERIALIZE_NUMPY)


def _json_lines(chunk: Chunk, added: pa.Table) -> bytes:
    """Encode a chunk as JSON Lines. A row that came from JSON keeps its original text, with keys added."""
    if chunk.objects is None:
        old = _members(chunk.columns, map(as_json, chunk.columns.values()))
    else:
        old = (row[1:-1].strip() for row in chunk.objects)
    if not (starts := [f"{{{row}, " if row else "{" for row in old]):
        return b""
    parts = [as_strings(starts)]
    for number, (name, column) in enumerate(zip(added.column_names, added.columns, strict=True)):
        parts += utf8(f"{', ' * bool(number)}{json_text(name)}: ").decode(), _added_as_json(column)
    return _bytes_of(pc.binary_join_element_wise(*parts, "}\n", ""))[0].tobytes()


def _added_as_json(column: pa.ChunkedArray) -> pa.Array:
    if column.type == pa.float32():
        numbers = _scores_as_json(column.to_numpy())
        commas = np.flatnonzero(np.frombuffer(numbers, np.uint8) == ord(","))
        return _split(numbers, np.concatenate([[0], commas, [len(numbers) - 1]]), 1)
    if pa.types.is_list(column.type):
        return as_strings(as_json(column))
    distinct = column.combine_chunks().dictionary_encode("encode")  # labels and errors repeat
    return as_strings(as_json(distinct.dictionary)).take(distinct.indices)


def _split(data: bytes, offsets: np.ndarray, start: int, stop: int | None = None) -> pa.Array:
    """The strings between the `offsets` of `data`, each sliced from `start` to `stop`."""
    buffers = [None, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(data)]
    pieces = pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)
    return pc.binary_slice(pieces, start, len(data) if stop is None else stop).view(pa.string())


def _members(names: Iterable[str], columns: Iterable[list[str]]) -> Iterator[str]:
    """Yield each row's `"name": value` pairs, from columns of JSON-encoded values."""
    form = ", ".join(json_text(name).replace("%", "%%") + ": %s" for name in names)
    return map(form.__mod__, zip(*columns, strict=True))


def _spooled_tables(spool: Path) -> Iterator[pa.Table]:
    with pa.OSFile(str(spool)) as file:
        while file.tell() < file.size():
            yield pa.ipc.open_stream(file).read_all()


def _write_parquet(tables: Iterator[pa.Table], path: Path) -> None:
    group = [next(tables)]
    # Scores hardly ever repeat, and trying a dictionary on them would take most of the time.
    repeating = [field.name for field in group[0].schema if field.type != pa.float32()]
    with pq.ParquetWriter(path, group[0].schema, use_dictionary=repeating) as writer:
        size = group[0].nbytes
        for table in tables:
            if size >= ROW_GROUP_BYTES:
                writer.write_table(pa.concat_tables(group))
                group, size = [], 0
            group.append(table)
            size += table.nbytes
        writer.write_table(pa.concat_tables(group))
