"""Evaluating a classifier on labelled rows."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mpd.errors import MPDError
from mpd.evaluation.metrics import deployed_classes, evaluate, refusals, stage_shares
from mpd.inference.predictor import Predictor
from mpd.inference.scores import Scores
from mpd.inference.seen import SeenTexts
from mpd.inference.trained import Trained
from mpd.prompts.texts import Text, as_texts, problem
from mpd.tables import Examples
from mpd.tasks.labels import as_classes, as_numbers, label_sets

log = logging.getLogger("mpd")


@dataclass(frozen=True)
class Evaluation:
    texts: list[Text]
    labels: list[Any]
    scores: Scores  # with the threshold and the limit of novelty that were applied
    metrics: dict[str, Any]


def evaluate_classifier(
    trained: Trained,
    texts: list[Text],
    labels: list[Any],
    threshold: float | None = None,
    max_novelty: float | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """What `mpd eval --json` prints."""
    examples = as_examples(texts, labels)
    return run_evaluation(trained.predictor, examples, threshold, max_novelty, trained.seen, progress).metrics


def run_evaluation(
    predictor: Predictor,
    examples: Examples,
    threshold: float | None = None,
    max_novelty: float | None = None,
    seen: SeenTexts | None = None,
    progress: bool = True,
) -> Evaluation:
    """Score the rows and measure the answers. A limit that is None is the classifier's own.

    Rows whose text can't be scored are left out, and so are the labelled training rows among `seen`. The
    metrics count both.
    """
    novelty, usable = predictor.check(threshold, max_novelty), readable(examples, predictor.pairs)
    usable = replace(usable, labels=checked_labels(predictor, usable))
    rows, counts = without_training_rows(usable, seen or SeenTexts())
    if note := training_rows_note(counts):
        log.warning(note)
    labels = rows.labels
    scores = predictor.score(rows.texts, progress, novelty)
    scores = replace(
        scores,
        threshold=scores.threshold if threshold is None else threshold,
        max_novelty=scores.max_novelty if max_novelty is None else max_novelty,
    )
    metrics = evaluate(labels, scores) | refusals(labels, scores) | stage_shares(labels, scores)
    if "answered" in metrics and "classes" in metrics:
        metrics["classes"] = deployed_classes(labels, scores)
    metrics["skipped"] = len(examples.texts) - len(usable.texts)
    return Evaluation(rows.texts, labels, scores, metrics | counts)


def without_training_rows(rows: Examples, seen: SeenTexts) -> tuple[Examples, dict[str, Any]]:
    """The rows that were not labelled training rows, and for JSON, the number that were.

    If that would leave no row, all are kept, and `only_training_rows` says so.
    """
    trained_on = seen.contains(rows.texts, labelled_only=True)
    if trained_on.all():
        return rows, {"training_rows": len(rows.texts), "only_training_rows": True}
    if not trained_on.any():
        return rows, {}
    return take(rows, np.flatnonzero(~trained_on).tolist()), {"training_rows": int(trained_on.sum())}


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


def as_examples(texts: list[Text], labels: list[Any] | None) -> Examples:
    """Texts and labels from Python, as rows that errors can name by their index."""
    if labels is not None and len(labels) != len(texts):
        raise MPDError(
            f"There are {len(texts)} texts and {len(labels)} labels. Give one label for each text."
        )
    if not texts:
        raise MPDError("There are no texts. Give at least one.")
    return Examples(texts, labels or [], [f"Index {index}" for index in range(len(texts))])


def readable(examples: Examples, pairs: bool) -> Examples:
    """The rows whose texts can be scored."""
    reasons = list(map(problem, examples.texts))
    bad = [f"{place}: {reason}" for place, reason in zip(examples.places, reasons, strict=True) if reason]
    if len(bad) == len(reasons):
        raise MPDError(f"No row can be scored. {bad[0]}.")
    if bad:
        log.warning("Skipped %d of %d rows. The first is %s.", len(bad), len(reasons), bad[0])
    kept = take(examples, [row for row, reason in enumerate(reasons) if not reason])
    return replace(kept, texts=as_texts(kept.texts, pairs))


def take(examples: Examples, rows: list[int]) -> Examples:
    """The rows at these indices."""

    def some(column: list[Any]) -> list[Any]:
        return [column[row] for row in rows] if column else []

    return Examples(some(examples.texts), some(examples.labels), some(examples.places))


def checked_labels(predictor: Predictor, examples: Examples) -> list[Any]:
    """The labels as the classifier spells them. One that it can't give is an error that names its row."""
    if predictor.kind == "regression":
        return list(map(_number, examples.places, examples.labels))
    labels, known = as_classes(examples.labels, predictor.classes), set(predictor.classes)
    for place, found in zip(examples.places, label_sets(labels), strict=True):
        if unknown := [label for label in found if label not in known]:
            shown = ", ".join(map(str, predictor.classes[:20]))
            remedy = "Fix or remove the row" + " or, for several labels, pass --label-separator" * (
                predictor.kind == "multi"
            )
            raise MPDError(f"{place}: the label {unknown[0]!r} is not among the classes ({shown}). {remedy}.")
        if predictor.kind == "single" and len(found) != 1:
            raise MPDError(f"{place} has {len(found)} labels, and this classifier gives one for each text.")
    return [found[0] for found in label_sets(labels)] if predictor.kind == "single" else label_sets(labels)


def training_texts(trained: Trained) -> list[Text]:
    """The labelled texts that the classifier holds, in any of its stages."""
    held = [stage.examples for stage in trained.stages]
    return [text for rows in held if rows and rows.labels for text in rows.texts]


def _number(place: str, label: Any) -> float:
    try:
        return as_numbers([label])[0]
    except MPDError as error:
        raise MPDError(f"{place}: {error}") from None
