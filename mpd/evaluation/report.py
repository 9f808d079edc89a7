"""An evaluation as one HTML page. This module computes the figures, and report.html lays them out."""

from collections import Counter, defaultdict
from importlib.resources import files
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined

from mpd.evaluation.bounds import CONFIDENCE, accuracy_threshold, interval, trials_needed
from mpd.evaluation.copies import Sample
from mpd.evaluation.labelled import Evaluation, training_rows_note
from mpd.evaluation.metrics import are_right, decisions, precision_recall, reliability

ACCURACIES = 0.9, 0.95, 0.99  # for which a threshold is sought
MAX_MATRIX = 30  # classes; with more, there is no confusion matrix
LISTED = 15  # items of a list that are shown before it is opened
QUOTED = 10  # texts under each confusion
EXCERPT = 400  # characters of a text
CURVES = 10  # classes whose precision-recall curve is drawn
POINTS = 200  # of a curve


def render_report(evaluation: Evaluation, title: str) -> str:
    """The page. It needs no script and no network, and whatever a user wrote is escaped."""
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"shown": _shown, "percent": _percent, "commas": "{:,}".format}
    template = environment.from_string((files(__package__) / "report.html").read_text(encoding="utf-8"))
    kind = evaluation.scores.space.kind
    return template.render(
        title=title,
        kind=kind,
        metrics=evaluation.metrics,
        training_rows_note=training_rows_note(evaluation.metrics),
        listed=LISTED,
        **(_regression(evaluation) if kind == "regression" else _classification(evaluation)),
    )


def _regression(evaluation: Evaluation) -> dict[str, Any]:
    guesses, answered = evaluation.scores.predictions, ~evaluation.scores.refused()
    order = np.argsort(-np.abs(np.subtract(guesses, evaluation.labels)), kind="stable")
    return {"mistakes": _examples(evaluation, guesses, order[answered[order]][:LISTED])}


def _classification(evaluation: Evaluation) -> dict[str, Any]:
    """The mistakes and confusions are among the answered texts, since a refused text gets no wrong label."""
    scores, guesses = evaluation.scores, evaluation.scores.predictions
    right, answered = are_right(evaluation.labels, guesses), ~scores.refused()
    order = np.argsort(-scores.confidence, kind="stable")
    mistakes = _examples(evaluation, guesses, order[(answered & ~right)[order]])
    single, trials = scores.space.kind == "single", int(answered.sum())
    distinct = Sample.of(evaluation.texts, np.zeros(len(right), bool)).new
    return {
        "interval": interval(int(right[answered].sum()), trials) if trials else None,
        "confidence": CONFIDENCE,
        "thresholds": [_threshold(evaluation, right, distinct, accuracy) for accuracy in ACCURACIES],
        "confusions": _confusions(evaluation.labels, mistakes) if single else [],
        "matrix": _matrix(evaluation) if single and len(scores.space.classes) <= MAX_MATRIX else [],
        "classes": sorted(evaluation.metrics["classes"], key=lambda one: (not one["rows"], one["f1"])),
        "mistakes": mistakes[:LISTED],
        "reliability": _reliability(evaluation),
        "coverage": _coverage(right[order]),
        "curves": _curves(evaluation),
    }


def _examples(evaluation: Evaluation, guesses: list[Any], rows: np.ndarray) -> list[dict[str, Any]]:
    texts, labels, confidence = evaluation.texts, evaluation.labels, evaluation.scores.confidence
    return [
        {"text": texts[row], "label": labels[row], "guess": guesses[row], "confidence": confidence[row]}
        for row in rows.tolist()
    ]


