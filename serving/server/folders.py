"""Opening a served folder from a private copy, and noticing that the original has changed."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from mpd.encoders import Encoder, stored
from mpd.encoders.opening import open_encoder
from mpd.errors import MPDError
from mpd.files import Scratch
from mpd.inference.hosted import LLM
from mpd.inference.model import Model
from mpd.serving.contract import HostedOptions, short_fingerprint
from mpd.serving.server import metrics
from mpd.serving.server.audit import AuditOptions
from mpd.storage import folder
from mpd.storage.loading import load_folder, private_copy
from mpd.storage.rows import data_folder

Loaded = Model | stored.StoredEncoder

log = logging.getLogger("mpd")


@dataclass(frozen=True)
class LoadOptions:
    device: str = "auto"
    threads: int | None = None
    show_examples: bool = False  # whether explanations may quote the training rows
    audit: AuditOptions = field(default_factory=AuditOptions)
    hosted: HostedOptions = field(default_factory=HostedOptions)


def check_folder(path: Path) -> None:
    if not any((path / manifest).is_file() for manifest in (folder.MANIFEST, stored.MANIFEST)):
        what = "is not a classifier's folder, nor an encoder's" if path.exists() else "does not exist"
        raise MPDError(f"{path} {what}. Make one with mpd train or mpd export.")


@contextmanager
def copied(path: Path, scratch: Scratch, open_encoders: Collection[Encoder]) -> Iterator[Path]:
    """Make a private copy of a classifier's or an encoder's folder.

    `HeldFile` only detects a `cp` over a loaded folder, and raises an error. A server must keep answering
    until it has reloaded, so it needs weights that nobody else can overwrite. Once the copy is deleted, its
    files last for as long as they are open.
    """
    check_folder(path)
    open_hashes = {
        encoder.spec.hash for encoder in open_encoders if isinstance(encoder, stored.StoredEncoder)
    }

    def needs_no_copy(part: Path) -> bool:
        """True for an encoder that is open already and for a checkpoint, which are only hashed."""
        if (part / stored.MANIFEST).is_file():
            return stored.read_spec(part).hash in open_hashes
        return part.name in folder.CHECKPOINTS and not (part / folder.MANIFEST).exists()

    with private_copy(path, scratch, link=needs_no_copy) as copy:
        yield copy


def open_copy(copy: Path, original: Path, options: LoadOptions) -> Loaded:
    if not (copy / folder.MANIFEST).exists():
        return cast(stored.StoredEncoder, open_encoder(str(copy), options.device, options.threads))
    with folder.reading(copy):
        has_llm = any(stage["recipe"] == LLM for stage in folder.listed_stages(copy))  # it is shown examples
    data = data_folder(original) if options.show_examples or has_llm else None
    model = load_folder(copy, data, options.device, options.threads)
    return model if options.show_examples else model.without_rows()  # formats 1 and 2 hold their rows


def encoders_of(loaded: Loaded) -> list[Encoder]:
    if not isinstance(loaded, Model):
        return [loaded]
    return [encoder for stage in loaded.stages for encoder in stage.embedder.pass_encoders]


def log_loaded(name: str, loaded: Loaded, options: LoadOptions) -> None:
    devices = {e.url or f"{e.device} in {e.spec.precision}" for e in encoders_of(loaded)}
    fingerprint = loaded.fingerprint if isinstance(loaded, Model) else loaded.spec.hash
    log.info("Loaded %s (%s), on %s.", name, short_fingerprint(fingerprint), " and ".join(sorted(devices)))
    if isinstance(loaded, Model):
        options.audit.warn_if_idle(name, loaded)
        if options.show_examples and loaded.missing_rows:
            log.warning("Explanations from %s will show no examples. %s", name, loaded.missing_rows)


class Watcher:
    """Decides when each folder is loaded. `load` does the work, and is given the model's name."""

    def __init__(self, folders: Mapping[str, Path], load: Callable[[str], None]) -> None:
        self._folders, self._load = folders, load
        self._loaded: dict[str, object] = {}  # each folder's stamp when it was last read
        self._seen: dict[str, object] = {}  # and when it was last looked at
        for name in folders:  # start each series at 0, or an alert on an increase would miss the first
            for outcome in "ok", "failed":
                metrics.reloads.labels(name, outcome)

    def load(self, name: str) -> None:
        self._loaded[name] = _stamp(self._folders[name])
        self._load(name)

    def reload(self, name: str) -> None:
        try:
            self.load(name)
        except Exception as error:  # whatever is wrong with the new folder, the old model keeps serving
            metrics.reloads.labels(name, "failed").inc()
            raise MPDError(
                f"{name} was not reloaded, and its old version is still serving. {error}"
            ) from None
        metrics.reloads.labels(name, "ok").inc()

    def look(self) -> None:
        """Reload each folder that has changed, but not since the last look."""
        for name, path in self._folders.items():
            now = _stamp(path)
            if now == self._seen.get(name) and now != self._loaded[name]:
                try:
                    self.reload(name)
                except MPDError as error:
                    log.error("%s", error)
            self._seen[name] = now


def _stamp(path: Path) -> list[tuple[str, int, int, int]]:
    """A value that changes whenever a file in the folder does."""
    try:
        files = [(str(file), file.stat()) for file in sorted(path.rglob("*"))]
    except OSError:  # it is being replaced
        return []
    # On Windows, st_ctime is the time of creation.
    return [(name, stat.st_ino, stat.st_size, stat.st_ctime_ns + stat.st_mtime_ns) for name, stat in files]
