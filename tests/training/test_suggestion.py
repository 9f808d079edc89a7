"""Choosing the texts to label, and the file that holds them."""

import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mpd import MPDError
from mpd.storage.loading import load_classifier
from mpd.training.suggestion import choose, suggest
from tests import tiny
from tests.storage.test_stored import KINDS, STORED
from tests.stored_folders import joined


def test_choices_are_unsure_typical_and_unlike_each_other():
    # Five groups of 40 texts, of which the last two are sure. Then come ten strays, the least sure of all.
    rng, groups = np.random.default_rng(0), np.arange(200) // 40
    vectors = np.vstack([np.eye(64)[groups] + 0.05 * rng.normal(size=(200, 64)), np.eye(64)[10:20]])
    top = np.append(np.where(groups < 3, 0.55, 0.99), [0.5] * 10)
    margins = 2 * top - 1
    assert sorted(row // 40 for row in choose(vectors, margins, 3)) == [0, 1, 2]
    taught = np.eye(64)[:1]
    assert sorted(row // 40 for row in choose(vectors, margins, 2, taught)) == [1, 2]
    assert sorted(choose(vectors, margins, 999)) == list(range(210))


@pytest.mark.parametrize("kind", [*KINDS, "cascade"])
def test_any_classifier_suggests_each_new_text_once(kind):
    model = load_classifier(STORED / ("plain" if kind == "cascade" else kind))
    if kind == "cascade":
        model = joined(load_classifier(STORED / "student"), 0.5, model)
    new, rows = tiny.examples(4, seed=5)[0], model.stages[-1].examples
    known = rows.texts[:3] if rows and rows.labels else []
    texts = [*new, *known, *(f" {text.upper()}" for text in new)]
    assert sorted(suggest(model, texts, 50)) == list(range(12))


def test_a_classifier_without_its_rows_suggests_no_training_row(tiny_folder):
    model, new = load_classifier(tiny_folder), tiny.examples(4, seed=5)[0]
    texts = [*model.first.examples.texts, *new]
    assert sorted(texts[index] for index in suggest(model.without_rows(), texts, 50)) == sorted(new)
    # Training rows take no place in a small sample either.
    sampled = {texts[index] for index in suggest(model.without_rows(), texts, 2, sample=2)}
    assert sampled == {new[index] for index in suggest(model, new, 2, sample=2)}


def test_a_large_pool_is_sampled_alike_in_any_order(tiny_folder):
    model, texts = load_classifier(tiny_folder), list(dict.fromkeys(tiny.examples(400, seed=5)[0]))
    chosen = suggest(model, texts, 20, sample=20)
    backwards = suggest(model, texts[::-1], 20, sample=20)
    assert set(chosen) == {len(texts) - 1 - index for index in backwards} and np.ptp(chosen) > 800
    for count in 0, 2.5, 10**6:
        with pytest.raises(MPDError, match="The count is a whole number"):
            suggest(model, texts, count)


@pytest.mark.parametrize("form", ["csv", "tsv", "jsonl", "jsonl.gz", "parquet", "xlsx"])
def test_the_file_has_the_input_s_rows_and_an_empty_label(mpd, tiny_folder, form):
    texts = ["", *tiny.examples(10, seed=5)[0]]
    pool = pd.DataFrame({"id": range(31), "text": texts, "Label": "old"})
    pool.to_parquet("pool.parquet")
    mpd("suggest", tiny_folder, "pool.parquet", "--count", 6, "--out", name := f"next.{form}")
    if "json" in form:
        table = pd.read_json(name, lines=True)
    else:
        table = {"parquet": pd.read_parquet, "xlsx": pd.read_excel, "tsv": pd.read_table}.get(
            form, pd.read_csv
        )(name)
    assert list(table) == ["id", "text", "label", "prediction", "confidence"] and table.label.isna().all()
    model = load_classifier(tiny_folder)
    assert list(table.id) == [1 + index for index in suggest(model, texts[1:], 6)]
    assert list(table.text) == [texts[row] for row in table.id]
    assert list(table.prediction) == model.score(list(table.text)).labels()
    assert "may hold labels" in mpd("suggest", tiny_folder, "pool.parquet", "--out", name, fails=True)


def test_the_filled_in_file_goes_into_add_and_is_not_suggested_again(mpd, tiny_folder):
    mpd("suggest", tiny_folder, "test.jsonl", "--count", 8, "--out", "next.csv")
    with Path("next.csv").open(encoding="utf-8-sig") as file:
        rows = [{**row, "label": row["prediction"]} for row in csv.DictReader(file)]
    pd.DataFrame(rows).to_csv("next.csv", index=False)
    mpd("add", tiny_folder, "next.csv", "--out", "m")
    assert json.loads(mpd("check", "m", "--json"))["rows"] == 32
    mpd("suggest", "m", "test.jsonl", "--count", 500, "--out", "rest.jsonl")
    rest = {json.loads(line)["text"] for line in Path("rest.jsonl").read_text().splitlines()}
    assert len(rest) == 172 and not rest & {row["text"] for row in rows}
