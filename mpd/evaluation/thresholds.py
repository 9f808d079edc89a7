"""The threshold above which answers are proved to be right often enough."""

import math

import numpy as np

from mpd.evaluation.bounds import CONFIDENCE, allowed_misses, trials_needed

STEPS = 100  # thresholds that are tried, at most
# The first threshold answers this share of the rows, up to this multiple of the fewest that prove anything.
# On the pools of six tasks, this answered more than starting at the top, at a tenth, at half, or at several.
FIRST_SHARE, FIRST_MULTIPLE = 0.25, 8


def proved_threshold(
    confidences: np.ndarray,
    right: np.ndarray,
    accuracy: float,
    confidence: float = CONFIDENCE,
    distinct: np.ndarray | None = None,
) -> float | None:
    """The lowest threshold at which these rows `[N]` prove `accuracy` for the texts that reach it, if any.

    If the mask `distinct` marks one row of each message, those rows must also prove it by themselves.
    Thresholds are tested from high to low, and the first failure ends the search, so trying many costs no
    confidence. The highest are skipped, since one error among so few rows would end the search.
    """
    distinct = np.ones(len(right), bool) if distinct is None else distinct
    fewest, rows = trials_needed(accuracy, confidence), int(distinct.sum())
    first = min(max(int(FIRST_SHARE * rows), fewest), FIRST_MULTIPLE * fewest)
    if first > rows:
        return None

    def passes(answers: np.ndarray) -> bool:
        return bool((~answers).sum() <= allowed_misses(len(answers), accuracy, confidence))

    counts = np.unique(np.linspace(first, rows, STEPS).astype(int))
    proved = None
    for threshold in map(_rounded_down, np.sort(confidences[distinct])[::-1][counts - 1].tolist()):
        answered = confidences >= threshold
        if not (passes(right[answered]) and passes(right[answered & distinct])):
            break
        proved = threshold
    return proved


def _rounded_down(threshold: float) -> float:
    """Round down to a short number, keeping three significant digits of its distance from 1."""
    scale = 10 ** (2 - math.floor(math.log10(max(1 - threshold, 1e-7))))
    return math.floor(threshold * scale) / scale
