"""Estimating accuracy, and finding wrong labels and weak classes, from the training rows alone."""

import math
from collections import Counter
from typing import Any

import numpy as np

from mpd.dataset import Dataset
from mpd.evaluation.bounds import interval
from mpd.evaluation.metrics import are_right, evaluate, mean_interval
from mpd.evaluation.strays import pool_strays
from mpd.inference.model import Model
from mpd.inference.scores import Scores
from mpd.tasks.label_space import LabelSpace
from mpd.tasks.labels import label_sets
from mpd.training.recipes import MIN_SHOTS
from mpd.training.validation import cross_validate, distinct_rows

MAX_SUSPECTS = 1000
# Both were set on the pools of six tasks, at 1 to 16 rows a class.
DISCOUNT = 0.2  # the discount on errors that leaving a row out may have caused
PRIOR_ROWS = 50  # with this many rows, their confidence counts as much as how many of them were right
MIN_MIXUPS, MIN_OVERLAP = 3, 0.1  # two classes overlap if this many of their rows, and this share, cross over
WEAK_RECALL, PLENTY = 0.7, 32  # a class below this recall needs more rows, until it has this many
MANY_STRAYS = 0.15  # of a pool. A pool from the same source as the rows seldom seems to have so many.
LARGE_ERROR = 2.0  # in mean errors: a regression's label that is further from its prediction is a suspect


def check(model: Model) -> dict[str, Any]:
    """What `mpd check --json` prints. docs/evaluation.md describes it."""
    held = cross_validate(model, "Measure it on labelled rows, with mpd eval.")
    metrics = evaluate(held.labels, Scores.of(held))
    if held.space.kind == "regression":
        return _regression_findings(held, metrics)
    examples = model.first.examples or held
    counts = Counter(label for row in label_sets(distinct_rows(examples).labels) for label in row)
    classes = [
        {"label": one["label"], "rows": counts[one["label"]], "recall": one["recall"]}
        for one in metrics["classes"]
    ]
    strays = pool_strays(model.first)
    return {
        **_expected_accuracy(held, counts),
        **({"micro_f1": metrics["micro_f1"]} if "micro_f1" in metrics else {}),
        **_expected_distance(held),
        **({"levels": metrics["levels"]} if "levels" in metrics else {}),
        **({} if strays is None else {"pool_strays": strays}),
        "rows": len(held.labels),
        "suspects": _suspects(held, counts),
        "overlaps": _overlaps(held),
        "classes": [{**one, "needs_rows": _needs_rows(one["rows"], one["recall"])} for one in classes],
        "notes": _notes(held, counts) + _traffic_notes(strays, held.space),
    }


def _expected_accuracy(held: Dataset, counts: Counter[Any]) -> dict[str, Any]:
    """The leave-one-out accuracy, corrected for its pessimism, with an interval.

    Leaving a row out removes 1/k of a class of k rows, which causes some errors by itself. The estimate
    discounts part of that share of the errors, and the interval runs from none of it to all. On few rows the
    estimate is shrunk towards the mean confidence, which is less noisy than a count of errors.
    """
    right, rows = are_right(held.labels, held.space.labels(held.probabilities)), len(held.labels)
    sizes = np.array([min((counts[c] for c in found), default=rows) for found in label_sets(held.labels)])
    hits, excusable = int(right.sum()), math.ceil((~right / sizes).sum())
    low, high = interval(hits, rows)[0], interval(hits + excusable, rows)[1]
    probabilities = held.probabilities
    sure = (
        np.maximum(probabilities, 1 - probabilities).prod(axis=1)
        if held.space.kind == "multi"
        else probabilities.max(axis=1)
    )
    misses = (rows * ~right + PRIOR_ROWS * (1 - sure)) / (rows + PRIOR_ROWS)
    estimate = 1 - (misses * (1 - DISCOUNT / sizes)).mean()
    return {"accuracy": float(np.clip(estimate, low, high)), "interval": [low, high]}


def _expected_distance(held: Dataset) -> dict[str, Any]:
    """The mean error in grades and its interval, if the classes are ordered."""
    if not held.space.grades:
        return {}
    errors = held.space.distances(held.labels, held.space.labels(held.probabilities))
    return {"mean_absolute_error": float(errors.mean()), "error_interval": _error_interval(errors)}


