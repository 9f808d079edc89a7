"""How well predictions match labels."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpd.errors import MPDError
from mpd.inference.scores import Scores
from mpd.tasks.hierarchy import levels_of
from mpd.tasks.labels import label_sets

BINS = 10  # of equal width, for the calibration error


def accuracy(labels: Sequence[Any], predictions: Sequence[Any]) -> float:
    if len(labels) != len(predictions):
        raise MPDError(
            f"There are {len(predictions)} texts and {len(labels)} labels. Give one label for each text."
        )
    return float(np.mean(are_right(labels, predictions)))


def are_right(labels: Sequence[Any], predictions: Sequence[Any]) -> np.ndarray:
    """`[N]`: whether each prediction has exactly the labels of its row."""
    return np.array(
        [set(a) == set(b) for a, b in zip(label_sets(labels), label_sets(predictions), strict=True)]
    )


def reliability(confidence: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each bin that has rows: their count, mean confidence and accuracy."""
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    counts = np.bincount(bins)
    used = counts > 0
    return (
        counts[used],
        np.bincount(bins, confidence)[used] / counts[used],
        np.bincount(bins, right)[used] / counts[used],
    )


def decisions(labels: Sequence[Any], scores: Scores) -> tuple[np.ndarray, np.ndarray]:
    """Each decision's confidence, and whether it was right. With several labels, each yes or no is one."""
    if scores.space.kind == "single":
        return scores.confidence, are_right(labels, scores.predictions)
    probabilities, given = scores.probabilities, scores.given
    return np.where(given, probabilities, 1 - probabilities).ravel(), (
        given == scores.space.targets(labels)
    ).ravel()


