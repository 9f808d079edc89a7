"""python -m benchmarks.strays DATA

How well confidence tells texts that fit no class, with and without the discount for novelty, and what the
discount does to the calibration of the other texts. Writes strays.jsonl.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.data import RESULTS, add_results, read_rows
from mpd.dataset import Dataset
from mpd.evaluation.metrics import evaluate
from mpd.training.settings import Settings
from mpd.training.train import train

TASKS = {"sofmattress": "train-all", "curekart": "train-all", "banking77": "train-13"}
TEST_ROWS, CONFIDENT = 1000, 0.7


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=RESULTS)
    args, results = parser.parse_args(), []
    for task, file in TASKS.items():
        rows, test = read_rows(args.data / task, file), read_rows(args.data / task, "test")
        test = test.take(np.random.default_rng(0).permutation(len(test.texts))[:TEST_ROWS])
        stage = train(Dataset(rows.texts, rows.labels), Settings(device="cpu")).first
        stage = replace(stage, embedder=stage.embedder.cached())
        in_scope = np.array([label is not None for label in test.labels])
        known = np.flatnonzero(in_scope)
        for discount in False, True:
            scores = replace(stage, discounts_novel=discount).score(test.texts)
            metrics = evaluate(test.take(known).labels, scores.take(known))
            figures = {name: metrics[name] for name in ("accuracy", "calibration_error")}
            if not in_scope.all():
                figures["auroc"] = roc_auc_score(in_scope, scores.confidence)
                figures["confident_strays"] = (scores.confidence[~in_scope] > CONFIDENT).mean()
            rounded = {name: round(float(value), 4) for name, value in figures.items()}
            results.append({"task": task, "discount": discount, **rounded})
            print(results[-1], flush=True)
    (args.out / "strays.jsonl").unlink(missing_ok=True)
    add_results(args.out / "strays.jsonl", results)


if __name__ == "__main__":
    main()
