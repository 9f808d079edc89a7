"""Whether check, calibrate, suggest and novelty do what the docs say.

python -m benchmarks.rollout DATA check suspects calibrate suggest novelty [--model NAME] [--tasks sst2 ...]
python -m benchmarks.rollout DATA check --model default    # the models that mpd chooses by itself
python -m benchmarks.rollout DATA          # only the tables, from the rows that are kept
"""

import argparse
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks.data import RESULTS, SEEDS, Rows, add_results, read_results, read_rows
from mpd.dataset import Dataset
from mpd.errors import MPDError
from mpd.evaluation.labelled import evaluate_model
from mpd.inference.model import Model
from mpd.tables.examples import read_examples
from mpd.tasks.task import Task
from mpd.tasks.templates import template_sets
from mpd.training.calibration import calibrate
from mpd.training.checking import check
from mpd.training.selection import MANY_CLASSES
from mpd.training.settings import MULTILINGUAL_SENTENCE_MODEL, SMALL_SENTENCE_MODEL, Settings
from mpd.training.suggestion import suggest
from mpd.training.train import train

RESULTS_FILE = RESULTS / "rollout.jsonl"
# For each task, how many rows of its pool and of its test file are read.
TASKS = {
    "sst2": (1000, 872),
    "cr": (1000, 500),
    "agnews": (1000, 500),
    "trec": (1000, 500),
    "banking77": (2000, 1500),
    "clinc150": (2000, 1500),
    # No constant was set on these.
    "sst5": (1000, 500),
    "subj": (1000, 500),
    "mpqa": (1000, 500),
    "tweets-de": (1000, 870),
    "tweets-es": (1000, 870),
}
SPLITS = SEEDS[:3]
WRONG_SHARE, CALIBRATION_ROWS, LABELS, DRAWS = 0.05, 500, 50, 3

Results = Iterator[dict[str, Any]]


@dataclass(frozen=True)
class Split:
    folder: Path
    model: str
    seed: int

    @cached_property
    def rows(self) -> Rows:
        return read_rows(self.folder, f"train-{self.seed}")

    @cached_property
    def pool(self) -> Rows:
        return read_rows(self.folder, "pool", limit=TASKS[self.folder.name][0])

    @cached_property
    def test(self) -> Rows:
        return read_rows(self.folder, "test", limit=TASKS[self.folder.name][1])

    def train(self, rows: Rows) -> Model:
        """Train on the first built-in templates, so that the feature cache serves every later scoring."""
        classes, settings = sorted(set(self.rows.labels)), Settings(device="cpu", threads=1)
        if self.model != "default":
            foreign = self.folder.name.startswith("tweets") and self.model == SMALL_SENTENCE_MODEL
            model = MULTILINGUAL_SENTENCE_MODEL if foreign else self.model
            settings = replace(settings, model=model, sentence_model=None)
        if self.model != "default" or len(classes) < MANY_CLASSES:
            settings = replace(settings, task=Task(template_sets(Task(), classes, False)[0]))
        trained = train(_dataset(rows), settings, classes)
        return trained.map_stages(lambda stage: replace(stage, embedder=stage.embedder.cached()))

    def measure(self, trained: Model) -> dict[str, Any]:
        return evaluate_model(trained, _dataset(self.test)).metrics


def _dataset(rows: Rows) -> Dataset:
    return Dataset(rows.texts, rows.labels)


def estimates(split: Split) -> Results:
    for shots in 1, 2, 4, 8, 16:
        trained = split.train(split.rows.shots(shots))
        found, true = check(trained), split.measure(trained)["accuracy"]
        low, high = found["interval"]
        estimate = {"estimate": found["accuracy"], "low": low, "high": high, "test": true}
        yield {
            "shots": shots,
            **estimate,
            "gap": abs(found["accuracy"] - true),
            "inside": low <= true <= high,
        }


def wrong_labels(split: Split) -> Results:
    rng, rows = np.random.default_rng(split.seed), split.rows
    for draw in range(DRAWS if len(rows.texts) < 500 else 1):
        labels, planted = list(rows.labels), round(WRONG_SHARE * len(rows.texts))
        wrong = rng.choice(len(labels), planted, replace=False)
        for row in wrong:
            labels[row] = str(rng.choice(sorted(set(rows.labels) - {labels[row]})))
        listed = {
            one["text"] for one in check(split.train(Rows(rows.texts, labels)))["suspects"][: 2 * planted]
        }
        yield {"draw": draw, "planted": planted, "found": np.mean([rows.texts[r] in listed for r in wrong])}


