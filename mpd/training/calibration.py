"""Finding and storing the thresholds and novelty limit, and proving them again after a change."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from mpd.dataset import Dataset
from mpd.errors import MPDError
from mpd.evaluation.bounds import CONFIDENCE, GROWTHS, accuracy_threshold, allowed_misses, trials_needed
from mpd.evaluation.class_thresholds import RATES, prove_class_thresholds
from mpd.evaluation.copies import Sample
from mpd.evaluation.labelled import checked_rows
from mpd.evaluation.metrics import are_right, deployed_classes, parents_right, refusals
from mpd.evaluation.shares import confusion_counts
from mpd.inference.model import Model
from mpd.inference.scores import Limits, Scores
from mpd.tasks.labels import as_labels
from mpd.texts import Text
from mpd.training.validation import can_cross_validate, cross_validate, deployed_scores

DROP_LIMITS = "To go on without the limits, add --drop-limits (drop_limits=True), and calibrate the result."

log = logging.getLogger("mpd")


def calibrate(
    model: Model,
    rows: Dataset | None,
    accuracy: float | None,
    max_novelty: float | None = None,
    confidence: float = CONFIDENCE,
    progress: bool = False,
    min_recall: Mapping[Any, float] | None = None,
    min_precision: Mapping[Any, float] | None = None,
) -> tuple[Model, dict[str, Any]]:
    """Return the classifier with its limits stored and, for JSON, the limits and their effect on the rows.

    With no `rows`, the training rows are used, by cross-validation. With no `max_novelty`, the stored one
    stays. Stored promises that are not replaced are proved again, by default on their own rows.
    """
    asked = _requested(model, accuracy, max_novelty, confidence, min_recall, min_precision)
    promise = _joined(model.limits.promise or {}, asked, float(confidence))
    if promise.keys() - {"confidence"} != asked.keys() or model.limits.class_thresholds:
        rows = rows or model.calibration or None
    if max_novelty is not None:
        model = replace(model, limits=replace(model.limits, max_novelty=max_novelty))
    if not promise and rows is None:
        return model, {"max_novelty": max_novelty}
    return _proved(model, rows, promise, progress)


def _proved(
    model: Model, rows: Dataset | None, promise: dict[str, Any], progress: bool
) -> tuple[Model, dict[str, Any]]:
    """As `calibrate`, for a complete promise, which may be empty."""
    if rows is None and promise.keys() & RATES:
        raise MPDError(
            "The training rows can't prove a recall or a precision, as they do not show how common a "
            "class is. Give a file of labelled rows."
        )
    if promise.keys() & RATES:  # the discount would lift strange texts over a rare class's low threshold
        model = model.map_stages(lambda stage: replace(stage, discounts_novel=False))
    if rows is None:
        tested = cross_validate(model, "Give a file of labelled rows to calibrate on.", every_row=True)
        scores, distinct = (
            deployed_scores(model, tested),
            Sample.of(tested.texts, np.zeros(len(tested), bool)).new,
        )
    else:
        rows = checked_rows(rows, model)
        sample = _sample(rows.texts, model)
        tested = rows.take(np.flatnonzero(sample.traffic))
        scores, distinct = model.score(tested.texts, progress), sample.new[sample.traffic]
    # The classes' thresholds come first. The one on confidence then refuses only among the other texts.
    limits = replace(
        scores.limits, class_thresholds=prove_class_thresholds(tested.labels, scores, distinct, promise)
    )
    limits = replace(limits, threshold=model.limits.threshold)
    if "accuracy" in promise:
        proof = distinct, promise["accuracy"], promise["confidence"]
        limits = replace(limits, threshold=_threshold(tested.labels, scores.changed(limits=limits), *proof))
    scores = scores.changed(limits=limits)
    confusion = confusion_counts(tested.labels, scores) or model.limits.confusion
    limits = replace(
        limits, max_novelty=model.limits.max_novelty, promise=promise or None, confusion=confusion
    )
    stored = Dataset(tested.texts, tested.labels) if promise and rows else Dataset()
    model = replace(model, limits=limits, calibration=stored)
    found = {
        **{name: value for name, value in promise.items() if name not in RATES},
        **refusals(tested.labels, scores),
        **({"classes": _promised_classes(tested.labels, scores, promise)} if limits.class_thresholds else {}),
        "rows": len(tested),
        "distinct_rows": int(distinct.sum()),
    }
    if rows is None and (limit := model.limits.max_novelty) is not None:
        # The limit refuses this share of ordinary texts. At worst, the threshold refused none of them.
        found |= {"max_novelty": limit, "answered": max(found.get("answered", 1) - (1 - limit), 0.0)}
    return model, found


def with_confusion(model: Model) -> Model:
    """The classifier, with the confusions that cross-validation found as it was trained, if it ran."""
    rows = model.first.validation
    if not rows or model.is_cascade:
        return model
    confusion = confusion_counts(rows.labels, deployed_scores(model, rows))
    return replace(model, limits=replace(model.limits, confusion=confusion))


def check_provable(old: Model, obstacle: str | None = None) -> None:
    """Refuse a change if `carry_limits` could not prove the threshold again. Call it before any slow work.

    `obstacle` is the caller's own reason why it could not, if there is one.
    """
    limits = old.limits
    if not (limits.threshold or limits.class_thresholds):
        return
    if limits.threshold and "accuracy" not in (limits.promise or {}):
        obstacle = "the folder does not record which accuracy it was chosen for"
    elif not (old.calibration or can_cross_validate(old)):
        obstacle = "the rows that proved it are not here"
    if obstacle:
        remedy = " ".join(filter(None, (old.missing_rows, DROP_LIMITS)))
        named = ", ".join(repr(old.classes[index]) for index, _ in limits.class_thresholds)
        which = f"for {named}" if named else f"of {limits.threshold:.3g}"
        raise MPDError(
            f"The threshold {which} would not hold for the new classifier, and "
            f"can't be proved again: {obstacle}. {remedy}"
        )


def carry_limits(old: Model, new: Model, progress: bool = False) -> Model:
    """Give `new` the novelty limit of `old`, and thresholds that are proved to keep the same promises."""
    new, limits = new.without_limits(), old.limits
    try:
        new.check_limits(None, limits.max_novelty)
        new = replace(new, limits=Limits(max_novelty=limits.max_novelty))
        if not (limits.promise and (limits.threshold or limits.class_thresholds)):
            return with_confusion(new)
        new, found = _proved(new, old.calibration or None, limits.promise, progress)
    except MPDError as error:
        raise MPDError(f"The limits can't be kept for the new classifier. {error} {DROP_LIMITS}") from error
    for one in found.get("classes", ()):
        log.info("The promise for %r is proved again, at a threshold of %g.", one["label"], one["threshold"])
    if "accuracy" in found:
        log.info(
            "The accuracy of %g%% is proved again. The new threshold of %g answers about %.0f%% of texts.",
            *(100 * found["accuracy"], found["threshold"], 100 * found["answered"]),
        )
    return new


def _requested(model: Model, accuracy: Any, max_novelty: Any, confidence: Any, *rates: Any) -> dict[str, Any]:
    """Check the request, and return what it promises, with the classes spelt as the classifier does."""
    if not all(isinstance(one, Mapping | None) for one in rates):
        raise MPDError('min_recall and min_precision map classes to shares, as in {"spam": 0.9}.')
    if accuracy is None and max_novelty is None and not any(rates):
        raise MPDError(
            "Say what to promise: --accuracy 0.95, --min-recall CLASS=0.9, --min-precision CLASS=0.9 or "
            "--max-novelty 0.95."
        )
    _share("confidence", confidence)
    asked: dict[str, Any] = {} if accuracy is None else {"accuracy": _share("accuracy", accuracy)}
    if (asked or any(rates)) and model.space.kind == "regression":
        raise MPDError("A regression's answers are not right or wrong. Give only --max-novelty.")
    for name, by_class in zip(RATES, rates, strict=True):
        if not by_class:
            continue
        labels, what = model.space.match(as_labels(list(by_class))), name.removeprefix("min_")
        if unknown := [label for label in labels if label not in model.classes]:
            shown = ", ".join(map(str, model.classes[:50]))
            raise MPDError(f"There is no class {unknown[0]!r}. The classes are: {shown}.")
        if len(set(labels)) < len(labels):
            raise MPDError(f"The {what} of {max(labels, key=labels.count)!r} is given twice. Give it once.")
        asked[name] = [
            [label, _share(what, rate)] for label, rate in zip(labels, by_class.values(), strict=True)
        ]
    model.check_limits(None, max_novelty)
    return asked


def _share(name: str, value: Any) -> float:
    if not (isinstance(value, Real) and 0 < float(value) < 1):
        raise MPDError(f"The {name} is a share above 0 and below 1, such as 0.95, not {value!r}.")
    return float(value)


def _joined(stored: dict[str, Any], asked: dict[str, Any], confidence: float) -> dict[str, Any]:
    """The promises asked for, and the stored ones that they don't replace, which lose no confidence."""
    if not asked:
        return stored
    promise = stored | asked
    for name in set(RATES).intersection(asked, stored):
        promise[name] = list(map(list, (dict(stored[name]) | dict(asked[name])).items()))
    keeps_some = any(value != asked.get(name) for name, value in promise.items() if name != "confidence")
    return promise | {"confidence": max(confidence, stored["confidence"]) if keeps_some else confidence}


