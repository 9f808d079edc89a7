"""Two classifiers on the same rows: what changed, and whether for the better."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from statistics import NormalDist
from typing import Any

import numpy as np

from mpd.dataset import Dataset
from mpd.errors import MPDError
from mpd.evaluation.bounds import CONFIDENCE
from mpd.evaluation.labelled import checked_labels, scorable_rows, training_rows_note, without_training_rows
from mpd.evaluation.metrics import are_right, correlation, mean_interval
from mpd.inference.model import Model
from mpd.inference.scores import Scores
from mpd.tasks.labels import as_classes, label_kind, label_sets
from mpd.texts import Text

EXAMPLES, MAX_CHANGES = 3, 100  # texts shown for each kind of change, and kinds of change shown
NOTICEABLE = 0.1  # of a regression's range: an answer that moves further has changed
RESAMPLES = 1000


def compare(old: Model, new: Model, examples: Dataset, progress: bool = False) -> dict[str, Any]:
    """What `mpd compare --json` prints. docs/evaluation.md describes it.

    The changes and the table by class are what a caller would see, refusals included. Accuracy is that of
    the predictions, as in `evaluate`. With labels, the training rows of either classifier are left out.
    """
    regression = old.space.kind == "regression"
    if old.pairs != new.pairs or regression != (new.space.kind == "regression"):
        raise MPDError(
            "These classifiers do different jobs, so they can't be compared: both must read single texts "
            "or both pairs, and both must give classes or both numbers."
        )
    usable = scorable_rows(examples, old.pairs)
    rows, counts = without_training_rows(usable, old.seen | new.seen) if usable.labels else (usable, {})
    if regression:
        labels = checked_labels(rows, old.space) if rows.labels else []
    else:
        labels = as_classes(rows.labels, [*old.classes, *new.classes], old.space.exact or new.space.exact)
    before, after = old.score(rows.texts, progress), new.score(rows.texts, progress)
    if not regression:
        labels, after = old.space.match(labels), _with_class_names_of(after, before)
    found: dict[str, Any] = {
        "rows": len(rows.texts),
        "skipped": len(examples.texts) - len(usable.texts),
        **counts,
        "old": _summary(before, labels),
        "new": _summary(after, labels),
        **(_difference(labels, before, after) if labels else {}),
        **_changes(rows.texts, labels, before, after),
        **({} if regression else _classes(labels, before, after)),
    }
    if labels and (errors := _distances(labels, before, after)):
        for name, own in zip(("old", "new"), errors, strict=True):
            found[name]["mean_absolute_error"] = float(own.mean())
        change = errors[1] - errors[0]
        found |= {"error_difference": float(change.mean()), "error_interval": mean_interval(change)}
    return {**found, "notes": _notes(before, after, labels, counts)}


def _with_class_names_of(scores: Scores, other: Scores) -> Scores:
    classes, grades = (other.space.match(names) for names in (scores.space.classes, scores.space.grades))
    return replace(scores, space=replace(scores.space, classes=classes, grades=tuple(grades)))


def _distances(labels: list[Any], before: Scores, after: Scores) -> list[np.ndarray]:
    """Each classifier's errors in grades, if either has a scale that holds all the labels and classes."""
    if not (before.space.exclusive and after.space.exclusive) or label_kind(labels) == "multi":
        return []
    for space in after.space, before.space:
        if set(space.grades).issuperset([*labels, *before.space.classes, *after.space.classes]):
            return [space.distances(labels, scores.predictions) for scores in (before, after)]
    return []


def _summary(scores: Scores, labels: list[Any]) -> dict[str, Any]:
    limits = {"threshold": scores.limits.threshold, "max_novelty": scores.limits.max_novelty}
    found = {**limits, "answered": float(1 - scores.refused().mean())}
    if not labels:
        return found
    predictions = scores.predictions
    if scores.space.kind == "regression":
        return {"pearson": correlation(np.array(labels), np.array(predictions)), **found}
    right, answered = are_right(labels, predictions), ~scores.refused()
    found = {"accuracy": float(right.mean()), **found}
    if answered.all() and set(limits.values()) == {None}:
        return found
    return found | {"answered_accuracy": float(right[answered].mean()) if answered.any() else None}