def _threshold(
    evaluation: Evaluation, right: np.ndarray, distinct: np.ndarray, accuracy: float
) -> dict[str, Any]:
    """The lowest threshold that proves this accuracy, and what it does; or the rows that a proof needs.

    As in `mpd calibrate`, it must also hold on the `distinct` rows, which have no repeats or near copies.
    """
    scores = evaluation.scores
    eligible, needed = ~scores.refused(threshold=0), trials_needed(accuracy)
    columns = scores.confidence, right, distinct, scores.flagged
    confidences, right_ones, distinct_ones, flagged = (column[eligible] for column in columns)
    threshold = accuracy_threshold(confidences, right_ones, distinct_ones, flagged, accuracy)
    found = {"accuracy": accuracy, "threshold": threshold}
    if threshold is None:
        return found | {"rows_needed": needed if distinct[eligible].sum() < needed else None}
    answered = ~scores.refused(threshold)
    return found | {"answered": answered.mean(), "right": right[answered].mean()}


def _confusions(labels: list[Any], mistakes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The mistakes, grouped by label and prediction, the commonest first."""
    totals, groups = Counter(labels), defaultdict(list)
    for mistake in mistakes:
        groups[mistake["label"], mistake["guess"]].append(mistake)
    return [
        {"label": label, "guess": guess, "rows": len(rows), "total": totals[label], "examples": rows[:QUOTED]}
        for (label, guess), rows in sorted(groups.items(), key=lambda item: -len(item[1]))
    ]


def _matrix(evaluation: Evaluation) -> list[dict[str, Any]]:
    """A row for each class: how often its texts got each label, and how often they were refused."""
    space = evaluation.scores.space
    classes, totals = space.grades or space.classes, Counter(evaluation.labels)
    answers = np.array(evaluation.scores.predictions, object)
    answers[evaluation.scores.refused()] = None
    counts = Counter(zip(evaluation.labels, answers.tolist(), strict=True))
    columns = [*classes, None] if "answered" in evaluation.metrics else classes
    return [
        {"label": label, "total": totals[label], "counts": [counts[label, guess] for guess in columns]}
        for label in classes
    ]


def _reliability(evaluation: Evaluation) -> list[tuple[float, float, float]]:
    """For each bin of confidence: its mean confidence, its accuracy, and the radius of its dot."""
    counts, confidence, accuracy = reliability(*decisions(evaluation.labels, evaluation.scores))
    return list(zip(confidence, accuracy, 2 + 7 * np.sqrt(counts / counts.max()), strict=True))


def _coverage(right: np.ndarray) -> list[tuple[float, float]]:
    """Points of accuracy against the share of texts answered. `right` begins with the most confident."""
    counts = np.unique(np.linspace(1, len(right), POINTS).astype(int))
    return list(zip(counts / len(right), right.cumsum()[counts - 1] / counts, strict=True))


def _curves(evaluation: Evaluation) -> list[dict[str, Any]]:
    """Precision against recall, for the classes that have a threshold and then for the rarest."""
    scores, classes = evaluation.scores, evaluation.metrics["classes"]
    truth, thresholds = scores.space.targets(evaluation.labels), dict(scores.limits.class_thresholds)
    present = np.flatnonzero(truth.any(axis=0)).tolist()
    curves = []
    for index in sorted(present, key=lambda c: (c not in thresholds, classes[c]["rows"]))[:CURVES]:
        precision, recall = precision_recall(scores.probabilities[:, index], truth[:, index])
        kept = np.unique(np.searchsorted(recall, np.linspace(0, 1, POINTS)))
        points = list(zip(recall[kept], precision[kept], strict=True))
        curves.append(classes[index] | {"points": points, "threshold": thresholds.get(index)})
    return curves


def _shown(value: Any) -> str:
    """A text, pair, label, list of labels or number, as plain text of a bounded length."""
    if isinstance(value, list | tuple):
        return ("\n" if isinstance(value, tuple) else ", ").join(map(_shown, value)) or "no label"
    text = f"{value:.3g}" if isinstance(value, float) else str(value)
    return text[:EXCERPT] + "…" * (len(text) > EXCERPT)


def _percent(share: float, decimals: int = 0) -> str:
    return f"{share:.{decimals}%}"
