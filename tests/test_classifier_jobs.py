"""MPDClassifier does each command's job, with the command's result."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mpd import MPDClassifier, MPDError
from mpd.tasks.task import load_task
from tests import tiny

TEXTS, LABELS = tiny.examples()
NEW, NEW_LABELS = tiny.examples(60, seed=5)  # the rows of test.jsonl
DEV = tiny.examples(4, seed=3)


@pytest.fixture
def topics(tiny_folder):
    return MPDClassifier.load(tiny_folder)


def assert_same(classifier, folder):
    np.testing.assert_array_equal(
        classifier.predict_proba(NEW), MPDClassifier.load(folder).predict_proba(NEW)
    )


def test_evaluate_check_and_compare(mpd, topics, tiny_folder):
    printed = mpd("eval", tiny_folder, "test.jsonl", "--threshold", 0.6, "--json")
    assert topics.evaluate(NEW, NEW_LABELS, threshold=0.6) == json.loads(printed)
    assert topics.check() == json.loads(mpd("check", tiny_folder, "--json"))
    new = MPDClassifier.load(tiny_folder).add_examples(*DEV)
    new.save("new")
    printed = mpd("compare", tiny_folder, "new", "test.jsonl", "--json")
    assert topics.compare(new, NEW, NEW_LABELS) == json.loads(printed)


def test_calibrate_gives_a_new_classifier_that_refuses_unasked(mpd, topics, tiny_folder):
    careful = topics.calibrate(NEW, NEW_LABELS, accuracy=0.9, max_novelty=0.5)
    mpd("calibrate", tiny_folder, "test.jsonl", "--accuracy", 0.9, "--max-novelty", 0.5, "--out", "careful")
    assert topics.threshold_ is None and careful.threshold_ == MPDClassifier.load("careful").threshold_
    labels = careful.predict(NEW).tolist()
    assert None in labels and labels == topics.predict(NEW, careful.threshold_, 0.5).tolist()
    assert careful.predict(NEW, threshold=0, max_novelty=1).tolist() == topics.predict(NEW).tolist()
    assert careful.score(NEW, NEW_LABELS) == topics.score(NEW, NEW_LABELS)


def test_suggest(mpd, topics, tiny_folder):
    Path("pool.txt").write_text("\n".join(NEW))
    mpd("suggest", tiny_folder, "pool.txt", "--count", 5, "--out", "next.csv")
    assert [NEW[row] for row in topics.suggest(NEW, 5)] == pd.read_csv("next.csv")["text"].tolist()


@pytest.mark.slow
def test_search(mpd, tiny_model):
    tiny.write_rows("dev.jsonl", *DEV)
    flags = "--model", tiny_model(), "--generator", "none", "--templates", 1
    mpd("search", "train.jsonl", "--dev", "dev.jsonl", *flags, "--out", "task.toml")
    classifier = MPDClassifier(model=tiny_model())
    assert classifier.search(TEXTS, LABELS, DEV, generator="none", templates=1) == load_task("task.toml")
    for dev, message in (DEV[0], "dev is a pair"), ((DEV[0], DEV[1][1:]), "12 texts and 11 labels"):
        with pytest.raises(MPDError, match=message):
            classifier.search(TEXTS, LABELS, dev, generator="none")


@pytest.mark.slow
def test_finetune(mpd, tiny_model):
    tiny.write_rows("dev.jsonl", *DEV)
    flags = "--model", tiny_model(), "--steps", 2, "--rate", 0.01, "--keep-tuned"
    mpd("finetune", "train.jsonl", "--dev", "dev.jsonl", *flags, "--out", "tuned")
    tuned = MPDClassifier(model=tiny_model()).finetune(
        TEXTS, LABELS, dev=DEV, steps=2, rate=0.01, keep_tuned=True
    )
    assert_same(pickle.loads(pickle.dumps(tuned)), "tuned")


@pytest.mark.slow
def test_distill(mpd, topics, tiny_folder, tiny_model):
    flags = "--model", "static", "--epochs", 0, "--start-from", tiny_model("sentence"), "--agreement", 0.8
    mpd("distill", tiny_folder, "test.jsonl", *flags, "--out", "small")
    assert_same(topics.distill(NEW, "static", 0.8, epochs=0, start_from=tiny_model("sentence")), "small")
    assert_same(topics, tiny_folder)
