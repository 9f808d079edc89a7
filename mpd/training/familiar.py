"""Fitting novelty for a classifier that keeps no rows: a student, or a tuned model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mpd.inference.novelty import Familiar, Novelty
from mpd.inference.predictor import Predictor
from mpd.prompts.texts import Text
from mpd.training.features import read_features

FEWEST_ROWS, ROWS_PER_CLASS = 300, 16  # that are encoded; 300 give a percentile to within about 3 points


def with_novelty(predictor: Predictor, texts: Sequence[Text], targets: np.ndarray) -> Predictor:
    """Fit it on a sample of these texts, whose labels or probabilities are `targets[N, C]`."""
    count = max(FEWEST_ROWS, ROWS_PER_CLASS * targets.shape[1])
    rows = np.random.default_rng(0).permutation(len(texts))[:count]
    sample = [texts[row] for row in rows]
    features = read_features(predictor.readers, sample, predictor.windows, False)
    familiar = Familiar.fit(features, targets[rows], sample, predictor.readers[0].encoder)
    return replace(predictor, novelty=Novelty(familiar))
