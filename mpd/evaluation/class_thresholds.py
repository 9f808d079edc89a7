"""Finding the threshold on a class's probability that proves a recall or a precision for it."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from mpd.errors import MPDError
from mpd.evaluation.bounds import GROWTHS, proved_threshold, recall_threshold, trials_needed
from mpd.inference.scores import Scores
from mpd.tasks.label_space import ClassThresholds

RATES = "min_recall", "min_precision"


def prove_class_thresholds(
    labels: list[Any], scores: Scores, distinct: np.ndarray, promise: Mapping[str, Any]
) -> ClassThresholds:
    """A threshold for each class in the promise, or an error that names the first that can't be proved.

    Where a text has one class, it gets the first whose threshold it reaches. So each is proved on the texts
    that the earlier ones leave. Those, and texts that are unreadable or too novel, count as not found.
    """
    space, (recalls, precisions) = scores.space, (dict(promise.get(name, ())) for name in RATES)
    truth, is_open = space.targets(labels), ~scores.refused(threshold=0)
    if scores.unreadable is not None:  # `refused` leaves them in if the limit of novelty is 1
        is_open &= ~scores.unreadable
    thresholds: list[tuple[int, float]] = []
    for label in recalls | precisions:
        index = space.classes.index(label)
        # If every class is named, the last one must take all the texts that are left.
        takes_the_rest = space.exclusive and len(thresholds) == len(space.classes) - 1
        found = np.where(is_open, 0 if takes_the_rest else scores.probabilities[:, index], np.float32(-1))
        rows = found, truth[:, index], distinct
        named = [space.classes[other] for other, _ in thresholds if space.exclusive]
        threshold = _threshold(
            label, rows, recalls.get(label), precisions.get(label), promise["confidence"], named
        )
        thresholds.append((index, threshold))
        if space.exclusive:
            is_open = is_open & (found < threshold)
    return thresholds


def _threshold(
    label: Any,
    rows: tuple[np.ndarray, np.ndarray, np.ndarray],
    recall: float | None,
    precision: float | None,
    confidence: float,
    earlier: list[Any],
) -> float:
    """`rows` has three columns: the class's probability, and masks of its rows and the distinct ones."""
    count = int((rows[1] & rows[2]).sum())

    def proved(name: str, prove: Callable[..., float | None], rate: float) -> float:
        if (threshold := prove(*rows, rate, confidence)) is not None:
            return threshold
        fewest = trials_needed(rate, confidence)
        grown = (
            t
            for t in GROWTHS
            if prove(*(np.tile(column, t) for column in rows), rate, confidence) is not None
        )
        causes = [
            f"These rows can't promise a {name} of {100 * rate:g}% for {label!r} with {100 * confidence:g}% "
            f"confidence. They have {count:,} different texts of that class."
        ]
        if count < fewest:
            causes.append(f"It takes at least {fewest:,}, even with no mistake.")
        if times := next(grown, None):
            causes.append(
                f"At this error rate, you need about {times * len(rows[0]):,} labelled rows in all."
            )
        elif count >= fewest and name == "recall":
            taken = f", or are given {' or '.join(map(repr, earlier))} first" * bool(earlier)
            causes.append(f"Too many of them are unreadable or past the limit of novelty{taken}.")
        elif count >= fewest:
            causes.append("Too many other texts get as high a probability of it. Teach it more rows.")
        lower = (percent / 100 for percent in range(math.ceil(100 * rate) - 1, 0, -1))
        if possible := next((one for one in lower if prove(*rows, one, confidence) is not None), None):
            causes.append(f"They can promise --min-{name} {label}={possible:g}.")
        raise MPDError(" ".join(causes))

    highest = proved("recall", _for_recall, recall) if recall else 1.0
    threshold = proved("precision", _for_precision, precision) if precision else highest
    if threshold > highest:
        raise MPDError(
            f"These rows can't promise both for {label!r}: a recall of {recall:g} needs a threshold of at "
            f"most {highest:g}, and a precision of {precision:g} needs at least {threshold:g}. Lower one of "
            "them, or give more rows."
        )
    return threshold


def _for_recall(
    found: np.ndarray, truth: np.ndarray, distinct: np.ndarray, recall: float, confidence: float
) -> float | None:
    return recall_threshold(found[truth], recall, confidence, distinct[truth])


def _for_precision(
    found: np.ndarray, truth: np.ndarray, distinct: np.ndarray, precision: float, confidence: float
) -> float | None:
    """The search starts at half as many texts as the class has, and ends where too few could be right."""
    is_open, count = found >= 0, int((truth & distinct).sum())
    span = count // 2, int(count / precision)
    return proved_threshold(found[is_open], truth[is_open], precision, confidence, distinct[is_open], span)
