"""Which templates are tried."""

import numpy as np
import pytest

from mpd import MPDClassifier
from mpd.tasks.templates import OPINION, REQUEST, TOPIC
from mpd.training import selection
from mpd.training.selection import ModelSelection
from tests import tiny


@pytest.mark.parametrize(("noise", "expected"), [(False, [TOPIC]), (True, [TOPIC, OPINION, REQUEST])])
def test_names_that_work_spare_other_templates_only_if_the_fit_is_good(
    tiny_model, monkeypatch, noise, expected
):
    texts, labels = tiny.examples(24)
    labels = np.random.default_rng(0).permutation(labels).tolist() if noise else labels
    tried, really_open = [], ModelSelection._open

    def watched(self, model, task):
        tried.append(task.templates)
        return really_open(self, model, task)

    monkeypatch.setattr(ModelSelection, "_open", watched)
    monkeypatch.setattr(selection, "_label_words_work", lambda *_: True)  # no names do with random weights
    MPDClassifier(model=tiny_model("roberta"), device="cpu").fit(texts, labels)
    assert tried == expected
