"""Giving novelty to a classifier that keeps no rows: a student, or a tuned model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mpd.inference.novelty import Novelty
from mpd.inference.predictor import Predictor
from mpd.prompts.texts import Text
from mpd.training.features import read_features

FEWEST_ROWS, ROWS_PER_CLASS = 300, 16  # read for it; 300 place a share to within about 3 points


def with_novelty(predictor: Predictor, texts: Sequence[Text], targets: np.ndarray) -> Predictor:
    """The familiar texts are a sample of these, whose labels or probabilities are `targets[N, C]`."""
    count = max(FEWEST_ROWS, ROWS_PER_CLASS * targets.shape[1])
    rows = np.random.default_rng(0).permutation(len(texts))[:count]
    features = read_features(predictor.readers, [texts[row] for row in rows], predictor.windows, False)
    return replace(predictor, novelty=Novelty.fit(features, targets[rows], texts))
