"""Exact binomial (Clopper-Pearson) bounds on a true rate, and the confidence threshold that they prove."""

import math
from collections.abc import Callable

import numpy as np

CONFIDENCE = 0.95
_HALVINGS = 40
STEPS = 100  # thresholds that are tried, at most
# The first threshold answers this share of the rows, up to this multiple of the fewest that prove anything.
FIRST_SHARE, FIRST_MULTIPLE = 0.25, 8
GROWTHS = 2, 3, 4, 6, 8, 12, 16, 24, 32  # multiples of the rows, tried to estimate how many are needed


def allowed_misses(trials: int, rate: float, confidence: float = CONFIDENCE) -> int:
    """The most misses in `trials` that still prove a true rate of at least `rate`; -1 if even none would not.

    Thresholds may be tested by it one after another at no cost in confidence, provided that their order is
    fixed beforehand and that the first failure ends the search.
    """
    if not 0 < rate < 1:
        return trials if rate <= 0 else -1
    return int(np.searchsorted(_at_most(trials, rate), 1 - confidence, side="right")) - 1


def trials_needed(rate: float, confidence: float = CONFIDENCE) -> int:
    """The fewest trials that can prove `rate`, which is below 1. They do so only if there is no miss."""
    return math.ceil(math.log(1 - confidence) / math.log(rate))


def lower_bound(hits: int, trials: int, confidence: float = CONFIDENCE) -> float:
    """The highest rate that `hits` in `trials` prove."""
    low, high = 0.0, 1.0
    for _ in range(_HALVINGS if hits else 0):
        middle = (low + high) / 2
        proved = _at_most(trials, middle)[trials - hits] <= 1 - confidence
        low, high = (middle, high) if proved else (low, middle)
    return low


def interval(hits: int, trials: int, confidence: float = CONFIDENCE) -> tuple[float, float]:
    """The two-sided interval of the true rate."""
    each_side = (1 + confidence) / 2
    return lower_bound(hits, trials, each_side), 1 - lower_bound(trials - hits, trials, each_side)


def proved_threshold(
    confidences: np.ndarray,
    right: np.ndarray,
    accuracy: float,
    confidence: float = CONFIDENCE,
    distinct: np.ndarray | None = None,
    span: tuple[int, int] | None = None,
    also: Callable[[float, float], bool] = lambda threshold, confidence: True,
) -> float | None:
    """The lowest threshold at which these rows `[N]` prove `accuracy` for the texts that reach it, if any.

    If the mask `distinct` marks one row of each message, those rows must also prove it by themselves.
    Thresholds are tested from high to low, and the first failure ends the search, so trying many costs no
    confidence. The highest are skipped, since one error among so few rows would end the search.
    `span` replaces the numbers of distinct rows that the first and the last threshold answer.
    `also` is a further test, at the same confidence, that each threshold must pass.
    """
    distinct = np.ones(len(right), bool) if distinct is None else distinct
    fewest, rows = trials_needed(accuracy, confidence), int(distinct.sum())
    first = min(max(int(FIRST_SHARE * rows), fewest), FIRST_MULTIPLE * fewest)
    first, last = (max(span[0], fewest), min(span[1], rows)) if span else (first, rows)
    if first > last:
        return None

    def passes(answers: np.ndarray) -> bool:
        return bool((~answers).sum() <= allowed_misses(len(answers), accuracy, confidence))

    counts = np.unique(np.linspace(first, last, STEPS).astype(int))
    proved = None
    for threshold in map(_rounded_down, np.sort(confidences[distinct])[::-1][counts - 1].tolist()):
        answered = confidences >= threshold
        if not (
            passes(right[answered]) and passes(right[answered & distinct]) and also(threshold, confidence)
        ):
            break
        proved = threshold
    return proved


def accuracy_threshold(
    confidences: np.ndarray,
    right: np.ndarray,
    distinct: np.ndarray,
    flagged: np.ndarray,
    accuracy: float,
    confidence: float = CONFIDENCE,
    also: Callable[[float, float], bool] = lambda threshold, confidence: True,
) -> float | None:
    """As `proved_threshold`, where the rows in the mask `flagged` are answered at any threshold."""
    if not flagged.any():
        return proved_threshold(confidences, right, accuracy, confidence, distinct, also=also)
    # The flagged rows' errors weigh less as more rows are answered, so a high threshold may fail where a low
    # one holds. Two searches share the risk: one answers everything, and one starts halfway.
    rows, each = int(distinct.sum()), (1 + confidence) / 2
    proof = np.where(flagged, 1, confidences), right, accuracy, each, distinct
    halfway = (rows + int((flagged & distinct).sum())) // 2
    found = (proved_threshold(*proof, (first, rows), also) for first in (rows, halfway))
    return next((threshold for threshold in found if threshold is not None), None)


def recall_threshold(
    found: np.ndarray, recall: float, confidence: float, distinct: np.ndarray
) -> float | None:
    """The highest threshold that a class's rows prove `recall` of its texts to reach, if there is one.

    `found[N]` is each row's probability of the class, or negative if no threshold can give it the class.
    The rows in the mask `distinct` must also prove it by themselves.
    """
    lowest = 1.0
    for values in found, found[distinct]:
        if (misses := allowed_misses(len(values), recall, confidence)) < 0:
            return None
        lowest = min(lowest, float(np.sort(values)[misses]))
    return _rounded_down(lowest) if lowest >= 0 else None


def _rounded_down(threshold: float) -> float:
    """Round down to a short number, keeping three significant digits of its distance from 0 or 1."""
    scale = 10 ** (2 - math.floor(math.log10(max(min(threshold, 1 - threshold), 1e-7))))
    return math.floor(threshold * scale) / scale


def _at_most(trials: int, rate: float) -> np.ndarray:
    """`[trials + 1]`: the binomial CDF, which is the probability of at most 0, 1, ... misses."""
    misses = np.arange(1, trials + 1)
    steps = np.log((trials + 1 - misses) / misses * ((1 - rate) / rate))
    return np.exp(np.cumsum(np.append(trials * math.log(rate), steps))).cumsum()
