"""What the training rows alone say of a classifier."""

import json

import pytest

from mpd import MPDError
from mpd.dataset import Dataset
from mpd.evaluation.labelled import evaluate_model
from mpd.storage.loading import load_classifier
from mpd.training.checking import check
from mpd.training.settings import Settings
from mpd.training.train import train
from tests import tiny
from tests.storage.test_stored import STORED


@pytest.fixture(scope="module")
def taught(tiny_model):
    def taught(texts, labels, model="sentence", **settings):
        return train(Dataset(texts, labels), Settings(model=tiny_model(model), device="cpu", **settings))

    return taught


@pytest.mark.parametrize("shots", [1, 2, 12])
def test_the_interval_holds_the_accuracy_on_new_texts(taught, shots):
    model = taught(*tiny.examples(shots))
    found, true = check(model), evaluate_model(model, Dataset(*tiny.examples(60, seed=5))).metrics["accuracy"]
    low, high = found["interval"]
    assert low <= true <= high and low <= found["accuracy"] <= high
    assert (high - low < 0.3) == (shots == 12) == (not found["notes"])
    assert all(one["needs_rows"] == (shots < 12) for one in found["classes"])
    assert shots > 1 or not found["suspects"]


@pytest.mark.parametrize("settings", [{}, {"model": "roberta", "recipe": "paper"}])
def test_wrong_labels_lead_the_suspects(taught, settings):
    texts, labels = tiny.examples(16)
    labels[0], labels[4] = "weather", "food"
    first = check(taught(texts, labels, **settings))["suspects"][:4]
    found = {(one["text"], one["label"], one["suggested"]) for one in first}
    assert found >= {(texts[0], "weather", "food"), (texts[4], "food", "sport")}


def test_one_topic_under_two_names_is_an_overlap_and_repeats_do_not_hide_it(taught):
    texts, labels = tiny.examples(20)
    labels = ["meals" if row % 6 == 0 else label for row, label in enumerate(labels)]
    found = check(taught(texts * 3, labels * 3))
    assert found["overlaps"][0]["classes"] == ["food", "meals"]
    assert found["rows"] == 60 and found["accuracy"] < 0.93


def test_the_command_on_every_kind_of_folder(mpd):
    assert "Expected accuracy" in mpd("check", STORED / "plain")
    assert "Expected error" in mpd("check", STORED / "regression")
    found = json.loads(mpd("check", STORED / "multi-label", "--json"))
    assert found["interval"][0] < found["accuracy"] <= found["interval"][1] and found["micro_f1"] > 0.6
    for kind in "zero-shot", "student", "tuned":
        with pytest.raises(MPDError, match="with mpd eval"):
            check(load_classifier(STORED / kind))
