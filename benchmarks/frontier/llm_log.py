"""Taking over from an LLM: the share answered locally, its speed, and how often the promise fails.

    python -m benchmarks.frontier.llm_log DATA/llm-log WORK quality|speed|promise

The folder has log.jsonl and test.jsonl, whose rows have `text`, the LLM's answer `llm`, and the true `label`.
"""

import argparse
import json
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mpd import MPDClassifier
from mpd.evaluation.bounds import interval
from mpd.machine import allowed_cpus
from mpd.tables.logs import Log, read_log
from mpd.tables.options import TableOptions
from mpd.training.distillation import DistillOptions
from mpd.training.distillation.cross_validation import Folds, cross_validate
from mpd.training.distillation.from_log import Candidate, logged_rows, name_vectors, prove
from mpd.training.distillation.frozen import frozen_vectors, open_frozen
from mpd.training.settings import SENTENCE_MODEL, SMALL_SENTENCE_MODEL

AGREEMENTS = 0.95, 0.98
SPLITS, LOG_ROWS = 200, 1000  # a small log leaves many rows on which to measure the true agreement
RESULTS = Path(__file__).parents[1] / "results" / "llm_log.jsonl"


def quality(logged: Log, test: Log, work: Path) -> Iterator[dict[str, Any]]:
    for model in "auto", SENTENCE_MODEL:
        for agreement in AGREEMENTS:
            local = MPDClassifier().distill(logged.texts, model, agreement, answers=logged.answers)
            local.save(work / f"{Path(model).name}-{agreement}", overwrite=True)
            cached = local._model.map_stages(lambda stage: replace(stage, embedder=stage.embedder.cached()))
            labels, llm = np.array(cached.score(test.texts).labels()), np.array(test.answers)
            answered = labels.astype(bool)
            whole = np.where(answered, labels, llm)
            yield {
                "model": model,
                "promised": agreement,
                "local": answered.mean(),
                "agreement": (whole == llm).mean(),
                "accuracy": (whole == test.labels).mean(),
                "llm_accuracy": (llm == test.labels).mean(),
                "test_rows": len(llm),
            }


def speed(logged: Log, test: Log, work: Path) -> Iterator[dict[str, Any]]:
    """Of the folders that `quality` saved: the default one, and frozen mpnet."""
    for model in "auto", SENTENCE_MODEL:
        local = MPDClassifier.load(work / f"{Path(model).name}-{AGREEMENTS[0]}")
        local.predict(logged.texts[:64])
        start = time.perf_counter()
        local.predict(test.texts)
        rate = round(len(test.texts) / (time.perf_counter() - start))
        yield {"model": model, "texts_per_second": rate, "threads": allowed_cpus()}


def promise(logged: Log, test: Log, work: Path) -> Iterator[dict[str, Any]]:
    """Deal all the rows into a log and the rest, again and again. The rest estimate the true agreement.

    That estimate has an error of its own, so a split counts as `refuted` only if its whole interval is below
    the promise. Tokens' rarity is left out, as it only ever hands more texts on.
    """
    options = DistillOptions(SMALL_SENTENCE_MODEL)
    every = logged_rows(Log(logged.texts + test.texts, logged.answers + test.answers), (), options)
    student = open_frozen(every, SMALL_SENTENCE_MODEL, options)
    vectors, names = frozen_vectors(student, every.rows.texts), name_vectors(student, every, {})
    found: dict[float, list[tuple[int, int]]] = {agreement: [] for agreement in AGREEMENTS}
    for seed in range(SPLITS):
        rows, rest = np.split(np.random.default_rng(seed).permutation(len(vectors)), [LOG_ROWS])
        folds = Folds.of(every.folds.groups[rows], np.ones(LOG_ROWS, bool), seed)
        known = replace(every, answers=every.answers[rows], folds=folds)
        fitted = cross_validate(vectors[rows], every.rows.probabilities[rows], names, folds)
        guesses, margins = fitted.probabilities.argmax(axis=1), every.space.margin(fitted.probabilities)
        new = every.space.probabilities(vectors[rest] @ fitted.weights.T + fitted.biases)
        for agreement, counts in found.items():
            (threshold,), _ = prove([Candidate(student, guesses, margins)], known, agreement)
            answered = every.space.margin(new) >= threshold
            counts.append((answered.sum(), (answered & (new.argmax(axis=1) != every.answers[rest])).sum()))
    for agreement, counts in found.items():
        answered, hits = np.array(counts)[:, 0], len(rest) - np.array(counts)[:, 1]
        yield {
            "promised": agreement,
            "log_rows": LOG_ROWS,
            "held_out_rows": len(rest),
            "splits": SPLITS,
            "local": answered.mean() / len(rest),
            "mean_agreement": hits.mean() / len(rest),
            "sd_agreement": hits.std() / len(rest),
            "below": int((hits < agreement * len(rest)).sum()),
            "refuted": sum(interval(int(one), len(rest), 0.9)[1] < agreement for one in hits),
        }


def main() -> None:
    parts = {part.__name__: part for part in (quality, speed, promise)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("part", choices=parts)
    args = parser.parse_args()
    logs = (
        read_log(args.data / f"{name}.jsonl", "llm", TableOptions(), 10**6, 0) for name in ("log", "test")
    )
    for row in parts[args.part](*logs, args.work):
        rounded = {
            name: round(value, 4) if isinstance(value, float) else value for name, value in row.items()
        }
        print(line := json.dumps({"part": args.part, **rounded}), flush=True)
        with RESULTS.open("a") as file:
            print(line, file=file)


if __name__ == "__main__":
    main()
