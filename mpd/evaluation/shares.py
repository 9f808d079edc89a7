"""Estimating the classes' true shares of some texts, by correcting the counts of their predictions.

Texts are counted in bins, by their likeliest class and its probability. A rare class's false alarms are
mostly unsure ones, so such bins tell its share more closely than the labels alone would. No threshold or
refusal changes them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpd.evaluation.bounds import CONFIDENCE
from mpd.inference.scores import Scores

EDGES = 0.6, 0.7, 0.8, 0.9, 0.95, 0.99  # of the bins; the counts in stored folders depend on them
LEVELS = len(EDGES) + 1  # bins for each class
MAX_CLASSES = 20  # with more, few test sets could measure every confusion
DRAWS = 1000
MAX_WIDTH = 0.25  # a wider interval says too little to be shown


def bin_counts(probabilities: np.ndarray) -> np.ndarray:
    """The number of texts in each bin, from `probabilities[N, C]`."""
    bins = probabilities.argmax(axis=1) * LEVELS + np.searchsorted(EDGES, probabilities.max(axis=1))
    return np.bincount(bins, minlength=probabilities.shape[1] * LEVELS)


def confusion_counts(labels: Sequence[Any], scores: Scores) -> list[list[int]] | None:
    """Each class's `bin_counts`. None unless a text has one of a few classes, and every class has a row."""
    if scores.space.kind != "single" or len(scores.space.classes) > MAX_CLASSES:
        return None
    members = scores.space.targets(labels).T & scores.readable
    counts = [bin_counts(scores.probabilities[rows]).tolist() for rows in members]
    return counts if all(map(any, counts)) else None


def estimate_shares(
    classes: Sequence[Any], confusion: list[list[int]] | None, counts: Sequence[int]
) -> list[dict[str, Any]]:
    """Each class's `share` and its `interval`, where that is narrow enough to mean something.

    The estimate is an adjusted count: the mix of the classes' rows of `confusion` that best fits the texts'
    `bin_counts`, by weighted least squares. The interval comes from drawing both from Dirichlet posteriors.
    """
    if not confusion or not sum(counts):
        return []
    table = np.array([*confusion, counts], float)
    if np.linalg.matrix_rank(table[:-1]) < len(classes):  # the scores don't tell some classes apart
        return []
    weights = (table[-1] / table[-1].sum() + 1 / table[:-1].sum()) ** -0.5  # fuller bins vary more
    draws = np.random.default_rng(0).gamma(table + 1 / len(counts), size=(DRAWS, *table.shape))
    ends = (1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2
    lows, highs = np.quantile(_best_mix(draws, weights), ends, axis=0)
    columns = np.clip(_best_mix(table[None], weights)[0], lows, highs), lows, highs
    return [
        {"label": label, "share": share, "interval": [low, high]}
        for label, share, low, high in zip(classes, *(c.round(6).tolist() for c in columns), strict=True)
        if high - low <= MAX_WIDTH
    ]


def _best_mix(tables: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`[D, C]`: for each of D tables, the mix of its first C rows that comes nearest to its last."""
    rates = tables / tables.sum(axis=2, keepdims=True) * weights
    known, found = rates[:, :-1], rates[:, -1, :, None]
    shares = np.maximum(np.linalg.solve(known @ known.swapaxes(1, 2), known @ found)[..., 0], 1e-12)
    return shares / shares.sum(axis=1, keepdims=True)
