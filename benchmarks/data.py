"""The benchmark data: a folder for each task, with train-SEED.jsonl, dev-SEED.jsonl and test.jsonl."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpd.texts import Text, problem

SEEDS = (13, 21, 42, 87, 100)
RESULTS = Path(__file__).parent / "results"


@dataclass(frozen=True)
class Rows:
    texts: list[Text]
    labels: list[Any]

    def shots(self, count: int) -> "Rows":
        """The first `count` rows of each class."""
        seen: Counter[Any] = Counter()
        kept = [i for i, label in enumerate(self.labels) if seen.update([label]) or seen[label] <= count]
        return self.take(kept)

    def take(self, rows: Iterable[int]) -> "Rows":
        kept = list(rows)
        return Rows([self.texts[i] for i in kept], [self.labels[i] for i in kept])


def read_rows(folder: Path, *names: str, limit: int | None = None) -> Rows:
    """The distinct rows of these files, less any whose text is empty."""
    rows = [json.loads(line) for name in names for line in (folder / f"{name}.jsonl").open(encoding="utf-8")]
    pairs = [((r["text"], r["text2"]) if "text2" in r else r["text"], r["label"]) for r in rows[:limit]]
    kept = [pair for pair in (dict.fromkeys(pairs) if len(names) > 1 else pairs) if not problem(pair[0])]
    return Rows([text for text, _ in kept], [label for _, label in kept])


def read_recalls(data: Path, name: str, *levels: str) -> Rows:
    """Food recall notices, each with its title. A label is the path through these levels."""
    rows = [json.loads(line) for line in (data / "recalls" / f"{name}.jsonl").open(encoding="utf-8")]
    labels = [" > ".join(row[level] for level in levels) for row in rows]
    return Rows([f"{row['title']}\n{row['text']}" for row in rows], labels)


def read_results(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.open()] if path.exists() else []


def add_results(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
