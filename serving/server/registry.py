"""The registry of served models: it loads their folders, finds them by name, and reloads them on a change."""

import asyncio
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from fastapi import Request

from mpd.errors import MPDError
from mpd.files import Scratch
from mpd.inference.model import Model
from mpd.manifest import value_hash
from mpd.network.limits import CallCount
from mpd.records import join_records
from mpd.serving import contract
from mpd.serving.server import metrics
from mpd.serving.server.admission import HttpError, ServerLimits
from mpd.serving.server.agreement import AgreementCollector
from mpd.serving.server.audit import Audit, Auditor
from mpd.serving.server.folders import Loaded, LoadOptions, Watcher, copied, log_loaded, open_copy
from mpd.serving.server.middleware import header
from mpd.serving.server.models import ServedClassifier, ServedEncoder, ServedModel
from mpd.serving.server.workers import WorkerPools
from mpd.texts import Text

T = TypeVar("T")


class ModelRegistry:
    """The served models by name, with the limits and the worker pools that they share.

    It starts no thread until it loads a model, so a supervisor can fork it.
    """

    def __init__(self, folders: Mapping[str, Path], options: LoadOptions, limits: ServerLimits) -> None:
        self.folders, self.limits, self.options = folders, limits, options
        # A request keeps the model that it began with, so a reload fails no request.
        self.models: dict[str, ServedModel] = {}
        self.ready = False
        self.scratch = Scratch()  # for what all the server's processes share
        # In one of several processes, these two are replaced by functions that act for them all.
        self.reload: Callable[[str], None] = self._reload
        self.traffic_metrics: Callable[[], bytes] = self.own_metrics
        self._watcher, self._reloading = Watcher(folders, self._load), threading.Lock()
        self._background, self._pools = ThreadPoolExecutor(1), WorkerPools(limits.max_wait)
        self._auditor = Auditor()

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
            self._watcher.load(name)

    def watch(self, interval: float, stop: threading.Event) -> None:
        """Reload each folder that has changed, and then stayed unchanged for one interval."""
        while not stop.wait(interval):
            with self._reloading:
                self._watcher.look()

    def prepare(self, name: str, loaded: Loaded) -> ServedModel:
        """Make a model ready to be served."""
        model: ServedModel
        if isinstance(loaded, Model):
            loaded.check_hosted()
            loaded.limit_calls(self.options.hosted.max_calls)
            for hosted in loaded.hosted:
                hosted.endpoint.calls = CallCount(self.scratch.path / "calls")
            # An audit's findings belong to the folder's content, and so outlast a reload that changes none.
            state = self.scratch.path / f"audit-{value_hash([name, loaded.fingerprint])}"
            audit = Audit(name, loaded, self.options.audit, self._auditor, state)
            model = ServedClassifier(name, loaded, self._pools, audit, self.options.hosted)
        else:
            model = ServedEncoder(name, loaded, self._pools)
        asyncio.run(model.warm_up())
        return model

    def switch(self, model: ServedModel) -> None:
        old, self.models[model.name] = self.models.get(model.name), model
        if old:
            metrics.model_info.remove(model.name, contract.short_fingerprint(old.fingerprint))
        metrics.model_info.labels(model.name, contract.short_fingerprint(model.fingerprint)).set(1)

    def own_metrics(self) -> bytes:
        """The metrics of this process's traffic."""
        drift = metrics.DriftCollector({model.name: model.drift for model in self._classifiers})
        return metrics.as_text(metrics.registry, drift)

    def all_metrics(self) -> bytes:
        audits = {model.name: found for model in self._classifiers if (found := model.audit.agreement)}
        return self.traffic_metrics() + metrics.as_text(AgreementCollector(audits))

    def close(self) -> None:
        self._background.shutdown(cancel_futures=True)
        self._auditor.close()
        self._pools.close()

    @property
    def _classifiers(self) -> list[ServedClassifier]:
        return [model for model in list(self.models.values()) if isinstance(model, ServedClassifier)]

    def _reload(self, name: str) -> None:
        with self._reloading:
            self._watcher.reload(name)

    def _load(self, name: str) -> None:
        path, scratch = self.folders[name], Scratch()
        encoders = [encoder for model in self.models.values() for encoder in model.encoders]
        with copied(path, scratch, encoders) as copy:
            loaded = open_copy(copy, path, self.options)
        self.switch(self.prepare(name, loaded))
        log_loaded(name, loaded, self.options)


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
