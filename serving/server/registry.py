"""The registry of served models: it loads their folders, finds them by name, and reloads them on a change."""

import asyncio
import logging
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

from fastapi import Request

from mpd.encoders import Encoder, stored
from mpd.encoders.opening import open_encoder
from mpd.errors import MPDError
from mpd.files import Scratch
from mpd.inference.model import Model
from mpd.records import join_records
from mpd.serving import contract
from mpd.serving.server import metrics
from mpd.serving.server.admission import HttpError, ServerLimits
from mpd.serving.server.middleware import header
from mpd.serving.server.models import ServedClassifier, ServedEncoder, ServedModel
from mpd.serving.server.workers import WorkerPools
from mpd.storage import folder
from mpd.storage.loading import load_folder, private_copy
from mpd.storage.rows import data_folder
from mpd.texts import Text

T = TypeVar("T")

log = logging.getLogger("mpd")


@dataclass(frozen=True)
class LoadOptions:
    device: str = "auto"
    threads: int | None = None
    show_examples: bool = False  # whether explanations may quote the training rows


class ModelRegistry:
    """The served models by name, with the limits and the worker pools that they share."""

    def __init__(self, folders: Mapping[str, Path], options: LoadOptions, limits: ServerLimits) -> None:
        self.folders, self.limits, self._options = folders, limits, options
        # A request keeps the model that it began with, so a reload fails no request.
        self.models: dict[str, ServedModel] = {}
        self.ready = False
        self._stamps: dict[str, object] = {}  # of each folder, when it was last read
        self._reloading, self._background = threading.Lock(), ThreadPoolExecutor(1)
        self._pools = WorkerPools(limits.max_wait)
        for name in folders:  # start each series at 0, or an alert on an increase would miss the first
            for outcome in "ok", "failed":
                metrics.reloads.labels(name, outcome)

    def find(self, name: str | None) -> ServedModel:
        """The model of this name. A server with one model needs no name."""
        if name is None and len(self.folders) == 1:
            (name,) = self.folders
        if name is None or name not in self.folders:
            status, problem = (422, 'Name a "model"') if name is None else (404, "There is no such model")
            raise HttpError(status, f"{problem}. This server has: {', '.join(self.folders)}.")
        self.check_ready()
        return self.models[name]

    def check_ready(self) -> None:
        if not self.ready:
            raise HttpError(503, "The server is still loading its models. Try again shortly.")

    def check_text_count(self, texts: int) -> None:
        if texts > self.limits.max_texts:
            raise MPDError(
                f"{texts:,} texts are over the limit of {self.limits.max_texts:,} a request. Split them."
            )

    def check_texts(self, rows: Sequence[Any], served: ServedClassifier) -> list[Text]:
        self.check_text_count(len(rows))
        if served.model.text_columns:
            rows = list(join_records(rows, served.model.text_columns))
        return contract.check_texts(rows, served.model.pairs, self.limits.max_characters)

    async def in_background(self, step: Callable[..., T], *arguments: Any) -> T:
        """Run a rare, slow step, such as a reload, on a thread that classifying does not use."""
        return await asyncio.wrap_future(self._background.submit(step, *arguments))

    def load(self, name: str) -> None:
        """Load a folder, warm its model up, and then swap it in."""
        with self._reloading:
            self._stamps[name] = _stamp(self.folders[name])
            encoders = [encoder for model in self.models.values() for encoder in model.encoders]
            loaded = _load_folder(self.folders[name], self._options, encoders)
            model: ServedModel
            if isinstance(loaded, Model):
                model = ServedClassifier(name, loaded, self._pools)
            else:
                model = ServedEncoder(name, loaded, self._pools)
            asyncio.run(model.warm_up())
            old, self.models[name] = self.models.get(name), model
            if old:
                metrics.model_info.remove(name, contract.short_fingerprint(old.fingerprint))
            metrics.model_info.labels(name, contract.short_fingerprint(model.fingerprint)).set(1)
        devices = {e.url or f"{e.device} in {e.spec.precision}" for e in model.encoders}
        log.info(
            "Loaded %s (%s), on %s.",
            name,
            contract.short_fingerprint(model.fingerprint),
            " and ".join(sorted(devices)),
        )

    def reload(self, name: str) -> None:
        try:
            self.load(name)
        except Exception as error:  # whatever is wrong with the new folder, the old model keeps serving
            metrics.reloads.labels(name, "failed").inc()
            raise MPDError(
                f"{name} was not reloaded, and its old version is still serving. {error}"
            ) from None
        metrics.reloads.labels(name, "ok").inc()

    def watch(self, interval: float, stop: threading.Event) -> None:
        """Reload each folder that has changed, and then stayed unchanged for one interval."""
        before = dict(self._stamps)
        while not stop.wait(interval):
            for name, path in self.folders.items():
                now = _stamp(path)
                if now == before[name] and now != self._stamps[name]:
                    try:
                        self.reload(name)
                    except MPDError as error:
                        log.error("%s", error)
                before[name] = now

    def close(self) -> None:
        self._background.shutdown(cancel_futures=True)
        self._pools.close()


def registry_of(request: Request) -> ModelRegistry:
    return request.scope["app"].registry


def model_of(request: Request, name: str | None) -> ServedModel:
    """The model that a request names. An encoder is checked against any If-Match header."""
    model = registry_of(request).find(name)
    request.scope["model"] = model.name
    wanted = header(request.scope, b"if-match", "*") if isinstance(model, ServedEncoder) else "*"
    if wanted not in ("*", f'"{model.fingerprint}"'):
        raise HttpError(
            412,
            f"{model.name} has been replaced. A head works only with the encoder that it was "
            "trained on: restore that one, or train again.",
        )
    return model


def check_folder(path: Path) -> None:
    if not any((path / manifest).is_file() for manifest in (folder.MANIFEST, stored.MANIFEST)):
        what = "is not a classifier's folder, nor an encoder's" if path.exists() else "does not exist"
        raise MPDError(f"{path} {what}. Make one with mpd train or mpd export.")


def _load_folder(
    path: Path, options: LoadOptions, open_encoders: Collection[Encoder]
) -> Model | stored.StoredEncoder:
    """Load a classifier's or an encoder's folder from a private copy.

    `HeldFile` only detects a `cp` over a loaded folder, and raises an error. A server must keep answering
    until it has reloaded, so it needs weights that nobody else can overwrite. The copy is deleted at once,
    and its files last for as long as they are open.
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

    scratch = Scratch()
    with private_copy(path, scratch, link=needs_no_copy) as copy:
        if not (copy / folder.MANIFEST).exists():
            return cast(stored.StoredEncoder, open_encoder(str(copy), options.device, options.threads))
        data = data_folder(path) if options.show_examples else None
        model = load_folder(copy, data, options.device, options.threads)
    if not options.show_examples:
        return model.without_rows()  # formats 1 and 2 keep them in the folder itself
    if model.missing_rows:
        log.warning("Explanations from %s will show no examples. %s", path, model.missing_rows)
    return model


def _stamp(path: Path) -> list[tuple[str, int, int, int]]:
    """A value that changes whenever a file in the folder does."""
    try:
        files = [(str(file), file.stat()) for file in sorted(path.rglob("*"))]
    except OSError:  # it is being replaced
        return []
    # On Windows, st_ctime is the time of creation.
    return [(name, stat.st_ino, stat.st_size, stat.st_ctime_ns + stat.st_mtime_ns) for name, stat in files]
