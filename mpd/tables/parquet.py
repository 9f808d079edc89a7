"""Read Parquet. Columns stay Arrow arrays, which preserves their types."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from mpd.errors import MPDError
from mpd.tables.chunks import CHUNK_SIZE, Chunk, check_width
from mpd.tables.sources import Source

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def read_parquet(source: Source, file: Path | IO[bytes], count: int) -> Iterator[Chunk]:
    try:
        # Without a buffer size, or with pre-buffering, Arrow holds whole row groups in memory.
        # Spark's INT96 times are in microseconds. Arrow's default, nanoseconds, ends in the year 2262.
        with pq.ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, coerce_int96_timestamp_unit="us"
        ) as parquet:
            names, metadata = parquet.schema_arrow.names, parquet.metadata
            check_width(source, len(names))
            if len(set(names)) < len(names):
                raise MPDError(f"{source.name} has two columns of one name. Rename one.")
            size = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
            count = max(1, min(count, CHUNK_SIZE * metadata.num_rows // max(size, 1)))
            done = 0
            for batch in parquet.iter_batches(count, use_threads=False):
                numbers = list(range(done + 1, done + len(batch) + 1))
                done += len(batch)
                columns = dict(zip(names, batch.columns, strict=True))
                for name, value in source.partition:
                    columns.setdefault(name, [None if value == NULL_PARTITION else value] * len(batch))
                yield Chunk(source, numbers, columns, metadata=batch.schema.metadata)
            if not done:
                yield Chunk(
                    source, [], {field.name: pa.nulls(0, field.type) for field in parquet.schema_arrow}
                )
    except pa.ArrowException as error:
        raise MPDError(f"{source.name} can't be read as Parquet: {error}\nCheck --input-format.") from None
