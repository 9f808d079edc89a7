"""Evaluating a classifier on labelled rows."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mpd.dataset import Dataset
from mpd.errors import MPDError
from mpd.evaluation.metrics import deployed_classes, evaluate, refusals, stage_shares
from mpd.evaluation.strays import stray_metrics
from mpd.inference.model import Model
from mpd.inference.scores import Scores
from mpd.inference.seen import SeenTexts
from mpd.tasks.label_space import LabelSpace
from mpd.tasks.labels import as_numbers, label_sets
from mpd.texts import Text, as_texts, problem

log = logging.getLogger("mpd")


@dataclass(frozen=True)
class Evaluation:
    texts: list[Text]
    labels: list[Any]
    scores: Scores  # with the limits that were applied
    metrics: dict[str, Any]  # what `mpd eval --json` prints


def evaluate_model(
    model: Model,
    rows: Dataset,
    threshold: float | None = None,
    max_novelty: float | None = None,
    progress: bool = False,
    none_label: Any = None,
) -> Evaluation:
    """Score the rows and measure the answers. A limit that is None is the classifier's own.

    Rows whose text can't be scored are left out, and so are labelled training rows. Both are counted.
    """
    novelty, usable = (
        model.check_limits(threshold, max_novelty),
        checked_rows(rows, model.with_none_label(none_label)),
    )
    tested, counts = without_training_rows(usable, model.seen)
    if note := training_rows_note(counts):
        log.warning(note)
    scores = model.score(tested.texts, progress, novelty).with_limits(threshold, max_novelty)
    scores = scores.changed(space=usable.space)  # the none label is only measured, and changes no answer
    strays = stray_metrics(tested.labels, scores)
    if strays and scores.space.none_index is None:  # the other figures leave the strays out
        if not len(fitting := np.flatnonzero(tested.targets.any(axis=1))):
            raise MPDError("Every row has the none label. Give some that fit a class, too.")
        tested, scores = tested.take(fitting), scores.take(fitting)
    labels = tested.labels
    metrics = evaluate(labels, scores) | strays | refusals(labels, scores) | stage_shares(labels, scores)
    if "answered" in metrics and "classes" in metrics:
        metrics["classes"] = deployed_classes(labels, scores)
    if thresholds := scores.limits.by_class(model.classes):
        metrics["class_thresholds"] = thresholds
    metrics["skipped"] = len(rows) - len(usable)
    return Evaluation(tested.texts, labels, scores, metrics | counts)


def without_training_rows(rows: Dataset, seen: SeenTexts) -> tuple[Dataset, dict[str, Any]]:
    """The rows that were not labelled training rows, and for JSON, the number that were.

    If that would leave no row, all are kept, and `only_training_rows` says so.
    """
    trained_on = seen.contains(rows.texts, labelled_only=True)
    if trained_on.all():
        return rows, {"training_rows": len(rows.texts), "only_training_rows": True}
    if not trained_on.any():
        return rows, {}
    return rows.take(np.flatnonzero(~trained_on)), {"training_rows": int(trained_on.sum())}


def training_rows_note(metrics: dict[str, Any]) -> str:
    """What `without_training_rows` did, in words. Empty if there were no training rows."""
    count = metrics.get("training_rows", 0)
    if metrics.get("only_training_rows"):
        return (
            "Every text here is a training row, so the figures are too high. "
            "Use other rows, or mpd check, which needs none."
        )
    if count == 1:
        return "1 text is a training row, and is left out of the figures."
    return f"{count:,} texts are training rows, and are left out of the figures." if count else ""


def checked_rows(rows: Dataset, model: Model) -> Dataset:
    """The rows that can be scored, with their labels as the classifier spells them."""
    usable = scorable_rows(rows, model.pairs)
    return replace(usable, labels=checked_labels(usable, model.space), space=model.space)


def scorable_rows(rows: Dataset, pairs: bool) -> Dataset:
    """The rows whose texts are neither blank nor malformed."""
    if not rows:
        raise MPDError("There are no texts. Give at least one.")
    reasons = list(map(problem, rows.texts))
    bad = [f"{rows.place(row)}: {reason}" for row, reason in enumerate(reasons) if reason]
    if len(bad) == len(reasons):
        raise MPDError(f"No row can be scored. {bad[0]}.")
    if bad:
        log.warning("Skipped %d of %d rows. The first is %s.", len(bad), len(reasons), bad[0])
    kept = rows.take([row for row, reason in enumerate(reasons) if not reason])
    return replace(kept, texts=as_texts(kept.texts, pairs))


def checked_labels(rows: Dataset, space: LabelSpace) -> list[Any]:
    """The labels as the classes are spelt. A label that is no class is an error that names its row."""
    if space.kind == "regression":
        return [_number(rows.place(row), label) for row, label in enumerate(rows.labels)]
    labels, known = label_sets(space.match(rows.labels)), set(space.known)
    for row, found in enumerate(labels):
        if unknown := [label for label in found if label not in known]:
            shown = ", ".join(map(str, space.classes[:20]))
            separate = " or, for several labels, pass --label-separator"
            if space.exclusive:
                separate = " or, if such rows fit no class, pass --none-label" * (space.none is None)
            raise MPDError(
                f"{rows.place(row)}: the label {unknown[0]!r} is not among the classes ({shown}). "
                f"Fix or remove the row{separate}."
            )
        if space.exclusive and len(found) != 1:
            raise MPDError(
                f"{rows.place(row)} has {len(found)} labels, and this classifier gives one for each text."
            )
    return [found[0] for found in labels] if space.exclusive else labels


def _number(place: str, label: Any) -> float:
    try:
        return as_numbers([label])[0]
    except MPDError as error:
        raise MPDError(f"{place}: {error}") from None
