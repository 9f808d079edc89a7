"""The private folder `OUT.partial`, which holds a run's unfinished output, its checkpoint and its lock."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pyarrow as pa

from mpd.errors import MPDError
from mpd.files import make_private_folder, open_private, restrict_access, work_folder
from mpd.serving.batch.request import Listener, Request, require_scored_rows
from mpd.serving.batch.results import Summary
from mpd.tables.sources import Source, open_bytes
from mpd.tables.survey import Survey

FORMAT = 4  # of unfinished work. Raise it whenever rows may be read, chunked or written differently.
VERSION = "version of mpd"
NOTHING = pa.table({})


@dataclass(frozen=True)
class ResumePoint:
    identity: dict[str, str]  # what must be unchanged for the run to be resumed
    surveyed: Survey
    state: dict[str, Any]  # the engine's progress
    scores: pa.Table = field(default_factory=lambda: NOTHING)  # of the partly scored chunk
    guessed: bool = False  # whether `surveyed` is of the input's first rows alone
    replaces: list[int] | None = (
        None  # the `stamp` of an earlier output, whose fallback rows this run fills in
    )


@dataclass(frozen=True)
class Workspace:
    target: Path
    folder: Path
    inputs: list[Path | None]

    @property
    def files(self) -> Path:
        """Where an engine keeps its work. The underscore hides it from readers of folders."""
        return self.folder / "_work"

    def resume(self, identity: dict[str, str], request: Request, listener: Listener) -> ResumePoint | None:
        """Return this job's checkpoint, or None. Another job's is an error, unless overwriting."""
        if not (path := self.files / "checkpoint").exists():
            return None
        try:
            resume_point = _parse(path.read_bytes())
            changed = [name for name in identity if resume_point.identity.get(name) != identity[name]]
            cause = f"the {' and the '.join(changed)} changed"
            if VERSION in changed:  # and with it, perhaps, how the rest is recorded
                cause = f"the {VERSION} changed (it was {resume_point.identity.get(VERSION)})"
        except (ValueError, KeyError, TypeError, OSError):
            changed, cause = ["checkpoint"], "its checkpoint was damaged"
        if not changed:
            return resume_point
        if not request.overwrite:
            raise MPDError(
                f"{self.folder} holds unfinished work, but {cause} since.\n"
                "Undo the change to resume it, or add --overwrite to start again."
            )
        listener.note(f"Starting again, as {cause}.")
        return None

    def start(self) -> None:
        """Drop any earlier work, the resume point first."""
        (self.files / "checkpoint").unlink(missing_ok=True)
        shutil.rmtree(self.files, ignore_errors=True)
        make_private_folder(self.files)

    def require_scored_rows(self, summary: Summary) -> None:
        """Raise if every row failed, and then keep nothing to resume."""
        try:
            require_scored_rows(summary)
        except MPDError:
            (self.files / "checkpoint").unlink()
            raise

    def save(self, resume_point: ResumePoint) -> None:
        surveyed = resume_point.surveyed
        record = {
            "identity": resume_point.identity,
            "state": resume_point.state,
            "guessed": resume_point.guessed,
            "replaces": resume_point.replaces,
            "layout": [surveyed.schema.serialize().hex().decode(), surveyed.titles, surveyed.rows],
        }
        table = resume_point.scores.combine_chunks().replace_schema_metadata({"mpd": json.dumps(record)})
        with open_private(self.files / "next") as file, pa.ipc.new_stream(file, table.schema) as stream:
            stream.write_table(table)
        move(self.files / "next", self.files / "checkpoint")

    def publish(self, finished: Path, resume_point: ResumePoint, overwrite: bool) -> None:
        """Rename the finished file or folder to the target."""
        self.check_target(overwrite)  # something may have appeared since the start
        if self.target.exists():
            shutil.copymode(self.target, finished)
        elif finished.is_file():  # it was private while unfinished, and now gets the mode of any new file
            (usual := self.files / "empty").touch()
            shutil.copymode(usual, finished)
        restrict_access(finished, self.target, self.inputs)
        if finished.is_dir():
            for shard in finished.iterdir():
                restrict_access(shard, finished)
        self.save(replace(resume_point, state=resume_point.state | {"published": stamp(finished)}))
        if self.target.is_dir():
            self.target.rename(self.files / "replaced")
        move(finished, self.target)

    def is_published(self, resume_point: ResumePoint | None) -> bool:
        """Whether a run was killed between publishing and clearing up."""
        return bool(
            resume_point
            and self.target.exists()
            and resume_point.state.get("published") == stamp(self.target)
        )

    def check_target(self, overwrite: bool) -> None:
        if self.target.exists() and not overwrite:
            raise MPDError(f"{self.target} exists. Add --overwrite to replace it, or choose another --out.")

    def copy_of(self, source: Source, number: int) -> Source:
        """Copy a pipe to a file, so that it can be hashed and read twice."""
        path = self.folder / "_piped" / str(number)
        make_private_folder(path.parent)
        with open_bytes(source) as pipe, open_private(path) as file:
            shutil.copyfileobj(pipe, file)
        return replace(source, path=path)


@contextmanager
def workspace(request: Request, sources: list[Source]) -> Iterator[Workspace]:
    """Hold the target's lock. The folder is removed at the end, unless a failure left work to resume."""
    target = Path(request.out).expanduser().resolve()
    _check_apart(target, request, sources)
    work = Workspace(target, target.with_name(target.name + ".partial"), [source.path for source in sources])
    try:
        if not (work.files / "checkpoint").exists():
            work.check_target(request.overwrite)
        with work_folder(work.folder, "_work/checkpoint"):
            try:
                yield work
            finally:
                shutil.rmtree(work.folder / "_piped", ignore_errors=True)
    except OSError as error:
        raise MPDError(
            f"{target} can't be written: {error.strerror or error}.\n"
            "Fix that and run the same command, which resumes from its last checkpoint."
        ) from None


