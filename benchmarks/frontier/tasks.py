"""The rows of each task, and the folder in which its trained classifiers and their results are kept."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.data import Rows, read_rows

SPLIT = 13
# For each task: its title, and how many test rows are used, from the top. AG News' pool is its last 5,000.
TASKS = {"sst2": ("SST-2", 872), "agnews": ("AG News", 2000), "banking77": ("Banking77", 3080)}


@dataclass(frozen=True)
class FrontierTask:
    name: str
    data: Path
    work: Path
    threads: int

    def rows(self, file: str) -> Rows:
        limit = TASKS[self.name][1] if file == "test" else None
        return read_rows(self.data / self.name, file.format(SPLIT), limit=limit)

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
