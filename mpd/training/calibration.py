"""Finding and storing the threshold and novelty limit, and proving them again after a classifier changes."""

import logging
import math
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from mpd.errors import MPDError
from mpd.evaluation.bounds import CONFIDENCE, trials_needed
from mpd.evaluation.copies import Sample
from mpd.evaluation.labelled import as_examples, readable, run_evaluation, take
from mpd.evaluation.metrics import are_right, best_guesses, refusals
from mpd.evaluation.thresholds import proved_threshold
from mpd.inference.scores import Scores
from mpd.inference.trained import EncodedRows, Trained
from mpd.prompts.texts import Text
from mpd.tables import Examples
from mpd.training.held_out import can_hold_out, hold_out

DROP_LIMITS = "To go on without the limits, add --drop-limits (drop_limits=True), and calibrate the result."
GROWTHS = 2, 3, 4, 6, 8, 12, 16, 24, 32  # multiples of the rows, tried to estimate how many are needed

log = logging.getLogger("mpd")


def calibrate(
    trained: Trained,
    texts: list[Text] | None = None,
    labels: list[Any] | None = None,
    accuracy: float | None = 0.95,
    max_novelty: float | None = None,
    confidence: float = CONFIDENCE,
    progress: bool = False,
) -> tuple[Trained, dict[str, Any]]:
    """As `calibrate_on`, for lists of texts and labels."""
    if (texts is None) != (labels is None):
        raise MPDError("Give both texts and their labels, or neither, to calibrate on the training rows.")
    examples = None if texts is None else as_examples(texts, labels)
    return calibrate_on(trained, examples, accuracy, max_novelty, confidence, progress)


def calibrate_on(
    trained: Trained,
    examples: Examples | None,
    accuracy: float | None,
    max_novelty: float | None = None,
    confidence: float = CONFIDENCE,
    progress: bool = False,
) -> tuple[Trained, dict[str, Any]]:
    """Return the classifier with its limits stored and, for JSON, the limits and their effect on the rows.

    With no `examples`, the training rows are used, each while it is left out. With no `max_novelty`, the
    stored one stays. With no `accuracy`, a stored promise is proved again under the new novelty limit.
    """
    _check_request(trained, accuracy, max_novelty, confidence)
    if accuracy is None and trained.promise:
        accuracy, confidence = trained.promise["accuracy"], trained.promise["confidence"]
        examples = examples or _calibration_rows(trained)
    if max_novelty is not None:
        trained = replace(trained, predictor=replace(trained.predictor, max_novelty=max_novelty))
    predictor, stored = trained.predictor, None
    if accuracy is None and examples is None:
        return trained, {"max_novelty": max_novelty}
    if examples is None:
        held = hold_out(trained, "Give a file of labelled rows to calibrate on.", every_row=True)
        labels, scores = held.labels, held.scores
        distinct = Sample.of(held.texts, np.zeros(len(labels), bool)).new
    else:
        rows = readable(examples, predictor.pairs)
        sample = _sample(rows.texts, trained)
        tested = take(rows, np.flatnonzero(sample.traffic).tolist())
        evaluation = run_evaluation(predictor, tested, progress=progress)
        labels, scores, distinct = evaluation.labels, evaluation.scores, sample.new[sample.traffic]
        stored = EncodedRows(tested.texts, labels, {})
    promise = {}
    if accuracy is not None:
        predictor = replace(predictor, threshold=_threshold(labels, scores, distinct, accuracy, confidence))
        promise = {"accuracy": float(accuracy), "confidence": float(confidence)}
        trained = replace(trained, promise=promise, calibration=stored)
    found = {
        **promise,
        **refusals(labels, replace(scores, threshold=predictor.threshold)),
        "rows": len(labels),
        "distinct_rows": int(distinct.sum()),
    }
    if examples is None and predictor.max_novelty is not None:
        # The limit refuses this share of ordinary texts. At worst, the threshold refused none of them.
        answered = max(found["answered"] - (1 - predictor.max_novelty), 0.0)
        found |= {"max_novelty": predictor.max_novelty, "answered": answered}
    return replace(trained, predictor=predictor), found


def without_limits(trained: Trained) -> Trained:
    predictor = replace(trained.predictor, threshold=None, max_novelty=None)
    return replace(trained, predictor=predictor, promise=None, calibration=None)


def check_provable(old: Trained, obstacle: str | None = None) -> None:
    """Refuse a change if `carry_limits` could not prove the threshold again. Call it before any slow work.

    `obstacle` is the caller's own reason why it could not, if there is one.
    """
    if not old.predictor.threshold:
        return
    if not old.promise:
        obstacle = "the folder does not record which accuracy it was chosen for"
    elif not (old.calibration or can_hold_out(old)):
        obstacle = "the rows that proved it are not here"
    if obstacle:
        remedy = " ".join(filter(None, (old.missing_rows, DROP_LIMITS)))
        raise MPDError(
            f"The threshold of {old.predictor.threshold:.3g} would not hold for the new classifier, and "
            f"can't be proved again: {obstacle}. {remedy}"
        )


def carry_limits(old: Trained, new: Trained, progress: bool = False) -> Trained:
    """Give `new` the novelty limit of `old`, and a threshold that is proved to keep the same promise."""
    new, max_novelty = without_limits(new), old.predictor.max_novelty
    try:
        new.predictor.check(None, max_novelty)
        new = replace(new, predictor=replace(new.predictor, max_novelty=max_novelty))
        if not (old.predictor.threshold and old.promise):
            return new
        accuracy, confidence = old.promise["accuracy"], old.promise["confidence"]
        new, found = calibrate_on(new, _calibration_rows(old), accuracy, None, confidence, progress)
    except MPDError as error:
        raise MPDError(f"The limits can't be kept for the new classifier. {error} {DROP_LIMITS}") from error
    log.info(
        "The accuracy of %g%% is proved again. The new threshold of %g answers about %.0f%% of texts.",
        *(100 * accuracy, found["threshold"], 100 * found["answered"]),
    )
    return new


def _calibration_rows(trained: Trained) -> Examples | None:
    rows = trained.calibration
    return as_examples(rows.texts, rows.labels) if rows else None


def _check_request(trained: Trained, accuracy: Any, max_novelty: Any, confidence: Any) -> None:
    if accuracy is None and max_novelty is None:
        raise MPDError("Say what to promise: --accuracy 0.95, --max-novelty 0.95, or both.")
    for name, value in [("confidence", confidence), *[("accuracy", accuracy)] * (accuracy is not None)]:
        if not (isinstance(value, Real) and 0 < float(value) < 1):
            raise MPDError(f"The {name} is a share above 0 and below 1, such as 0.95, not {value!r}.")
    if accuracy is not None and trained.predictor.kind == "regression":
        raise MPDError("A regression's answers are not right or wrong. Give only --max-novelty.")
    trained.predictor.check(None, max_novelty)


def _sample(texts: list[Text], trained: Trained) -> Sample:
    sample = Sample.of(texts, trained.seen.contains(texts), trained.kept_texts)
    if not sample.new.any():
        raise MPDError(
            "All of these texts are training rows, labelled or not, or near copies of them. Give other rows"
            + "; or give none, and each training row is predicted while it is left out"
            * can_hold_out(trained)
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
    columns = scores.confidence, are_right(labels, best_guesses(scores)), distinct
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