def identify(request: Request, sources: list[Source], fingerprint: str, engine: str) -> dict[str, str]:
    """Return what identifies a job: its input's hash, its classifier, its options and mpd's version."""
    digest = hashlib.sha256()
    for source in sources:
        try:
            with open(str(source.path), "rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise MPDError(f"{source.name} can't be read: {error.strerror}.") from None
        digest.update(json.dumps([content, source.format, source.partition]).encode())
    settings = [engine, asdict(request.options), request.output_format, request.prefix]
    return {
        "input": digest.hexdigest(),
        "classifier": fingerprint,
        "options": json.dumps([*settings, request.threshold, request.max_novelty, request.fallback]),
        VERSION: f"{version('multi-prompt-decoder')}, format {FORMAT}",
    }


def stamp(path: Path | None) -> list[int]:
    """Return the size and modification time, which a write changes and a rename does not."""
    if path is None or not path.exists():
        return []
    return [path.stat().st_size, path.stat().st_mtime_ns]


def check_unchanged(work: Workspace, sources: list[Source], stamps: list[list[int]]) -> None:
    for source, before in zip(sources, stamps, strict=True):
        if stamp(source.path) != before:
            raise MPDError(
                f"{source.name} was changed while it was being scored, so {work.target} was not written.\n"
                "When the file is complete, run the same command with --overwrite."
            )


def move(path: Path, target: Path) -> None:
    """Rename once the bytes are on the disk, or a power cut could leave a short file under the new name."""
    if path.is_file():
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    path.replace(target)


def _check_apart(target: Path, request: Request, sources: list[Source]) -> None:
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise MPDError(f"{request.out} is not a file. For standard output, use --out -.")
    if any(source.path and target.exists() and target.samefile(source.path) for source in sources):
        raise MPDError(f"{request.out} is part of the input. Choose another --out.")
    if request.source != "-" and target.is_relative_to(Path(request.source).expanduser().resolve()):
        raise MPDError(
            f"{request.out} is inside the input, where it would be read next time. Choose another --out."
        )


def _parse(data: bytes) -> ResumePoint:
    table = pa.ipc.open_stream(data).read_all()
    record = json.loads(table.schema.metadata[b"mpd"])
    schema, titles, rows = record["layout"]
    surveyed = Survey(pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(schema))), titles, rows)
    scores, guessed = table.replace_schema_metadata(), record.get("guessed", False)
    return ResumePoint(record["identity"], surveyed, record["state"], scores, guessed, record.get("replaces"))