def precision_recall(probabilities: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One class's precision and recall at each of its probabilities as the threshold, the highest first."""
    order = np.argsort(-probabilities)
    ends = np.flatnonzero(np.diff(probabilities[order], append=-1))  # equal probabilities go together
    hits = truth[order].cumsum()[ends]
    return hits / (ends + 1), hits / hits[-1]


def average_precision(probabilities: np.ndarray, truth: np.ndarray) -> float | None:
    """The area under one class's precision-recall curve. None if no row has the class."""
    if not truth.any():
        return None
    precision, recall = precision_recall(probabilities, truth)
    return float(precision @ np.diff(recall, prepend=0))


def evaluate(labels: Sequence[Any], scores: Scores) -> dict[str, Any]:
    """The metrics of the predictions, with no text refused. `labels` are classes, or else numbers."""
    predictions = scores.predictions
    common = {"rows": len(labels), "cut": int(scores.cut.sum())}
    if scores.space.kind == "regression":
        errors = np.subtract(predictions, labels)
        return {
            "pearson": correlation(np.array(labels), np.array(predictions)),
            "mean_absolute_error": float(np.abs(errors).mean()),
            **common,
        }

    truth, answers = scores.space.targets(labels), scores.given
    hits, support, predicted = _counts(truth, answers)
    f1 = _f1(hits, support, predicted)
    counts, confidence, right = reliability(*decisions(labels, scores))
    found = {
        **_mean_distance(labels, scores, "mean_absolute_error"),
        "accuracy": accuracy(labels, predictions),
        "majority_accuracy": max(Counter(map(frozenset, label_sets(labels))).values()) / len(labels),
        "macro_f1": float(f1[support + predicted > 0].mean()) if (support + predicted).any() else 0.0,
        "calibration_error": float(np.average(np.abs(confidence - right), weights=counts)),
    }
    if scores.space.kind == "single":
        found["matthews"] = correlation(truth, answers)
    else:
        found["micro_f1"] = float(2 * hits.sum() / max(support.sum() + predicted.sum(), 1))
    return {**found, **common, **_by_level(labels, scores), "classes": _by_class(scores, truth, answers)}


def deployed_classes(labels: Sequence[Any], scores: Scores) -> list[dict[str, Any]]:
    """As `evaluate`'s `classes`, for the answers that callers get: a refused text is not given its label.

    Each class also has `refused`, the number of its texts that get no answer.
    """
    truth, refused = scores.space.targets(labels), scores.refused()
    answers = scores.given & ~refused[:, None]
    classes, counts = _by_class(scores, truth, answers), truth[refused].sum(axis=0).tolist()
    return [{**one, "refused": count} for one, count in zip(classes, counts, strict=True)]


def refusals(labels: Sequence[Any], scores: Scores) -> dict[str, Any]:
    """For JSON: the limits, the share of texts answered, and the accuracy on those. Empty if none applies."""
    limits = {"threshold": scores.limits.threshold, "max_novelty": scores.limits.max_novelty}
    answered = ~scores.refused()
    limits = {name: float(limit) for name, limit in limits.items() if limit is not None}
    if not limits and answered.all():
        return {}
    name, values = _row_metric(labels, scores)
    found = {**limits, "answered": float(answered.mean()), f"answered_{name}": _mean(values[answered])}
    if scores.space.tree:
        right = parents_right(labels, scores)
        found |= {
            "answered_with_parent": len(right) / len(labels),
            "parent_accuracy": _mean(np.array([*right.values()])),
        }
    return found | _mean_distance(labels, scores, "answered_mean_absolute_error", answered)


def parents_right(labels: Sequence[Any], scores: Scores, threshold: float | None = None) -> dict[int, bool]:
    """By row, for the texts that are answered with a parent: whether their labels lie under it."""
    if not (tree := scores.space.tree):
        return {}
    parents = scores.parents(threshold).items()
    return {
        row: tree.above(labels[row], len(levels_of(parent)) - 1) == parent for row, (parent, _) in parents
    }


def stage_shares(labels: Sequence[Any], scores: Scores) -> dict[str, Any]:
    """For JSON: the share of texts that ended at each stage of a cascade, and the accuracy on those."""
    if scores.stage is None:
        return {}
    name, values = _row_metric(labels, scores)
    ended = {stage: scores.stage == stage for stage in range(1, int(scores.stage.max()) + 1)}
    return {
        "stages": [
            {"stage": stage, "share": float(rows.mean()), name: _mean(values[rows])}
            for stage, rows in ended.items()
        ]
    }


def _counts(truth: np.ndarray, answers: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each class: its true positives, its labelled rows and its predictions."""
    return (truth & answers).sum(axis=0), truth.sum(axis=0), answers.sum(axis=0)


def _f1(hits: np.ndarray, support: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    return 2 * hits / np.maximum(support + predicted, 1)


def _by_class(scores: Scores, truth: np.ndarray, answers: np.ndarray) -> list[dict[str, Any]]:
    hits, support, predicted = _counts(truth, answers)
    columns = {
        "label": scores.space.classes,
        "precision": (hits / np.maximum(predicted, 1)).tolist(),
        "recall": (hits / np.maximum(support, 1)).tolist(),
        "f1": _f1(hits, support, predicted).tolist(),
        "average_precision": list(map(average_precision, scores.probabilities.T, truth.T)),
        "rows": support.tolist(),
    }
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _by_level(labels: Sequence[Any], scores: Scores) -> dict[str, Any]:
    """For JSON: the accuracy down to each level of a hierarchy."""
    if not (tree := scores.space.tree):
        return {}
    levels, predictions = [], scores.predictions
    for level, (nodes, _) in enumerate(tree.levels):
        truth, answers = ([tree.above(path, level) for path in paths] for paths in (labels, predictions))
        levels.append({"level": level + 1, "classes": len(nodes), "accuracy": accuracy(truth, answers)})
    return {"levels": levels}


def _row_metric(labels: Sequence[Any], scores: Scores) -> tuple[str, np.ndarray]:
    """The name of the main metric, accuracy or mean absolute error, and its value for each row."""
    if scores.space.kind == "regression":
        return "mean_absolute_error", np.abs(np.subtract(scores.predictions, labels))
    return "accuracy", are_right(labels, scores.predictions)


def _mean_distance(labels: Sequence[Any], scores: Scores, name: str, rows: Any = ...) -> dict[str, Any]:
    """For JSON: the mean error in grades on these rows, if the classes are ordered."""
    space = scores.space
    return {name: _mean(space.distances(labels, scores.predictions)[rows])} if space.grades else {}


def mean_interval(values: np.ndarray) -> list[float]:
    """The mean, less and plus two standard errors."""
    mean, reach = float(values.mean()), 2 * float(values.std()) / max(len(values) - 1, 1) ** 0.5
    return [mean - reach, mean + reach]


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None


def correlation(a: np.ndarray, b: np.ndarray) -> float:
    """Pearson's correlation. For one-hot matrices, it equals Matthews' correlation coefficient."""
    a, b = a - a.mean(axis=0), b - b.mean(axis=0)
    spread = np.sqrt((a * a).sum() * (b * b).sum())
    return float((a * b).sum() / spread) if spread else 0.0
