"""The background thread that encodes the pool, retrains as labels arrive, and ranks the next texts."""

import logging
import threading
import time
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mpd.dataset import Dataset, take_features
from mpd.errors import MPDError
from mpd.inference.model import Model
from mpd.inference.stage import Stage
from mpd.texts import Text
from mpd.training.checking import check
from mpd.training.editing import add_examples
from mpd.training.suggestion import choose_for
from mpd.training.trainer import refuse_llm

MAX_READ = 10_000  # texts that the model chooses among: 250 MB of features on RoBERTa-large
SLICE = 16  # texts encoded at once; the page opens after the first slice, about 2 s on RoBERTa-large
AHEAD = 20  # texts picked at once, which is more than a person labels during one retraining

log = logging.getLogger("mpd")


@dataclass(frozen=True)
class Ranking:
    """The latest classifier, and the texts that it would learn most from."""

    stage: Stage
    read: int  # the first `read` texts have features
    rows: Sequence[int]  # the texts most worth labelling, the best first


@dataclass(frozen=True)
class Estimate:
    """The cross-validated accuracy, or a note on why there is none."""

    accuracy: float | None = None
    interval: Sequence[float] | None = None
    note: str = ""


class ActiveLearner:
    """Retrains and ranks on its own thread. Others only swap immutable values with it, so they never wait."""

    def __init__(self, model: Model, texts: list[Text]) -> None:
        self.texts, self.space = texts, model.space
        # With the cache, a retraining finds the labelled texts' features, and a restart finds the pool's.
        refuse_llm(model.first)
        model = model.map_stages(lambda stage: replace(stage, embedder=stage.embedder.cached()))
        # The page refuses no text, so no retraining has to calibrate a threshold again.
        self._base = self._model = model.without_limits()
        self._features: dict[str, np.ndarray] = {}
        self._unreadable: Set[int] = frozenset()  # rows such as emoji, on which the model has no evidence
        self._read, self._pool = 0, min(len(texts), MAX_READ)
        self._labels: Mapping[Text, Any] = {}
        self._learnt: Mapping[Text, Any] | None = None
        self._done: Set[int] = frozenset()
        self._changed, self._stopped = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="mpd-learner", daemon=True)
        self.ranking, self._estimate = Ranking(model.first, 0, ()), Estimate()

    def start(self) -> None:
        if self.texts:
            self._base.first.announce_calls(self.texts[: self._pool])
            self._read_slice()
            self._rank()
        log.addFilter(self._is_from_another_thread)
        self._thread.start()

    def stop(self) -> None:
        """Stop the thread, once it has finished the step in progress."""
        self._stopped.set()
        self._changed.set()
        self._thread.join()
        log.removeFilter(self._is_from_another_thread)

    def update(self, labels: Mapping[Text, Any], done: Set[int]) -> None:
        """Tell the thread all the labels so far, and the rows that are labelled or skipped."""
        self._labels, self._done = labels, done
        self._changed.set()

    def probabilities(self, row: int) -> dict[Any, float]:
        """Each class's probability for a text, or nothing if it is not encoded yet, or is unreadable."""
        ranking = self.ranking
        if row >= ranking.read or row in self._unreadable:
            return {}
        [found] = ranking.stage.predict_proba(self._embedded([row])).tolist()
        return dict(zip(ranking.stage.head.space.classes, found, strict=True))

    def status(self) -> dict[str, Any]:
        retraining = self._learnt != self._labels and self._thread.is_alive()
        return {
            "pool": self._pool,
            "read": self.ranking.read,
            "retraining": retraining,
            **vars(self._estimate),
        }

    def _run(self) -> None:
        try:
            while not self._stopped.is_set():
                self._changed.clear()
                began = time.monotonic()
                self._learn(self._labels)
                if self._read < self._pool:
                    self._read_more(time.monotonic() - began)
                else:
                    self._changed.wait()
        except Exception as error:
            self._estimate = Estimate(note=f"Labels are still saved, but the model has stopped: {error}")
            if not isinstance(error, MPDError):
                raise

    def _learn(self, labels: Mapping[Text, Any]) -> None:
        """Train the classifier that `mpd add` would make from the folder and these labels."""
        if labels == self._learnt:
            return self._rank()
        try:
            if self._base.first.examples is None:
                raise MPDError(self._base.missing_rows or "This classifier holds no training rows.")
            self._model = (
                add_examples(self._base, Dataset(list(labels), list(labels.values())))
                if labels
                else self._base
            )
        except MPDError as error:
            self._rank()
            self._estimate = Estimate(note=f"Labels are saved, but the model does not learn them. {error}")
        else:
            self._rank()
            if not self._stopped.is_set():
                self._estimate = _estimate(self._model)
        self._learnt = labels

    def _rank(self) -> None:
        done = self._done
        rows = [row for row in range(self._read) if row not in done]
        chosen = choose_for(self._model.first, self._embedded(rows), AHEAD) if rows else []
        self.ranking = Ranking(self._model.first, self._read, [rows[index] for index in chosen])

    def _embedded(self, rows: list[int]) -> Dataset:
        return Dataset([self.texts[row] for row in rows], features=take_features(self._features, rows))

    def _read_more(self, seconds: float) -> None:
        """Encode texts for at least `seconds`, then until a label arrives or their number has doubled."""
        deadline, goal = time.monotonic() + seconds, 2 * self._read
        while self._read < self._pool and not self._stopped.is_set():
            self._read_slice()
            if time.monotonic() > deadline and (self._changed.is_set() or self._read >= goal):
                return

    def _read_slice(self) -> None:
        stage, rows = self._base.first, slice(self._read, min(self._read + SLICE, self._pool))
        for name, values in stage.embedder.embed(self.texts[rows]).items():
            if name not in self._features:
                self._features[name] = np.empty((self._pool, *values.shape[1:]), values.dtype)
            self._features[name][rows] = values
        unreadable = stage.unreadable(self.texts[rows])
        self._unreadable |= set((rows.start + np.flatnonzero(unreadable)).tolist())
        self._read = rows.stop

    def _is_from_another_thread(self, record: logging.LogRecord) -> bool:
        """A log filter. Without it, training's messages would be printed again after every label."""
        return record.thread != self._thread.ident


def _estimate(model: Model) -> Estimate:
    try:
        found = check(model)
    except MPDError:
        return Estimate(note="The expected accuracy will show here once there are enough labels.")
    return Estimate(found["accuracy"], found["interval"], " ".join(found["notes"]))