def _error_interval(errors: np.ndarray) -> list[float]:
    return [max(end, 0.0) for end in mean_interval(errors)]


def _suspects(held: Dataset, counts: Counter[Any]) -> list[dict[str, Any]]:
    """Rows whose prediction differs from their label, the least likely labels first.

    Of several grades, a neighbour of the label is no cause for suspicion.
    """
    probabilities, predictions = held.probabilities, held.space.labels(held.probabilities)
    targets = held.targets
    doubts = np.abs(targets - probabilities).max(axis=1)  # with one label a text, 1 less its probability
    # The only row of a class is missed whatever its label.
    alone = targets[:, [counts[label] == 1 for label in held.space.classes]].any(axis=1)
    wrong = ~are_right(held.labels, predictions)
    if len(held.space.grades) > 2:
        wrong = held.space.distances(held.labels, predictions) > 1
    return _listed(held, predictions, doubts, wrong & ~alone)


def _listed(
    held: Dataset, predictions: list[Any], doubts: np.ndarray, selected: np.ndarray
) -> list[dict[str, Any]]:
    order = np.argsort(-doubts, kind="stable")
    return [
        {
            "text": held.texts[r],
            "label": held.labels[r],
            "suggested": predictions[r],
            "doubt": float(doubts[r]),
        }
        for r in order[selected[order]][:MAX_SUSPECTS].tolist()
    ]


def _overlaps(held: Dataset) -> list[dict[str, Any]]:
    """Pairs of classes that are confused with each other, the worst first. Grades always are."""
    if held.space.kind != "single" or held.space.grades:
        return []
    pairs = zip(held.labels, held.space.labels(held.probabilities), strict=True)
    mixups, rows = Counter(tuple(sorted(pair)) for pair in pairs if pair[0] != pair[1]), Counter(held.labels)
    shares = {pair: count / (rows[pair[0]] + rows[pair[1]]) for pair, count in mixups.items()}
    return [
        {"classes": list(pair), "rows": mixups[pair], "share": share}
        for pair, share in sorted(shares.items(), key=lambda item: -item[1])
        if mixups[pair] >= MIN_MIXUPS and share >= MIN_OVERLAP
    ]


def _needs_rows(rows: int, recall: float) -> bool:
    return rows < MIN_SHOTS or (recall < WEAK_RECALL and rows < PLENTY)


def _notes(held: Dataset, counts: Counter[Any]) -> list[str]:
    sizes, notes = [counts[label] for label in held.space.classes], []
    if empty := sizes.count(0):
        notes.append(f"The figure says nothing of classes with no rows ({empty} of {len(sizes)}).")
    if sum(size for size in sizes if size <= 2) > sum(sizes) / 4:
        notes.append(
            "With one or two rows a class, a row that is left out leaves little or nothing to learn from, so "
            f"the figure is rough: go by the interval, and label {MIN_SHOTS} rows a class."
        )
    return notes


def _traffic_notes(strays: float | None, space: LabelSpace) -> list[str]:
    if strays is None or strays < MANY_STRAYS:
        return []
    remedy = ", and give those that fit no class a --none-label" * (space.none is None and not space.grades)
    return [
        f"About {strays:.0%} of the unlabelled texts are unlike the labelled ones. So the training rows are "
        f"easier than that traffic, and its accuracy will be lower. Label a random sample of it{remedy}."
    ]


def _regression_findings(held: Dataset, metrics: dict[str, Any]) -> dict[str, Any]:
    """A regression's findings. The interval is that of the mean absolute error."""
    predictions, mean = held.space.labels(held.probabilities), metrics["mean_absolute_error"]
    errors = np.abs(np.subtract(predictions, held.labels))
    return {
        "accuracy": None,
        "pearson": metrics["pearson"],
        "mean_absolute_error": mean,
        "interval": _error_interval(errors),
        "rows": len(errors),
        "suspects": _listed(held, predictions, errors, errors > LARGE_ERROR * mean),
        **{name: [] for name in ("overlaps", "classes", "notes")},
    }
