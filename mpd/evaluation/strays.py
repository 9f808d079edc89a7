"""Strays, which are texts that fit no class: how well they are caught, and their share of a pool."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpd.inference.novelty import MIN_DISCOUNT_ROWS, topic_vectors
from mpd.inference.scores import Scores
from mpd.inference.stage import Stage

FAMILIAR = 0.9  # the novelty below which few strays are


def stray_metrics(labels: Sequence[Any], scores: Scores) -> dict[str, Any]:
    """For JSON, if the classifier has a none label. A text is caught if it gets that label, or no answer."""
    space, none = scores.space, scores.space.none
    if none is None:
        return {}
    answers = [none if answer is None else answer for answer in scores.labels()]
    truth, caught = (np.array([label == none for label in column]) for column in (labels, answers))
    index = space.none_index
    fit = scores.confidence if index is None else np.delete(scores.probabilities, index, axis=1).max(axis=1)
    return {
        "strays": int(truth.sum()),
        "overall_accuracy": float(np.mean([a == b for a, b in zip(labels, answers, strict=True)])),
        "stray_recall": float(caught[truth].mean()) if truth.any() else None,
        "stray_precision": float(truth[caught].mean()) if caught.any() else None,
        "stray_auroc": auroc(fit[~truth], fit[truth]),
    }


def auroc(high: np.ndarray, low: np.ndarray) -> float | None:
    """The probability that a value of `high` is above one of `low`. A tie counts as half."""
    if not (len(high) and len(low)):
        return None
    below, at_most = (np.searchsorted(np.sort(low), high, side) for side in ("left", "right"))
    return float((below + at_most).mean() / (2 * len(low)))


def pool_strays(stage: Stage) -> float | None:
    """The estimated share of the stage's unlabelled texts that are unlike its labelled ones, if it can tell.

    Nine labelled texts in ten have a novelty under 0.9, and few strays do. So the share of the pool that is
    under it gives the share that is no stray.
    """
    if not (stage.pool and stage.novelty and len(stage.examples or ()) >= MIN_DISCOUNT_ROWS):
        return None
    profile, pool = stage.novelty.profile, stage.pool
    distances = profile.distances(topic_vectors(pool.features), pool.texts, stage.embedder.first)
    return max(0.0, 1 - float((profile.percentiles(distances) <= FAMILIAR).mean()) / FAMILIAR)