def promises(split: Split) -> Results:
    """Calibrated on part of the test file, on the pool, whose class shares may differ, or on no new rows."""
    trained, order = (
        split.train(split.rows),
        np.random.default_rng(split.seed).permutation(len(split.test.texts)),
    )
    some, others = (
        split.test.take(rows) for rows in np.split(order, [min(CALIBRATION_ROWS, len(order) // 2)])
    )
    pool = split.pool.take(range(CALIBRATION_ROWS))
    for source, rows, test in (
        ("test", some, others),
        ("pool", pool, split.test),
        ("training", None, split.test),
    ):
        for accuracy in 0.8, 0.9, 0.95:
            case = {"source": source, "accuracy": accuracy}
            try:
                calibrated, _ = calibrate(trained, rows and _dataset(rows), accuracy)
            except MPDError:
                yield {**case, "promised": False}
                continue
            found = evaluate_model(calibrated, _dataset(test)).metrics
            outcome = {"answered": found["answered"], "right": found["answered_accuracy"]}
            yield {**case, "promised": True, **outcome, "kept": float(outcome["right"] >= accuracy)}


def suggestions(split: Split) -> Results:
    rng, pool = np.random.default_rng(split.seed), split.pool

    def accuracy_with(rows: Rows, chosen: Sequence[int]) -> float:
        more = pool.take(chosen)
        return split.measure(split.train(Rows(rows.texts + more.texts, rows.labels + more.labels)))[
            "accuracy"
        ]

    for shots in 0, 1, 4:
        rows = split.rows.shots(shots)
        suggested = accuracy_with(rows, suggest(split.train(rows), pool.texts, LABELS))
        random, doubled = (
            np.mean([accuracy_with(rows, rng.choice(len(pool.texts), count, False)) for _ in range(DRAWS)])
            for count in (LABELS, 2 * LABELS)
        )
        accuracies = {"suggested": suggested, "random": random, "twice_random": doubled}
        yield {"shots": shots, **accuracies, "gain": suggested - random}


def novelty(split: Split) -> Results:
    if not (path := split.folder / "out-of-scope-test.jsonl").exists():
        return
    trained = split.train(split.rows)
    texts = read_rows(split.folder, "test").texts, read_examples(path, labelled=False).texts
    good, strange = (trained.score(some, novelty=True) for some in texts)
    truth = np.arange(len(texts[0]) + len(texts[1])) >= len(texts[0])
    for name, sign in ("novelty", 1), ("confidence", -1):
        values = sign * np.append(getattr(good, name), getattr(strange, name))
        caught = np.mean(values[truth] > np.quantile(values[~truth], 0.95))
        at_limit = {
            "refused": np.mean(values[~truth] > 0.95),
            "caught_at_limit": np.mean(values[truth] > 0.95),
        }
        yield {
            "by": name,
            "auroc": roc_auc_score(truth, values),
            "caught": caught,
            **(at_limit if sign > 0 else {}),
        }


# Each measure, the ways to group its rows, and the columns whose means are shown.
MEASURES: dict[str, tuple[Any, list[list[str]], list[str]]] = {
    "check": (estimates, [["shots"], ["task"]], ["estimate", "test", "gap", "low", "high", "inside"]),
    "suspects": (wrong_labels, [["task"]], ["found"]),
    "calibrate": (promises, [["source"], ["source", "accuracy"]], ["promised", "kept", "answered", "right"]),
    "suggest": (suggestions, [["shots"], ["task"]], ["random", "twice_random", "suggested", "gain"]),
    "novelty": (novelty, [["by"]], ["auroc", "caught", "refused", "caught_at_limit"]),
}


def print_tables() -> None:
    for (name, model), rows in pd.DataFrame(read_results(RESULTS_FILE)).groupby(["measure", "model"]):
        _, groupings, columns = MEASURES[name]
        rows[columns] = 100 * rows[columns].astype(float)
        print(f"\n{name}, {model}: {len(rows)} runs, {rows[columns].mean().round(1).to_dict()}")
        for keys in groupings:
            print(rows.groupby(keys)[columns].mean().round(1).to_string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("measures", nargs="*", metavar="|".join(MEASURES))
    parser.add_argument("--model", default=SMALL_SENTENCE_MODEL)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    args = parser.parse_args()
    logging.getLogger("mpd").setLevel(logging.ERROR)
    keys = "measure", "model", "task", "seed"
    done = {tuple(row[key] for key in keys) for row in read_results(RESULTS_FILE)}
    for name, task, seed in product(args.measures, args.tasks, SPLITS):
        case = name, args.model, task, seed
        if case not in done and (args.data / task / f"train-{seed}.jsonl").exists():
            rows = list(MEASURES[name][0](Split(args.data / task, args.model, seed)))
            rounded = [
                {k: round(v, 4) if isinstance(v, float) else v for k, v in row.items()} for row in rows
            ]
            add_results(RESULTS_FILE, [dict(zip(keys, case, strict=True)) | row for row in rounded])
    print_tables()


if __name__ == "__main__":
    main()
