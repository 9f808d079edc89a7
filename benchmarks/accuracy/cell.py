"""One cell of a results table: a task, a number of shots and a split."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.data import SEEDS, Rows, read_rows
from mpd.dataset import Dataset
from mpd.encoders.cached import CachedEncoder
from mpd.evaluation.metrics import evaluate
from mpd.export.cache import cache_folder
from mpd.inference.stage import Stage
from mpd.texts import Text
from mpd.training.settings import Runtime, Settings
from mpd.training.train import train

TEST_ROWS = {"imdb": 300, "yelp": 300, "dbpedia": 300, "banking77": 3080, "clinc150": 4500}  # else 1,000
POOL_ROWS = {"banking77": 2000, "clinc150": 2000}  # the rest, which a large model reads: 1,000
SPLIT_SHOTS = 16


@dataclass
class Bench:
    """What the cells of a run share."""

    data: Path
    model: str
    threads: int | None
    encoders: dict[str, CachedEncoder] = field(default_factory=dict)
    embedded: dict[tuple[str, str], Any] = field(default_factory=dict)  # rows, by task and models

    @contextmanager
    def caching(self) -> Iterator[None]:
        """Within it, training opens each model only once, and caches the features of all texts."""
        open_uncached = Runtime.open

        def open_cached(runtime: Runtime, model: str) -> tuple[CachedEncoder, str]:
            if (location := runtime.locate(model)) not in self.encoders:
                encoder = open_uncached(runtime, model)[0]
                self.encoders[location] = CachedEncoder(encoder, cache_folder() / "features")
            return self.encoders[location], location

        with patch.object(Runtime, "open", open_cached):
            yield

    def rows(self, task: str, *names: str, limit: int | None = None) -> Rows:
        return read_rows(self.data / task, *names, limit=limit)


@dataclass(frozen=True)
class Cell:
    bench: Bench
    task: str
    shots: int
    seed: int
    test: Rows | None = None  # in place of the task's own

    @property
    def train_rows(self) -> Rows:
        """More shots than a split has are pooled from it and the splits after it."""
        start = SEEDS.index(self.seed)
        seeds = (SEEDS[start:] + SEEDS[:start]) if self.shots > SPLIT_SHOTS else [self.seed]
        return self.bench.rows(self.task, *(f"train-{seed}" for seed in seeds)).shots(self.shots)

    def test_rows(self, limit: int | None = None) -> Rows:
        return self.test or self.bench.rows(self.task, "test", limit=limit or TEST_ROWS.get(self.task, 1000))

    @property
    def pool(self) -> Rows:
        return self.bench.rows(self.task, "pool", limit=POOL_ROWS.get(self.task, 1000))

    @cached_property
    def classes(self) -> list[Any]:
        return sorted(set(self.bench.rows(self.task, f"train-{self.seed}").labels))

    def train(
        self,
        rows: Rows | None = None,
        unlabelled: Sequence[Text] = (),
        descriptions: Mapping[Any, str] | None = None,
        **settings: Any,
    ) -> tuple[Stage, float]:
        """The classifier, and the seconds of CPU that training took beyond encoding."""
        bench, rows = self.bench, rows or self.train_rows
        chosen = Settings(**{"model": bench.model, "threads": bench.threads, "device": "cpu", **settings})

        def busy() -> float:
            return time.process_time() - sum(encoder.seconds for encoder in bench.encoders.values())

        start, classes = busy(), () if rows.texts else self.classes
        with bench.caching():
            model = train(Dataset(rows.texts, rows.labels), chosen, classes, unlabelled, descriptions)
        return model.first, busy() - start

    def measure(self, stage: Stage, limit: int | None = None) -> dict[str, Any]:
        rows = self.test_rows(limit)
        found = evaluate(rows.labels, stage.score(rows.texts))
        tokens = stage.embedder.tokenize(rows.texts).lengths.mean()
        return {name: round(found[name], 4) for name in ("accuracy", "calibration_error", "rows")} | {
            "tokens": round(tokens, 1)
        }

    def share_right(self, predictions: Any, limit: int | None = None) -> dict[str, Any]:
        labels = self.test_rows(limit).labels
        return {"accuracy": round(float(np.mean(np.array(predictions) == labels)), 4), "rows": len(labels)}
