"""Evaluation, against scikit-learn and against counting by hand."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

from mpd import MPDError
from mpd.dataset import Dataset
from mpd.evaluation.labelled import evaluate_model
from mpd.storage.loading import load_classifier
from mpd.storage.saving import save_classifier
from tests import tiny
from tests.storage.test_stored import STORED
from tests.stored_folders import joined, with_limits


@pytest.fixture(scope="module")
def model(tiny_folder):
    return load_classifier(tiny_folder)


def evaluate_classifier(model, texts, labels, *limits):
    return evaluate_model(model, Dataset.labelled(texts, labels), *limits).metrics


def test_figures_are_scikit_learn_s_and_refusals_are_counted_beside_them(model):
    texts, labels = tiny.examples(30, seed=5)
    labels[:9] = labels[1:10]
    scores = model.score(texts, novelty=True)
    guesses, threshold = np.array(scores.labels()), float(np.median(scores.confidence))
    found = evaluate_classifier(model, texts, [f"{label.title()}." for label in labels], threshold, 0.8)
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(labels, guesses))
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(labels, guesses, average="macro"))
    assert found["matthews"] == pytest.approx(metrics.matthews_corrcoef(labels, guesses))
    answered = (scores.confidence >= threshold) & (scores.novelty <= 0.8)
    assert found["answered"] == answered.mean() > 0
    assert found["answered_accuracy"] == (guesses == labels)[answered].mean()

    stored = with_limits(model, threshold=threshold, max_novelty=0.8)
    assert evaluate_classifier(stored, texts, labels) == found
    assert evaluate_classifier(stored, texts, labels, 0, 1)["answered"] == 1
    assert evaluate_classifier(model, texts, labels, 1.0)["answered_accuracy"] is None
    assert "answered" not in evaluate_classifier(model, texts, labels)


def test_a_cascade_says_what_share_each_stage_answered(model):
    texts, labels = tiny.examples(10, seed=5)
    margin = np.sort(model.score(texts).cascade_margin)[10:12].mean()
    stages = evaluate_classifier(joined(model, margin, model), texts, labels)["stages"]
    assert [(stage["stage"], stage["share"]) for stage in stages] == [(1, 19 / 30), (2, 11 / 30)]


def test_the_table_by_class_shows_what_a_stored_threshold_deploys(mpd, model):
    texts, labels = tiny.examples(60, seed=5)
    threshold = float(np.median(model.score(texts).confidence))
    limited = with_limits(model, threshold=threshold)
    given = [label or "refused" for label in limited.score(texts).labels()]
    expected = metrics.precision_recall_fscore_support(labels, given, labels=model.classes, zero_division=0)
    classes = evaluate_classifier(limited, texts, labels)["classes"]
    for name, column in zip(("precision", "recall", "f1", "rows"), expected, strict=True):
        assert [one[name] for one in classes] == pytest.approx(column)
    assert sum(one["refused"] for one in classes) == given.count("refused") == 90
    save_classifier(limited, Path("limited"))
    *_, names, food, _, _ = mpd("eval", "limited", "test.jsonl").splitlines()
    assert "refused" in names and food.split()[1] == f"{expected[1][0]:.3f}"


def test_training_rows_are_left_out_and_counted_even_if_the_rows_are_gone(model, caplog):
    (texts, labels), (own, own_labels) = tiny.examples(20, seed=5), tiny.examples()
    expected = evaluate_classifier(model, texts, labels)
    assert "training_rows" not in expected and not caplog.text
    for one in model, model.without_rows():
        found = evaluate_classifier(
            one, [f" {own[0].upper()}", *texts, own[1]], ["sport", *labels, own_labels[1]]
        )
        assert found == {**expected, "training_rows": 2}
    assert "2 texts are training rows, and are left out" in caplog.text


def test_a_file_of_nothing_but_training_rows_is_measured_with_a_warning(mpd, tiny_folder, caplog):
    found = json.loads(mpd("eval", tiny_folder, "train.jsonl", "--json"))
    assert (found["rows"], found["training_rows"], found["only_training_rows"]) == (24, 24, True)
    assert "Every text here is a training row, so the figures are too high" in caplog.text


def test_an_unreadable_text_counts_as_refused_with_no_limit_set():
    found = evaluate_classifier(
        load_classifier(STORED / "student"), ["rain wind", "😡😡"], ["weather", "food"]
    )
    food = found["classes"][0]
    assert (found["answered"], food["label"], food["recall"], food["refused"]) == (0.5, "food", 0, 1)


def test_the_columns_that_it_was_trained_on_are_read(mpd, model):
    save_classifier(replace(model, text_columns=("title", "body")), Path("joined"))
    Path("rows.csv").write_text("title,body,label\nrain wind,storm frost cloud,weather\n")
    assert json.loads(mpd("eval", "joined", "rows.csv", "--json"))["accuracy"] == 1


def test_rows_that_cannot_be_evaluated_are_named(model):
    with pytest.raises(MPDError, match="2 texts and 1 labels"):
        evaluate_classifier(model, ["rain", "goal"], ["weather"])
    with pytest.raises(MPDError, match="Index 1: the label 'hail'"):
        evaluate_classifier(model, ["rain", "goal"], ["weather", "hail"])
    with pytest.raises(MPDError, match=r"Index 0.*'nan' is not a number"):
        evaluate_classifier(load_classifier(STORED / "regression"), ["rain"], ["nan"])
