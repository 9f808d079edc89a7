"""python -m benchmarks.copies DATA WORK [--tasks TASK...] [--rows N] [--promise A]

How often the promises of calibrate and distill fail on traffic with repeats or near copies. A task's pool is
the population, so the true accuracy and agreement are known exactly. The classifier is all-MiniLM-L6-v2 with
16 rows a class, whose scores are kept in WORK. A near copy takes the scores of its original. Every draw has a
new student, a ridge regression on TF-IDF features. The baseline drops exact repeats and splits by rows.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from benchmarks.data import RESULTS, add_results, read_rows
from mpd import MPDClassifier
from mpd.evaluation.bounds import proved_threshold
from mpd.evaluation.copies import Sample
from mpd.training.distillation.cascade import Trials, fastest_proved, safest_first
from mpd.training.distillation.pool import split_rows
from mpd.training.settings import SMALL_SENTENCE_MODEL

DRAWS, ROWS, COPIES = 200, 2000, 8
TRAFFIC = "zipf", "copies"
COSTS = 0.01, 1.0  # of the student and the teacher
GREETINGS = "", "Hi, ", "Hello team, ", "Dear support team, "


@dataclass(frozen=True)
class Population:
    """N messages, and how a classifier does on them."""

    texts: list[str]
    confidences: np.ndarray
    right: np.ndarray
    student: Callable[[np.ndarray], Trials]  # learns these messages, and is then run on all N


def draw(
    texts: list[str], traffic: str, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, list[str], np.ndarray]:
    """A file's messages and texts, and `[N]` each message's share of the traffic to come."""
    weights = 1 / (1 + rng.permutation(len(texts))) if traffic == "zipf" else np.ones(len(texts))
    if traffic == "zipf":
        messages = rng.choice(len(texts), size, p=weights / weights.sum())
        return messages, [texts[row] for row in messages], weights / weights.sum()
    messages = np.repeat(rng.choice(len(texts), size // COPIES, replace=False), COPIES)
    weights[messages] = 0  # new messages will come
    tickets, greetings = rng.integers(10**6, size=len(messages)), rng.choice(GREETINGS, len(messages))
    rows = list(map("{}{} (ticket #{})".format, greetings, [texts[row] for row in messages], tickets))
    return messages, rows, weights / weights.sum()


def calibrated(
    population: Population, messages: np.ndarray, sample: Sample, weights: np.ndarray, accuracy: float
) -> tuple[bool, float]:
    """Whether the promise is broken, and the share of the traffic that is answered."""
    rows = messages[sample.traffic]
    confidences, right = population.confidences, population.right
    threshold = proved_threshold(
        confidences[rows], right[rows], accuracy, distinct=sample.new[sample.traffic]
    )
    answered = weights * (threshold is not None and confidences >= threshold)
    return bool(answered @ right < accuracy * answered.sum()), float(answered.sum())


def distilled(
    population: Population, messages: np.ndarray, sample: Sample, weights: np.ndarray, agreement: float
) -> tuple[bool, float]:
    """Whether the promise is broken, and the share of the traffic that the student answers."""
    split = split_rows(sample, np.zeros(len(messages), bool), len(messages), 0)
    student = population.student(np.unique(messages[split.train]))
    validation, *tests = (
        Trials(student.margins[:, messages[rows]], student.misses[:, messages[rows]])
        for rows in (split.validation, split.traffic, split.test)
    )
    order = safest_first(validation, COSTS)
    answered = weights * (student.margins[0] >= order[fastest_proved(order, tests, COSTS, agreement)][0])
    return bool(answered @ student.misses[0] > 1 - agreement), float(answered.sum())


def failures(
    population: Population, traffic: str, promised: float, size: int = ROWS, draws: int = DRAWS
) -> Iterator[dict[str, Any]]:
    """For each command, with mpd's method and with the baseline, the draws in which the promise failed."""
    rng = np.random.default_rng(0)
    outcomes: dict[tuple[str, str], list[tuple[bool, float]]] = {}
    for _ in range(draws):
        messages, texts, weights = draw(population.texts, traffic, size, rng)
        firsts = np.sort(np.unique(texts, return_index=True)[1])
        every = np.ones(len(firsts), bool)
        methods = {
            "mpd": (messages, Sample.of(texts, np.zeros(len(texts), bool))),
            "baseline": (messages[firsts], Sample(np.arange(len(firsts)), every, every)),
        }
        for method, rows in methods.items():
            for command, prove in ("calibrate", calibrated), ("distill", distilled):
                outcomes.setdefault((command, method), []).append(prove(population, *rows, weights, promised))
    for (command, method), found in outcomes.items():
        broken, answered = np.transpose(found)
        yield {
            "command": command,
            "method": method,
            "traffic": traffic,
            "promised": promised,
            "rows": size,
            "draws": draws,
            "failures": int(broken.sum()),
            "answered": round(float(answered.mean()), 3),
        }


def read_population(folder: Path, cache: Path) -> Population:
    pool, train = read_rows(folder, "pool"), read_rows(folder, "train-13")
    if not cache.exists():
        classifier = MPDClassifier(model=SMALL_SENTENCE_MODEL, device="cpu").fit(train.texts, train.labels)
        found = classifier.predict_proba(pool.texts)
        np.savez(cache, probabilities=found, right=classifier.classes_[found.argmax(axis=1)] == pool.labels)
    probabilities, right = (np.load(cache)[name] for name in ("probabilities", "right"))
    features = TfidfVectorizer(sublinear_tf=True, dtype=np.float32).fit_transform(pool.texts)
    kernel = (features @ features.T).toarray()

    def student(rows: np.ndarray) -> Trials:
        ridge = kernel[np.ix_(rows, rows)] + np.eye(len(rows), dtype=np.float32) / 4
        scores = kernel[rows].T @ np.linalg.solve(ridge, probabilities[rows])
        top = np.partition(scores, -2, axis=1)
        misses = scores.argmax(axis=1) != probabilities.argmax(axis=1)
        return Trials(np.tanh(top[:, -1] - top[:, -2])[None], misses[None])

    return Population(list(map(str, pool.texts)), probabilities.max(axis=1), right, student)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--tasks", nargs="+", default=["banking77", "agnews"])
    parser.add_argument("--traffic", nargs="+", choices=TRAFFIC, default=TRAFFIC)
    parser.add_argument("--rows", type=int, default=ROWS)
    parser.add_argument("--promise", type=float, default=0.9)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    for task in args.tasks:
        population = read_population(args.data / task, args.work / f"{task}.npz")
        for traffic in args.traffic:
            rows = [{"task": task, **row} for row in failures(population, traffic, args.promise, args.rows)]
            print(*rows, sep="\n", flush=True)
            add_results(RESULTS / "copies.jsonl", rows)


if __name__ == "__main__":
    main()