def _promised_classes(labels: list[Any], scores: Scores, promise: dict[str, Any]) -> list[dict[str, Any]]:
    """For each class with a threshold: what is promised, and what these rows show."""
    measured = deployed_classes(labels, scores)
    return [
        {
            **measured[index],
            "threshold": threshold,
            **{name: dict(promise.get(name, ())).get(scores.space.classes[index]) for name in RATES},
        }
        for index, threshold in scores.limits.class_thresholds
    ]


def _sample(texts: list[Text], model: Model) -> Sample:
    sample = Sample.of(texts, model.seen.contains(texts), model.kept_texts)
    if not sample.new.any():
        raise MPDError(
            "All of these texts are training rows, labelled or not, or near copies of them. Give other rows"
            + "; or give none, and each training row is predicted while it is left out"
            * can_cross_validate(model)
            + "."
        )
    if left_out := int((~sample.traffic).sum()):
        log.warning("Left out %d of %d rows, as the classifier was trained on them.", left_out, len(texts))
    return sample


def _threshold(
    labels: list[Any], scores: Scores, distinct: np.ndarray, accuracy: float, confidence: float
) -> float:
    """The proved threshold, or an error that says what these rows lack and what they can promise."""
    passing, every_distinct = ~scores.refused(threshold=0), distinct
    columns = scores.confidence, are_right(labels, scores.predictions), distinct, scores.flagged
    confidences, right, distinct, flagged = (column[passing] for column in columns)

    def prove(target: float, times: int = 1) -> float | None:
        sure, hits, new, kept = (np.tile(column, times) for column in (confidences, right, distinct, flagged))

        def with_parents(threshold: float, confidence: float) -> bool:
            """Whether the promise also holds once the answers that name a parent are counted."""
            if not (parents := parents_right(labels, scores, threshold)):
                return True
            answered, correct = ~scores.refused(threshold), are_right(labels, scores.predictions)
            answered[list(parents)], correct[list(parents)] = True, list(parents.values())
            return all(
                times * (~found).sum() <= allowed_misses(times * len(found), target, confidence)
                for found in (correct[answered], correct[answered & every_distinct])
            )

        return accuracy_threshold(sure, hits, new, kept, target, confidence, with_parents)

    if (threshold := prove(accuracy)) is not None:
        return threshold
    rows = f"{len(right):,} rows" + " within the limit of novelty" * (not passing.all())
    if not distinct.all():
        rows += f" ({distinct.sum():,} without repeats and near copies)"
    promise = f"an accuracy of {100 * accuracy:g}% with {100 * confidence:g}% confidence"
    fewest = trials_needed(accuracy, confidence)
    enough = next((times * len(right) for times in GROWTHS if prove(accuracy, times)), None)
    causes = [f"{rows} are too few to promise {promise}."]
    if distinct.sum() < fewest:
        different = " with different texts" * (not distinct.all())
        causes.append(f"That takes at least {fewest:,} labelled rows{different}, even if none is missed.")
    elif not enough:
        causes = [f"On {rows}, even the surest answers are wrong too often to promise {promise}."]
        causes.append("Look for wrong labels, or teach it more rows.")
    if wrong := int((flagged & ~right).sum()):
        causes.append(f"{wrong:,} wrong answers reach a class's own threshold, and so can't be refused.")
    if enough:
        causes.append(f"At this error rate, you need about {enough:,} labelled rows.")
    lower = (percent / 100 for percent in range(math.ceil(100 * accuracy) - 1, 49, -1))
    if possible := next(filter(prove, lower), None):
        causes.append(f"These rows can promise --accuracy {possible:g}.")
    raise MPDError(" ".join(causes))
