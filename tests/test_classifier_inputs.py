"""The forms in which Python programs hold texts and labels, and the mistakes that they make with them."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

from mpd import MPDClassifier, MPDError, Task
from mpd.storage.loading import load_classifier
from mpd.tasks.labels import as_labels, matrix_classes
from mpd.texts import as_texts
from tests import tiny

COLUMNS = [pa.array, lambda rows: pa.chunked_array([rows[:1], rows[1:]]), pl.Series, pd.Series]
TABLES = [pa.table, pa.record_batch, pl.DataFrame, pd.DataFrame]


@pytest.fixture
def untrained(tiny_model):
    return MPDClassifier(model=tiny_model("sentence"), device="cpu")


@pytest.mark.parametrize("column", [*COLUMNS, lambda rows: list(pa.array(rows))])
def test_columns_give_plain_texts_and_labels(column):
    assert repr(as_texts(column(["a", "b"]))) == "['a', 'b']"
    assert as_texts(column([["a", "b"], ["c", "d"]])) == [("a", "b"), ("c", "d")]
    for labels in ["a", "b"], [3, 4], [True, False], [["a"], ["a", "b"], []]:
        assert repr(as_labels(column(labels))) == repr(labels)
    with pytest.raises(MPDError, match="At index 1, the text is missing"):
        as_texts(column(["a", None]))
    with pytest.raises(MPDError, match="At index 1, the label is"):
        as_labels(column(["a", None]))


@pytest.mark.parametrize("table", TABLES)
def test_tables_give_pairs_and_indicator_matrices(table):
    assert as_texts(table({"x": ["a", "c"], "y": ["b", "d"]})) == [("a", "b"), ("c", "d")]
    assert as_texts(table({"x": ["a", "c"]})) == as_labels(table({"x": ["a", "c"]})) == ["a", "c"]
    matrix = table({"y": [1, 0, 1], "x": [0, 0, 1]})
    assert (as_labels(matrix), matrix_classes(matrix)) == ([["y"], [], ["y", "x"]], ["y", "x"])
    with pytest.raises(MPDError, match="the table has 3: id, text, label"):
        as_texts(table({"id": [1], "text": ["a"], "label": ["b"]}))


def test_tensors_give_plain_labels():
    for labels in torch.tensor([2, 0]), list(torch.tensor([2, 0])), torch.tensor([[2], [0]]):
        assert repr(as_labels(labels)) == "[2, 0]"
    assert as_labels(torch.tensor([[1.0, 0, 1], [0, 1, 0]], requires_grad=True)) == [[0, 2], [1]]
    with pytest.raises(MPDError, match="Expected a list of labels"):
        as_labels(torch.tensor(1))


def test_it_trains_on_arrow_texts_and_a_tensor_as_on_lists(untrained):
    texts, labels = tiny.examples(3)[0], [0, 1, 2] * 3
    expected = untrained.fit(texts, labels).predict_proba(texts)
    assert (
        untrained.fit(pa.array(texts), torch.tensor(labels)).predict_proba(pl.Series(texts)) == expected
    ).all()


def test_a_table_that_holds_the_labels_is_not_read_as_pairs(untrained):
    texts, labels = tiny.examples(2)
    frame = pd.DataFrame({"text": texts, "label": labels})
    for table in frame, frame[["label", "text"]]:
        with pytest.raises(MPDError, match="text of each is its own label"):
            untrained.fit(table, frame.label)
    with pytest.raises(MPDError, match="two columns are read as pairs"):
        untrained.fit(frame.assign(label=[0, 1, 2] * 2), [0, 1, 2] * 2)


def test_nan_is_no_class_unless_it_is_named(untrained, tiny_folder):
    texts, labels = tiny.examples(2)
    labels[4] = str(np.nan)
    for method in untrained.fit, MPDClassifier.load(tiny_folder).add_examples:
        with pytest.raises(MPDError, match="At index 4, the label is 'nan', which is a missing value"):
            method(texts, labels)
    assert "nan" in untrained.fit(texts, labels, classes=["nan"]).classes_
    assert untrained.score(texts, labels) > 0.5


def test_a_blank_text_is_an_error_or_on_request_gets_none(tiny_folder):
    classifier, texts = (
        MPDClassifier.load(tiny_folder),
        ["rain storm", None, " ", np.nan, pd.NA, "goal match"],
    )
    with pytest.raises(MPDError, match="At index 1, the text is missing"):
        classifier.predict(texts)
    first, last = classifier.predict([texts[0], texts[-1]])
    expected = [first, None, None, None, None, last]
    assert classifier.predict(texts, skip_blank=True).tolist() == expected
    assert [result["label"] for result in classifier.classify(texts, skip_blank=True)] == expected
    assert classifier.predict([""], skip_blank=True).tolist() == [None]
    with pytest.raises(MPDError, match="of type int"):
        classifier.predict([7], skip_blank=True)


def test_fit_refuses_a_blank_text_or_on_request_leaves_its_row_out(untrained, caplog):
    texts, labels = tiny.examples(3)
    expected = untrained.fit(texts, labels).predict_proba(texts)
    with pytest.raises(MPDError, match="At index 0, the text is empty"):
        untrained.fit(["", *texts], ["food", *labels])
    untrained.fit(["", None, *texts], ["food", None, *labels], skip_blank=True)
    assert (untrained.predict_proba(texts) == expected).all() and "text is blank: 2" in caplog.text


def test_labels_that_differ_in_case_merge_aloud_or_stay_apart(untrained, caplog, tmp_path):
    texts, labels = tiny.examples(4)[0], ["IT", "it", "US"] * 4
    assert list(untrained.fit(texts, labels).classes_) == ["IT", "US"]
    assert "'it' as 'IT'. To keep them apart" in caplog.text
    untrained.set_params(task=Task(exact_labels=True)).fit(texts, labels).save(tmp_path / "apart")
    apart = MPDClassifier.load(tmp_path / "apart").add_examples(tiny.examples(1, seed=1)[0], labels[:3])
    assert apart.predict(texts).tolist() == labels
    assert apart.score(texts, ["IT", "it", "us"] * 4) == pytest.approx(2 / 3)


def test_the_commands_merge_labels_aloud_or_keep_them_apart(mpd, tiny_model, caplog):
    texts, labels = tiny.examples(4)[0], ["IT", "it", "US"] * 4
    tiny.write_rows("codes.jsonl", texts, labels)
    command = "train", "codes.jsonl", "--model", tiny_model("sentence")
    mpd(*command, "--out", "merged")
    assert list(MPDClassifier.load("merged").classes_) == ["IT", "US"]
    assert "'it' as 'IT'. To keep them apart, add --exact-labels" in caplog.text

    mpd(*command, "--exact-labels", "--out", "apart")
    assert json.loads(mpd("eval", "apart", "codes.jsonl", "--json"))["accuracy"] == 1
    tiny.write_rows("more.jsonl", tiny.examples(1, seed=1)[0], labels[:3])
    mpd("add", "apart", "more.jsonl", "--out", "more")
    assert MPDClassifier.load("more").predict(texts).tolist() == labels
    assert "us" in MPDClassifier.load("more").add_examples(["frost"], ["us"]).classes_


def test_a_class_in_quotes_may_hold_a_comma(mpd, tiny_model):
    mpd("train", "--classes", '"Food, drink",Tobacco', "--model", tiny_model("sentence"), "--out", "shop")
    assert list(MPDClassifier.load("shop").classes_) == ["Food, drink", "Tobacco"]


@pytest.mark.parametrize("joined", [False, True])
def test_several_text_columns_are_remembered_and_read_from_the_unlabelled_file(tiny_model, mpd, joined):
    texts, labels = tiny.examples(2)
    pd.DataFrame({"title": "rain", "body": texts, "label": labels}).to_csv("tickets.csv")
    inbox = {"text": ["goal soup"]} if joined else {"title": ["goal"], "body": ["soup"]}
    pd.DataFrame(inbox).to_parquet("inbox.parquet")
    columns = "--text-column", "title", "--text-column", "body"
    mpd(
        "train",
        "tickets.csv",
        *columns,
        "--unlabelled",
        "inbox.parquet",
        "--model",
        tiny_model("sentence"),
        "--out",
        "m",
    )
    model = load_classifier("m")
    assert model.text_columns == ("title", "body")
    assert [text.split() for text in model.first.pool.texts] == [["goal", "soup"]]


def test_two_spellings_of_a_class_keep_both_descriptions(untrained):
    untrained.fit(classes={"food": "bread", "Food": "soup", "sport": "goal"})
    assert untrained._model.first.descriptions == {"food": "bread soup", "sport": "goal"}


def test_a_skipped_row_has_the_keys_of_the_others(tiny_folder):
    blank, scored = MPDClassifier.load(tiny_folder).classify(["", "rain"], max_novelty=0.9, skip_blank=True)
    assert blank.keys() == scored.keys()