def _difference(labels: list[Any], before: Scores, after: Scores) -> dict[str, Any]:
    """The change in accuracy, or for a regression in correlation, with its confidence interval."""
    if before.space.kind == "regression":
        columns = np.array([labels, before.predictions, after.predictions])
        rng, rows = np.random.default_rng(0), len(labels)
        gains = [_correlation_gain(*columns[:, rng.integers(rows, size=rows)]) for _ in range(RESAMPLES)]
        ends = np.quantile(gains, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
        return {"difference": _correlation_gain(*columns), "interval": ends.tolist()}
    was, now = (are_right(labels, scores.predictions) for scores in (before, after))
    fixed, broken = int((now & ~was).sum()), int((was & ~now).sum())
    return {
        "difference": (fixed - broken) / len(labels),
        "interval": paired_interval(fixed, broken, len(labels)),
        "fixed": fixed,
        "broken": broken,
    }


def paired_interval(fixed: int, broken: int, rows: int) -> list[float]:
    """The confidence interval for a difference of two accuracies on the same rows.

    It is the normal interval, with half a row added to each of the four outcomes (Agresti and Min's
    adjustment), so that a few rows on which nothing changed do not give an interval of no width.
    """
    gain, moved = (fixed - broken) / (rows + 2), (fixed + broken + 1) / (rows + 2)
    half_width = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * ((moved - gain**2) / (rows + 2)) ** 0.5
    return [max(gain - half_width, -1.0), min(gain + half_width, 1.0)]


def _correlation_gain(labels: np.ndarray, before: np.ndarray, after: np.ndarray) -> float:
    return correlation(labels, after) - correlation(labels, before)


def _changes(texts: list[Text], labels: list[Any], before: Scores, after: Scores) -> dict[str, Any]:
    """The answers that differ, grouped by what they were and are. A refusal is None."""
    answers, groups = list(zip(before.labels(), after.labels(), strict=True)), defaultdict(list)
    for row in np.argsort(-after.confidence, kind="stable").tolist():
        was, now = answers[row]
        if before.space.kind == "regression" and None not in (was, now):
            if abs(now - was) > NOTICEABLE * abs(before.space.classes[1] - before.space.classes[0]):
                groups[row].append(row)
        elif (pair := (_as_set(was), _as_set(now)))[0] != pair[1]:
            groups[pair].append(row)
    changes = [
        {
            **dict(zip(("old", "new"), answers[rows[0]], strict=True)),
            "rows": len(rows),
            "examples": [
                {"text": texts[r], **({"label": labels[r]} if labels else {})} for r in rows[:EXAMPLES]
            ],
        }
        for rows in sorted(groups.values(), key=len, reverse=True)[:MAX_CHANGES]
    ]
    return {"changed": sum(map(len, groups.values())), "changes": changes}


def _classes(labels: list[Any], before: Scores, after: Scores) -> dict[str, Any]:
    """For each class, the texts that each classifier gives it; with labels, its rows and its recall."""
    was, now = ([_as_set(answer) or frozenset() for answer in scores.labels()] for scores in (before, after))
    columns = {
        "old": _count(was),
        "new": _count(now),
        "gained": _count(map(frozenset.difference, now, was)),
        "lost": _count(map(frozenset.difference, was, now)),
    }
    names = dict.fromkeys([*before.space.classes, *after.space.classes])
    classes = [{"label": name, **{key: counts[name] for key, counts in columns.items()}} for name in names]
    if labels:
        truth = list(map(frozenset, label_sets(labels)))
        rows = _count(truth)
        for key, answers in ("old_recall", was), ("new_recall", now):
            hits = _count(map(frozenset.intersection, truth, answers))
            for one, name in zip(classes, names, strict=True):
                one |= {"rows": rows[name], key: hits[name] / rows[name] if rows[name] else None}
    return {
        "added_classes": [name for name in after.space.classes if name not in before.space.classes],
        "removed_classes": [name for name in before.space.classes if name not in after.space.classes],
        "classes": classes,
    }


def _notes(before: Scores, after: Scores, labels: list[Any], counts: dict[str, Any]) -> list[str]:
    """Sentences on what a reader of the figures should know."""
    notes = []
    if (before.limits.threshold, before.limits.max_novelty) != (
        after.limits.threshold,
        after.limits.max_novelty,
    ):
        notes.append("The two refuse texts at different limits: see the share that each answers.")
    if before.limits.by_class(before.space.classes) != after.limits.by_class(after.space.classes):
        notes.append("The two have different thresholds for some classes: see the recall of each class.")
    if note := training_rows_note(counts):
        notes.append(note)
    classes = {*before.space.classes, *after.space.classes}
    unknown = set() if before.space.kind == "regression" else _count(label_sets(labels)).keys() - classes
    if unknown:
        shown = ", ".join(sorted(map(repr, unknown))[:5])
        notes.append(f"Rows with a label that neither can give count as wrong for both: {shown}.")
    return notes


def _as_set(answer: Any) -> frozenset[Any] | None:
    return None if answer is None else frozenset(label_sets([answer])[0])


def _count(groups: Iterable[Iterable[Any]]) -> Counter[Any]:
    return Counter(label for group in groups for label in group)
