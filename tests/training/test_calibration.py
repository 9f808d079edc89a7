"""Storing a threshold that keeps a promise."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from mpd import MPDError
from mpd.dataset import Dataset
from mpd.evaluation.labelled import evaluate_model
from mpd.storage.loading import load_classifier
from mpd.training.calibration import calibrate
from tests import tiny
from tests.storage.test_stored import STORED


def rows(count, seed):
    """A third of the texts say nothing of their label."""
    texts, labels = tiny.examples(count, seed)
    words = np.random.default_rng(seed).choice(tiny.WORDS.split(), (count, 6))
    return [*map(" ".join, words), *texts[count:]], labels


@pytest.fixture(scope="module")
def model(tiny_folder):
    return load_classifier(tiny_folder)


def test_the_stored_threshold_keeps_its_promise_on_new_texts(mpd, tiny_folder):
    tiny.write_rows("some.jsonl", *rows(120, 1))
    tiny.write_rows("others.jsonl", *rows(200, 2))
    found = json.loads(mpd("calibrate", tiny_folder, "some.jsonl", "--accuracy", 0.9, "--out", "m", "--json"))
    later = json.loads(mpd("eval", "m", "others.jsonl", "--json"))
    assert later["threshold"] == found["threshold"] and later["accuracy"] < 0.9 < later["answered_accuracy"]
    assert later["answered"] == pytest.approx(found["answered"], abs=0.08)


def test_repeats_count_and_training_rows_do_not(model):
    (texts, labels), (taught, their_labels) = rows(100, 1), tiny.examples()
    new, found = calibrate(model, Dataset(texts * 2 + taught, labels * 2 + their_labels), 0.9, 0.9)
    assert found["rows"] == 600 and 250 < found["distinct_rows"] <= 300
    measured = evaluate_model(new, Dataset(texts, labels)).metrics
    assert (measured["max_novelty"], measured["answered"]) == (0.9, found["answered"])
    with pytest.raises(MPDError, match="All of these texts are training rows"):
        calibrate(model, Dataset(taught, their_labels), 0.95)


def test_the_training_rows_serve_when_they_are_enough(mpd, tiny_folder):
    refusal = mpd("calibrate", tiny_folder, "--accuracy", 0.95, "--out", "m", fails=True)
    assert "24 rows are too few" in refusal and "at least 59" in refusal and not Path("m").exists()
    within_reach = re.search(r"can promise --accuracy (0\.\d+)", refusal)[1]
    assert "95% confidence" in mpd("calibrate", tiny_folder, "--accuracy", within_reach, "--out", "m")
    assert load_classifier("m").limits.threshold > 1 / 3


def test_a_regression_takes_a_limit_of_novelty_alone():
    numbers = load_classifier(STORED / "regression")
    assert calibrate(numbers, None, None, max_novelty=0.9)[0].limits.max_novelty == 0.9
    with pytest.raises(MPDError, match="only --max-novelty"):
        calibrate(numbers, None, 0.95)


def test_what_cannot_be_promised_is_refused(model):
    texts, labels = tiny.examples(60, seed=1)
    with pytest.raises(MPDError, match="even the surest answers"):
        calibrate(model, Dataset(texts, sorted(labels)), 0.95)
    for accuracy in 95, 1, 0, "0.9", float("nan"):
        with pytest.raises(MPDError, match="above 0 and below 1"):
            calibrate(model, None, accuracy)
    with pytest.raises(MPDError, match="Give a file of labelled rows"):
        calibrate(load_classifier(STORED / "student"), None, 0.95)
