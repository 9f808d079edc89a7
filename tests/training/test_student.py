"""The linear fit from which every student starts."""

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit, rel_entr, softmax

from mpd.dataset import Dataset
from mpd.tasks.label_space import LabelSpace
from mpd.training.distillation.student import divergence, fit_to_teacher


@pytest.mark.parametrize("kind", ["single", "multi"])
def test_a_linear_teachers_probabilities_are_recovered(kind):
    rng, space = np.random.default_rng(0), LabelSpace.of(kind, "abc")
    features, offsets = rng.normal(size=(600, 6)).astype(np.float32), rng.normal(size=(600, 3))
    logits = features @ rng.normal(scale=2, size=(6, 3)) + offsets
    rows = Dataset([""] * 600, probabilities=space.probabilities(logits), space=space)
    parts = slice(500), slice(500, None)
    blocks = [[features[part, :2], sparse.csr_array(features[part, 2:])] for part in parts]
    weights = fit_to_teacher(*map(rows.take, parts), blocks, [offsets[part] for part in parts])
    np.testing.assert_allclose(
        space.probabilities(features @ weights + offsets), rows.probabilities, atol=0.02
    )


@pytest.mark.parametrize("kind", ["single", "multi"])
def test_the_divergence_is_scipys(kind):
    logits = np.random.default_rng(0).normal(scale=4, size=(2, 20, 3))
    p, q = softmax(logits, axis=2) if kind == "single" else expit(logits)
    expected = rel_entr(p, q) + (rel_entr(1 - p, 1 - q) if kind == "multi" else 0)
    rows = Dataset([""] * 20, probabilities=p, space=LabelSpace.of(kind, "abc"))
    assert divergence(logits[1], rows) == pytest.approx(expected.sum(axis=1).mean())
