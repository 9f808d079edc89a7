"""Pruning a student's feed-forward layers."""

import json

import numpy as np
import pytest
import torch
import transformers
from sklearn.linear_model import Ridge

from mpd.storage.loading import load_classifier
from mpd.storage.saving import save_classifier
from mpd.training.distillation import DistillOptions, pruning
from mpd.training.distillation.distill import pruned_student, small_student
from mpd.training.distillation.pool import label_pool
from mpd.training.distillation.student import fidelity
from mpd.training.distillation.teacher import ModelTeacher
from tests import tiny


@pytest.mark.parametrize("seed", range(5))
def test_the_kept_neurons_stand_in_for_all_as_ridge_regression_would(seed):
    torch.manual_seed(seed)
    up, down, rows = torch.nn.Linear(6, 24), torch.nn.Linear(24, 6), torch.randn(20, 15, 6)
    present, gradients = torch.rand(20, 15) < 0.8, torch.randn(20, 15, 24)
    gradients[..., 8:] *= 0.001
    seen = pruning.Activations(torch.zeros(24), torch.zeros(24), torch.zeros(24, 24))
    with torch.no_grad():
        values = torch.nn.functional.gelu(up(rows))
        seen.add(values, gradients, present)
        kept, whole = values[present][:, :8].numpy(), down(values)[present].numpy()
        pruning.keep_neurons(up, down, seen, 8)
        found = down(torch.nn.functional.gelu(up(rows)))[present].numpy()
    ridge = Ridge(pruning.RIDGE * kept.var(axis=0).mean() * len(kept)).fit(kept, whole)
    np.testing.assert_allclose(found, ridge.predict(kept), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sentence", "roberta", "distilbert"])
def test_a_pruned_student_is_smaller_and_still_follows_its_teacher(tiny_folder, tiny_model, tmp_path, kind):
    teacher, model = ModelTeacher(load_classifier(tiny_folder, "cpu")), tiny_model(kind)
    options = DistillOptions(device="cpu", precision="fp32")
    splits = label_pool(teacher, tiny.examples(80, seed=5)[0], options)
    small = small_student(teacher, model, splits, options, tmp_path)
    save_classifier(pruned_student(teacher, model, small, splits, options, tmp_path), tmp_path / "pruned")
    pruned = load_classifier(tmp_path / "pruned", "cpu")

    assert fidelity(pruned, splits.test)["agreement"] >= fidelity(small, splits.test)["agreement"] - 0.1
    sizes = [
        transformers.AutoModel.from_pretrained(one).num_parameters()
        for one in (model, pruned.first.checkpoints[0])
    ]
    assert sizes[0] - sizes[1] == 3 * (128 - 21) * (2 * 64 + 1)  # layers, neurons, and a neuron's weights
    assert "students" not in json.dumps(pruned.first.summary()["models"])  # the cache's path
