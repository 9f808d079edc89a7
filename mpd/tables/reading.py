"""Read any table as a stream of chunks."""

import io
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from mpd.errors import MPDError
from mpd.tables.chunks import CHUNK_ROWS, Chunk
from mpd.tables.delimited import read_delimited
from mpd.tables.json_files import read_json, read_jsonl
from mpd.tables.options import TableOptions
from mpd.tables.sources import Source, is_gzip, open_bytes
from mpd.tables.text_files import read_document, read_txt

MAX_IN_MEMORY = 256_000_000  # bytes of Parquet or xlsx from a pipe or a .gz, where nothing can seek
TEXT_READERS = {
    "csv": read_delimited,
    "tsv": read_delimited,
    "jsonl": read_jsonl,
    "json": read_json,
    "txt": read_txt,
    "document": read_document,
}


def read_chunks(source: Source, options: TableOptions, count: int = CHUNK_ROWS) -> Iterator[Chunk]:
    """Yield one or more chunks of up to about `count` rows. The same file always gives the same chunks."""
    try:
        if source.format == "parquet":  # Arrow and openpyxl are slow to import
            from mpd.tables.parquet import read_parquet

            yield from read_parquet(source, _seekable(source), count)
        elif source.format == "xlsx":
            from mpd.tables.workbooks import read_workbook

            yield from read_workbook(source, _seekable(source), options, count)
        elif source.format == "txt" and len(options.columns or ()) > 1:
            yield from read_delimited(source, options, count)
        else:
            yield from TEXT_READERS[source.format](source, options, count)
    except (OSError, EOFError, zlib.error) as error:
        raise MPDError(
            f"{source.name} can't be read: {error}. Check that it is whole and yours to read."
        ) from None


def _seekable(source: Source) -> Path | IO[bytes]:
    if source.path and not source.is_pipe and not is_gzip(source.path):
        return source.path
    with open_bytes(source) as file:
        data = file.read(MAX_IN_MEMORY + 1)
    if len(data) > MAX_IN_MEMORY:
        raise MPDError(
            f"{source.name} has over {MAX_IN_MEMORY:,} bytes. Save it as a plain .{source.format} file."
        )
    return io.BytesIO(data)
