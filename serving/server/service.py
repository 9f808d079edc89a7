"""The models that are being served: finding, loading and reloading them."""

import asyncio
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from mpd.errors import MPDError
from mpd.serving import contract
from mpd.serving.server import metrics
from mpd.serving.server.folders import load_folder, stamp
from mpd.serving.server.lane import Lanes
from mpd.serving.server.limits import Limits, Refusal
from mpd.serving.server.models import BareEncoder, Classifier, Loading, Model
from mpd.texts import Text

T = TypeVar("T")

log = logging.getLogger("mpd")


class Service:
    def __init__(self, folders: Mapping[str, Path], loading: Loading, limits: Limits) -> None:
        self.folders, self.limits, self._loading = folders, limits, loading
        self.models: dict[str, Model] = {}  # a request keeps the model it began with, so a reload fails none
        self.ready = False
        self._stamps: dict[str, object] = {}  # of each folder, when it was last read
        self._reloading, self._background = threading.Lock(), ThreadPoolExecutor(1)
        self._lanes = Lanes(limits.max_wait)
        for name in folders:  # an alert on an increase would miss a series that began at 1
            for outcome in "ok", "failed":
                metrics.reloads.labels(name, outcome)

    def find(self, name: str | None) -> Model:
        if name is None and len(self.folders) == 1:
            (name,) = self.folders
        if name is None or name not in self.folders:
            status, problem = (422, 'Name a "model"') if name is None else (404, "There is no such model")
            raise Refusal(status, f"{problem}. This server has: {', '.join(self.folders)}.")
        self.check_ready()
        return self.models[name]

    def check_ready(self) -> None:
        if not self.ready:
            raise Refusal(503, "The server is still loading its models. Try again shortly.")

    def check_count(self, texts: int) -> None:
        if texts > self.limits.max_texts:
            raise MPDError(
                f"{texts:,} texts are over the limit of {self.limits.max_texts:,} a request. Split them."
            )

    def check_texts(self, rows: Sequence[Any], model: Classifier) -> list[Text]:
        self.check_count(len(rows))
        return contract.check_texts(rows, model.trained.predictor.pairs, self.limits.max_characters)

    async def in_background(self, step: Callable[..., T], *arguments: Any) -> T:
        """For rare, slow steps. They wait for each other, and take no thread from classifying."""
        return await asyncio.wrap_future(self._background.submit(step, *arguments))

    def load(self, name: str) -> None:
        """Load a folder and warm it up, and only then let it serve."""
        with self._reloading:
            self._stamps[name] = stamp(self.folders[name])
            encoders = [encoder for model in self.models.values() for encoder in model.encoders]
            loaded = load_folder(self.folders[name], self._loading, encoders)
            model: Model
            if isinstance(loaded, Trained):
                model = Classifier(name, loaded, self._lanes)
            else:
                model = BareEncoder(name, loaded, self._lanes)
            asyncio.run(model.warm_up())
            old, self.models[name] = self.models.get(name), model
            if old:
                metrics.model_info.remove(name, contract.short(old.fingerprint))
            metrics.model_info.labels(name, contract.short(model.fingerprint)).set(1)
        places = {e.url or f"{e.device} in {e.spec.precision}" for e in model.encoders}
        log.info(
            "Loaded %s (%s), on %s.", name, contract.short(model.fingerprint), " and ".join(sorted(places))
        )

    def reload(self, name: str) -> None:
        try:
            self.load(name)
        except Exception as error:  # whatever is wrong with the new folder, the old model goes on
            metrics.reloads.labels(name, "failed").inc()
            raise MPDError(
                f"{name} was not reloaded, and its old version is still serving. {error}"
            ) from None
        metrics.reloads.labels(name, "ok").inc()

    def watch(self, interval: float, stop: threading.Event) -> None:
        """Reload each folder that has changed, and then stood still for one interval."""
        before = dict(self._stamps)
        while not stop.wait(interval):
            for name, path in self.folders.items():
                now = stamp(path)
                if now == before[name] and now != self._stamps[name]:
                    try:
                        self.reload(name)
                    except MPDError as error:
                        log.error("%s", error)
                before[name] = now

    def close(self) -> None:
        self._background.shutdown(cancel_futures=True)
        self._lanes.close()
