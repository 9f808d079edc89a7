"""Where scored chunks go: straight into a pipe, or into a spool file with checkpoints."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO

import pyarrow as pa

from mpd.serving.batch.results import Summary
from mpd.serving.batch.workspace import NOTHING, Checkpoint, Workspace
from mpd.tables.chunks import Chunk
from mpd.tables.writing import Writer

CHECKPOINT_SECONDS = 1.0  # at least this long between two, as each waits for the disk


@dataclass
class Output:
    file: IO[bytes]
    writer: Writer
    summary: Summary

    def write(self, chunk: Chunk, added: pa.Table) -> None:
        self.file.write(self.writer.encode(chunk, added))
        self.file.flush()
        self.summary.add(added, chunk.place)

    def keep(self, scores: pa.Table) -> None:
        """Take the scores so far of a chunk that is under way. A pipe has no use for them."""


@dataclass
class Spool(Output):
    """A checkpoint says how many bytes of the spool count, and how many chunks they hold."""

    path: Path
    work: Workspace
    checkpoint: Checkpoint
    chunks: int
    saved_at: float

    @staticmethod
    def is_whole(work: Workspace, checkpoint: Checkpoint) -> bool:
        path = work.files / "rows"
        return path.exists() and path.stat().st_size >= checkpoint.state["bytes"]

    @classmethod
    @contextmanager
    def opened(cls, work: Workspace, checkpoint: Checkpoint, writer: Writer) -> Iterator["Spool"]:
        path, state = work.files / "rows", checkpoint.state
        with path.open("r+b" if state else "wb") as file:
            file.seek(file.truncate(state.get("bytes", 0)))
            if not state:
                file.write(writer.header())
            summary = Summary(**state.get("summary", {}))
            yield cls(file, writer, summary, path, work, checkpoint, state.get("chunks", 0), time.monotonic())

    def write(self, chunk: Chunk, added: pa.Table) -> None:
        super().write(chunk, added)
        self.chunks += 1
        self.keep(NOTHING)

    def keep(self, scores: pa.Table) -> None:
        if time.monotonic() - self.saved_at >= CHECKPOINT_SECONDS:
            self.save(scores)

    def save(self, scores: pa.Table = NOTHING) -> Checkpoint:
        self.file.flush()
        os.fsync(self.file.fileno())  # the rows must be on the disk before the checkpoint that counts them
        state = {"bytes": self.file.tell(), "chunks": self.chunks, "summary": asdict(self.summary)}
        checkpoint = replace(self.checkpoint, state=state, scores=scores)
        self.work.save(checkpoint)
        self.saved_at = time.monotonic()
        return checkpoint
