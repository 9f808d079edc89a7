"""A text with several fields gets the same answer from a file, Python and the server."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

from mpd import MPDClassifier, MPDError
from mpd.storage.loading import load_classifier
from tests import tiny
from tests.serving_support import classify, in_process

RECORDS = [
    {"body": "rain storm", "title": "goal", "id": 7},
    {"title": None, "body": "soup"},
    {"title": "wind"},
]
JOINED = ["goal\nrain storm", "soup", "wind"]


def tickets():
    texts, labels = tiny.examples()
    return [dict(zip(("title", "body"), text.split(" ", 1), strict=True)) for text in texts], labels


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("records") / "tickets"
    MPDClassifier(model=tiny_model("sentence")).fit(*tickets()).save(folder)
    return folder


def test_python_trains_as_the_command_does(mpd, tiny_model, folder):
    pd.DataFrame(tickets()[0]).assign(label=tickets()[1]).to_csv("tickets.csv", index=False)
    columns = "--text-column", "title", "--text-column", "body"
    mpd("train", "tickets.csv", *columns, "--model", tiny_model("sentence"), "--out", "m")
    ours, theirs = load_classifier(folder), load_classifier("m")
    assert (ours.text_columns, ours.kept_texts) == (theirs.text_columns, theirs.kept_texts)
    mpd("score", folder, "tickets.csv", "--out", "scored.jsonl")
    scored = [json.loads(line)["prediction"] for line in Path("scored.jsonl").read_text().splitlines()]
    assert scored == MPDClassifier.load("m").predict(tickets()[0]).tolist()


@pytest.mark.parametrize("form", [list, iter, pd.DataFrame, pl.DataFrame, pd.Series])
def test_records_are_read_as_their_joined_fields(folder, form):
    classifier = MPDClassifier.load(folder)
    assert classifier.classify(form(RECORDS)) == classifier.classify(JOINED)


def test_the_server_takes_records(folder, tiny_folder):
    with in_process({"tickets": folder, "plain": tiny_folder}) as server:
        replies = [classify(server, texts, model="tickets").json()["results"] for texts in (RECORDS, JOINED)]
        assert replies[0] == replies[1]
        assert "several text fields" in classify(server, RECORDS, model="plain").json()["error"]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"Title": "goal", "body": "rain"}], "no field 'title'"),
        ([{"title": 7, "body": "rain"}], "'title' is of type int"),
        ([{"title": " ", "body": None}], "At index 0, the text is"),
        (pd.DataFrame({"subject": ["goal"], "body": ["rain"]}), "needs the columns title, body"),
    ],
)
def test_a_bad_record_is_named(folder, rows, cause):
    with pytest.raises(MPDError, match=cause):
        MPDClassifier.load(folder).predict(rows)


def test_a_field_that_holds_the_label_is_refused(tiny_model):
    records, labels = tickets()
    whole = [{**record, "team": label} for record, label in zip(records, labels, strict=True)]
    with pytest.raises(MPDError, match="'team' holds each record's label"):
        MPDClassifier(model=tiny_model("sentence")).fit(whole, labels)


@pytest.mark.parametrize("form", [pd.Series, pl.Series, np.array])
def test_a_column_of_records_trains_as_a_list_does(tiny_model, folder, form):
    records, labels = tickets()
    fitted = MPDClassifier(model=tiny_model("sentence")).fit(form(records), labels)
    assert fitted.classify(RECORDS) == MPDClassifier.load(folder).classify(RECORDS)


def test_pandas_missing_value_is_an_empty_field(tiny_model):
    (first, *others), labels = tickets()
    fitted = MPDClassifier(model=tiny_model("sentence")).fit([first | {"title": pd.NA}, *others], labels)
    assert fitted._model.kept_texts[0] == first["body"]
