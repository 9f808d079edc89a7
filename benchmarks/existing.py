"""python -m benchmarks.existing TASK_FOLDER MODEL FOLDER...

Sets classifier folders, such as `mpd export MODEL` and its student, against transformers' pipeline on MODEL.
Each contender reads the task's test texts in turn, in one run, and the result goes to existing.jsonl.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.data import RESULTS, add_results, read_rows
from mpd import MPDClassifier
from mpd.machine import allowed_cpus, cpu_name

PLAIN, BATCHED = "pipeline", "pipeline, sorted batches"
BATCH, ROUNDS, ROUND_SECONDS = 32, 3, 8  # a contender leaves the later rounds once it has run this long

Predict = Callable[[list[Any]], Sequence[Any]]


def pipelines(model: str) -> dict[str, Predict]:
    """The pipeline as it is called by default, and at its best, with as little padding as possible."""
    torch.set_num_threads(allowed_cpus())
    pipeline = transformers.pipeline("text-classification", model, device="cpu", truncation=True)

    def batched(texts: list[Any]) -> list[Any]:
        order = np.argsort(list(map(len, pipeline.tokenizer(texts).input_ids)), kind="stable")
        answers = pipeline([texts[row] for row in order], batch_size=BATCH)
        return [answers[row]["label"] for row in np.argsort(order)]

    return {PLAIN: lambda texts: [answer["label"] for answer in pipeline(texts)], BATCHED: batched}


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("task", type=Path)
    parser.add_argument("model")
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()

    test, contenders = read_rows(args.task, "test"), pipelines(args.model)
    contenders |= {folder.name: MPDClassifier.load(folder, device="cpu").predict for folder in args.folders}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    labels = {}
    for _ in range(ROUNDS):
        for name, predict in contenders.items():
            if sum(seconds[name]) < ROUND_SECONDS:
                predict(test.texts[:BATCH])  # to warm it up
                start = time.perf_counter()
                answers = predict(test.texts)
                seconds[name].append(time.perf_counter() - start)
                labels[name] = np.array([str(answer).casefold() for answer in answers])

    speeds = {name: len(test.texts) / float(np.median(times)) for name, times in seconds.items()}
    rows = [{"cpu": cpu_name(), "threads": allowed_cpus(), "model": args.model, "texts": len(test.texts)}]
    for name, speed in speeds.items():
        measures = {
            "texts_per_second": speed,
            "times_pipeline": speed / speeds[PLAIN],
            "times_batched": speed / speeds[BATCHED],
            "agreement": np.mean(labels[name] == labels[PLAIN]),
            "accuracy": np.mean(labels[name] == [str(label).casefold() for label in test.labels]),
        }
        rows.append({"name": name, **{key: round(float(value), 4) for key, value in measures.items()}})
    print(*rows, sep="\n")
    (args.out / "existing.jsonl").unlink(missing_ok=True)
    add_results(args.out / "existing.jsonl", rows)


if __name__ == "__main__":
    main()
