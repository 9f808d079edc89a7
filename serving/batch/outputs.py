"""Write scored chunks to a pipe, or to a spool file with checkpoints."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import IO

import pyarrow as pa

from mpd.files import open_private
from mpd.serving.batch.results import Summary
from mpd.serving.batch.workspace import NOTHING, ResumePoint, Workspace
from mpd.tables.chunks import Chunk
from mpd.tables.writing import Writer

SAVE_SECONDS = 1.0  # the shortest time between checkpoints, as each waits for the disk


@dataclass
class Output:
    file: IO[bytes]
    writer: Writer
    summary: Summary

    def write(self, chunk: Chunk, added: pa.Table) -> None:
        self.summary.add(added, chunk.place)
        self.append(self.writer.encode(chunk, added), Summary())

    def append(self, data: bytes, summary: Summary) -> None:
        """Write a chunk that has been encoded and summarised."""
        self.file.write(data)
        self.file.flush()
        self.summary.merge(summary)

    def keep(self, scores: pa.Table) -> None:
        """Save the scores of a partly scored chunk. This does nothing for a pipe, which can't be resumed."""


@dataclass
class Spool(Output):
    """A resumable output file. Each checkpoint records how many of its bytes and chunks are complete."""

    path: Path
    work: Workspace
    resume_point: ResumePoint
    chunks: int
    saved_at: float

    @staticmethod
    def is_whole(work: Workspace, resume_point: ResumePoint) -> bool:
        path = work.files / "rows"
        return path.exists() and path.stat().st_size >= resume_point.state["bytes"]

    @classmethod
    @contextmanager
    def opened(
        cls, work: Workspace, resume_point: ResumePoint, writer: Writer, empty: Summary
    ) -> Iterator["Spool"]:
        path, state = work.files / "rows", resume_point.state
        with path.open("r+b") if state else open_private(path) as file:
            file.seek(file.truncate(state.get("bytes", 0)))
            if not state:
                file.write(writer.header())
            summary = Summary(**state["summary"]) if state else empty
            yield cls(
                file, writer, summary, path, work, resume_point, state.get("chunks", 0), time.monotonic()
            )

    def append(self, data: bytes, summary: Summary) -> None:
        super().append(data, summary)
        if sys.platform == "linux" and data:  # starts the disk on these bytes, so that `save` waits less
            os.posix_fadvise(self.file.fileno(), self.file.tell() - len(data), 0, os.POSIX_FADV_DONTNEED)
        self.chunks += 1
        self.keep(NOTHING)

    def keep(self, scores: pa.Table) -> None:
        if time.monotonic() - self.saved_at >= SAVE_SECONDS:
            self.save(scores)

    def save(self, scores: pa.Table = NOTHING) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())  # the rows must be on the disk before the resume point that counts them
        state = {"bytes": self.file.tell(), "chunks": self.chunks, "summary": asdict(self.summary)}
        self.resume_point = replace(self.resume_point, state=state, scores=scores)
        self.work.save(self.resume_point)
        self.saved_at = time.monotonic()
