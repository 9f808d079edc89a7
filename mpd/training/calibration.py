"""Finding and storing the threshold and novelty limit, and proving them again after a classifier changes."""

import logging
import math
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from mpd.dataset import Dataset
from mpd.errors import MPDError
from mpd.evaluation.bounds import CONFIDENCE, proved_threshold, trials_needed
from mpd.evaluation.copies import Sample
from mpd.evaluation.labelled import checked_rows
from mpd.evaluation.metrics import are_right, refusals
from mpd.inference.model import Model
from mpd.inference.scores import Limits, Scores
from mpd.texts import Text
from mpd.training.validation import can_cross_validate, cross_validate

DROP_LIMITS = "To go on without the limits, add --drop-limits (drop_limits=True), and calibrate the result."
GROWTHS = 2, 3, 4, 6, 8, 12, 16, 24, 32  # multiples of the rows, tried to estimate how many are needed

log = logging.getLogger("mpd")


def calibrate(
    model: Model,
    rows: Dataset | None,
    accuracy: float | None,
    max_novelty: float | None = None,
    confidence: float = CONFIDENCE,
    progress: bool = False,
) -> tuple[Model, dict[str, Any]]:
    """Return the classifier with its limits stored and, for JSON, the limits and their effect on the rows.

    With no `rows`, the training rows are used, by cross-validation. With no `max_novelty`, the stored one
    stays. With no `accuracy`, a stored promise is proved again under the new novelty limit.
    """
    _check_request(model, accuracy, max_novelty, confidence)
    if accuracy is None and (promise := model.limits.promise):
        accuracy, confidence = promise["accuracy"], promise["confidence"]
        rows = rows or model.calibration or None
    if max_novelty is not None:
        model = replace(model, limits=replace(model.limits, max_novelty=max_novelty))
    if accuracy is None and rows is None:
        return model, {"max_novelty": max_novelty}
    if rows is None:
        tested = cross_validate(model, "Give a file of labelled rows to calibrate on.", every_row=True)
        scores, distinct = Scores.of(tested), Sample.of(tested.texts, np.zeros(len(tested), bool)).new
    else:
        rows = checked_rows(rows, model)
        sample = _sample(rows.texts, model)
        tested = rows.take(np.flatnonzero(sample.traffic))
        scores, distinct = model.score(tested.texts, progress), sample.new[sample.traffic]
    promised = {}
    if accuracy is not None:
        promised = {"accuracy": float(accuracy), "confidence": float(confidence)}
        threshold = _threshold(tested.labels, scores, distinct, accuracy, confidence)
        stored = Dataset() if rows is None else Dataset(tested.texts, tested.labels)
        model = replace(
            model, limits=Limits(threshold, model.limits.max_novelty, promised), calibration=stored
        )
    found = {
        **promised,
        **refusals(tested.labels, scores.with_limits(model.limits.threshold, None)),
        "rows": len(tested),
        "distinct_rows": int(distinct.sum()),
    }
    if rows is None and (limit := model.limits.max_novelty) is not None:
        # The limit refuses this share of ordinary texts. At worst, the threshold refused none of them.
        found |= {"max_novelty": limit, "answered": max(found["answered"] - (1 - limit), 0.0)}
    return model, found


def check_provable(old: Model, obstacle: str | None = None) -> None:
    """Refuse a change if `carry_limits` could not prove the threshold again. Call it before any slow work.

    `obstacle` is the caller's own reason why it could not, if there is one.
    """
    if not old.limits.threshold:
        return
    if not old.limits.promise:
        obstacle = "the folder does not record which accuracy it was chosen for"
    elif not (old.calibration or can_cross_validate(old)):
        obstacle = "the rows that proved it are not here"
    if obstacle:
        remedy = " ".join(filter(None, (old.missing_rows, DROP_LIMITS)))
        raise MPDError(
            f"The threshold of {old.limits.threshold:.3g} would not hold for the new classifier, and "
            f"can't be proved again: {obstacle}. {remedy}"
        )


def carry_limits(old: Model, new: Model, progress: bool = False) -> Model:
    """Give `new` the novelty limit of `old`, and a threshold that is proved to keep the same promise."""
    new, limits = new.without_limits(), old.limits
    try:
        new.check_limits(None, limits.max_novelty)
        new = replace(new, limits=Limits(max_novelty=limits.max_novelty))
        if not (limits.threshold and limits.promise):
            return new
        accuracy, confidence = limits.promise["accuracy"], limits.promise["confidence"]
        new, found = calibrate(new, old.calibration or None, accuracy, None, confidence, progress)
    except MPDError as error:
        raise MPDError(f"The limits can't be kept for the new classifier. {error} {DROP_LIMITS}") from error
    log.info(
        "The accuracy of %g%% is proved again. The new threshold of %g answers about %.0f%% of texts.",
        *(100 * accuracy, found["threshold"], 100 * found["answered"]),
    )
    return new


def _check_request(model: Model, accuracy: Any, max_novelty: Any, confidence: Any) -> None:
    if accuracy is None and max_novelty is None:
        raise MPDError("Say what to promise: --accuracy 0.95, --max-novelty 0.95, or both.")
    for name, value in [("confidence", confidence), *[("accuracy", accuracy)] * (accuracy is not None)]:
        if not (isinstance(value, Real) and 0 < float(value) < 1):
            raise MPDError(f"The {name} is a share above 0 and below 1, such as 0.95, not {value!r}.")
    if accuracy is not None and model.space.kind == "regression":
        raise MPDError("A regression's answers are not right or wrong. Give only --max-novelty.")
    model.check_limits(None, max_novelty)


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
    passing = ~scores.refused(threshold=0)
    columns = scores.confidence, are_right(labels, scores.predictions), distinct
    confidences, right, distinct = (column[passing] for column in columns)

    def prove(target: float, times: int = 1) -> float | None:
        tiled = np.tile(confidences, times), np.tile(right, times)
        return proved_threshold(*tiled, target, confidence, np.tile(distinct, times))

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
    if enough:
        causes.append(f"At this error rate, you need about {enough:,} labelled rows.")
    lower = (percent / 100 for percent in range(math.ceil(100 * accuracy) - 1, 49, -1))
    if possible := next(filter(prove, lower), None):
        causes.append(f"These rows can promise --accuracy {possible:g}.")
    raise MPDError(" ".join(causes))
