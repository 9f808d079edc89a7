"""The rows of each task, and the folder in which its trained classifiers and their results are kept."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.data import Rows, read_recalls, read_rows

SPLIT, SHOTS, DEV_SHOTS = 13, 16, 8
# For each task: its title, and how many test rows are used, from the top. AG News' pool is its last 5,000.
TASKS = {
    "sst2": ("SST-2", 872),
    "agnews": ("AG News", 2000),
    "banking77": ("Banking77", 3080),
    "recalls": ("Recalls", 565),
}


@dataclass(frozen=True)
class FrontierTask:
    name: str
    data: Path
    work: Path
    threads: int

    def rows(self, file: str) -> Rows:
        if self.name == "recalls":
            return _recalls(self.data)[file]
        limit = TASKS[self.name][1] if file == "test" else None
        return read_rows(self.data / self.name, file.format(SPLIT), limit=limit)

    @property
    def many_texts(self) -> list[str]:
        """The pool and the whole test file, on which the quickest classifiers are timed."""
        test = self.rows("test") if self.name == "recalls" else read_rows(self.data / self.name, "test")
        return list(dict.fromkeys(self.pool + test.texts))

    @property
    def pool(self) -> list[str]:
        """The unlabelled texts."""
        return self.rows("pool").texts

    def folder(self, contender: str) -> Path:
        return self.work / self.name / contender

    def results(self, contender: str) -> dict[str, Any] | None:
        path = self.folder(contender).with_name(f"{contender}.json")
        return json.loads(path.read_text()) if path.exists() else None

    def record(self, contender: str, predictions: Any, **facts: Any) -> None:
        """Record a contender's answers on the test rows. It then counts as done."""
        predictions = np.asarray(predictions)
        accuracy = round(float(np.mean(predictions == self.rows("test").labels)), 4)
        results = {"accuracy": accuracy, "test_rows": len(predictions), **facts}
        shown = {name: value for name, value in results.items() if name not in ("stages", "pool_labels")}
        print(self.name, contender, shown, flush=True)
        path = self.folder(contender).with_name(f"{contender}.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(results | {"predictions": predictions.tolist()}))


def _recalls(data: Path) -> dict[str, Rows]:
    """It has no splits, so each category's rows go in turn to the labelled rows, dev and the pool."""
    rows = read_recalls(data, "train-all", "category")
    rows = rows.take(np.random.default_rng(SPLIT).permutation(len(rows.texts)))
    turns = [rows.labels[:index].count(label) for index, label in enumerate(rows.labels)]
    parts = np.digitize(turns, [SHOTS, SHOTS + DEV_SHOTS])
    files = {
        name: rows.take(np.flatnonzero(parts == i)) for i, name in enumerate(["train-{}", "dev-{}", "pool"])
    }
    return files | {"test": read_recalls(data, "test", "category")}
