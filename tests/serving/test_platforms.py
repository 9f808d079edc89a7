"""The routes of text-embeddings-inference and SageMaker, and what the client knows of a served model."""

import argparse
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from huggingface_hub import InferenceClient

from benchmarks.scoring import write_table
from mpd.cli import serve
from mpd.errors import MPDError
from mpd.serving.batch.local import score_to_file
from mpd.serving.batch.request import Request
from mpd.serving.client import Client
from mpd.storage.loading import load_classifier
from mpd.storage.saving import save_classifier
from mpd.tasks.label_space import LabelSpace, softmax
from tests import tiny
from tests.serving_support import classify, in_process
from tests.stored_folders import FORMAT_1, with_head, with_limits, with_stage

pytestmark = pytest.mark.slow

TEXTS = tiny.examples(2, seed=5)[0]
KEY = {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def model(tiny_folder):
    return load_classifier(tiny_folder)


@pytest.fixture(scope="module")
def server(tiny_folder):
    with in_process({"topics": tiny_folder}, key="sesame") as up:
        up.http.headers.update(KEY)
        yield up


@pytest.fixture(scope="module")
def several(model, tiny_pair_folder, tmp_path_factory):
    root, scores = tmp_path_factory.mktemp("platforms"), model.score(TEXTS)
    paths = LabelSpace.of("single", ["all > food", "all > sport", "all > weather"], hierarchy=True)
    tree = with_stage(
        with_head(model, space=paths), task=replace(model.first.task, hierarchy=True), examples=None
    )
    variants = {
        "unsure": with_limits(model, threshold=float(np.median(scores.confidence))),
        "eager": with_limits(model, class_thresholds=[(2, 0.0)]),
        "tree": with_limits(tree, threshold=float(np.median(scores.confidence))),
        "records": replace(model, text_columns=("title", "body")),
        "logged": with_stage(model, min_margin=float(np.median(scores.cascade_margin))),
    }
    for name, variant in variants.items():
        save_classifier(variant, root / name)
    others = {"pairs": tiny_pair_folder, "number": FORMAT_1 / "regression"}
    with in_process({name: root / name for name in variants} | others) as up:
        yield up


def ranked(model, text):
    return list(model.score([text]).records(top_k=3)[0]["probabilities"].items())


def pairs_of(predictions):
    return [(one["label"], one["score"]) for one in predictions]


@pytest.mark.parametrize("path", ["", "/predict", "/v1/models/topics/predict", "/invocations"])
def test_hugging_faces_client_works_unchanged(server, model, path):
    client = InferenceClient(str(server.http.base_url).rstrip("/") + path, token="sesame")
    found = client.text_classification(TEXTS[0])
    assert [(one.label, one.score) for one in found] == ranked(model, TEXTS[0])
    assert client.text_classification(TEXTS[0], top_k=2, function_to_apply="softmax") == found[:2]
    with pytest.raises(Exception, match="the text is empty"):
        client.text_classification(" ")


def test_the_shapes_are_those_of_text_embeddings_inference(server, model):
    def predict(inputs, **more):
        return server.http.post("/predict", json={"inputs": inputs, **more})

    assert (
        pairs_of(predict(TEXTS[0]).json()) == pairs_of(predict(TEXTS[:1]).json()) == ranked(model, TEXTS[0])
    )
    batch = predict([[text] for text in TEXTS]).json()
    assert list(map(pairs_of, batch)) == [ranked(model, text) for text in TEXTS]
    logits = np.array([one["score"] for one in predict(TEXTS[0], raw_scores=True).json()])
    np.testing.assert_allclose(softmax(logits), [one["score"] for one in batch[0]], rtol=1e-5)
    assert predict("😀").json() == []
    assert predict("storm " * 3000).json()[0]["cut"] is True
    assert predict("storm " * 3000, truncate=False).status_code == 413
    for bad in TEXTS[:2], TEXTS[:3], [], [[]], [TEXTS[:2]], 7, [["a"], "b"]:
        assert predict(bad).status_code == 422
    assert '[["first"], ["second"]]' in predict(TEXTS[:2]).json()["error"]


def test_limits_pairs_and_numbers_come_through(several, model, tiny_pair_folder):
    def predict(name, inputs):
        return several.http.post(f"/v1/models/{name}/predict", json={"inputs": inputs}).json()

    for name in "unsure", "eager", "logged", "tree":
        expected = [result["label"] for result in classify(several, TEXTS, model=name).json()["results"]]
        found = predict(name, [[text] for text in TEXTS])
        assert [classes[0]["label"] if classes else None for classes in found] == expected
        assert expected != model.score(TEXTS).labels()
    assert pairs_of(predict("pairs", TEXTS[:2])) == ranked(
        load_classifier(tiny_pair_folder), tuple(TEXTS[:2])
    )
    (number,) = classify(several, TEXTS[:1], model="number").json()["results"]
    assert pairs_of(predict("number", TEXTS[0])) == [("value", number["label"])]


def test_sagemakers_routes_and_the_key(server):
    assert server.http.post("/invocations", json={"texts": TEXTS}).json() == classify(server, TEXTS).json()
    no_key = {"Authorization": ""}
    assert server.http.get("/ping", headers=no_key).status_code == 200
    for path in "/", "/predict", "/invocations":
        assert server.http.post(path, json={"inputs": "rain"}, headers=no_key).status_code == 401


@pytest.mark.parametrize(
    ("given", "folders", "port"), [("serve", ["/opt/ml/model"], 8080), ("/a /b", ["/a", "/b"], 8000)]
)
def test_the_images_entry_point_takes_sagemakers_word(tmp_path, given, folders, port):
    (tmp_path / "mpd").write_text('#!/bin/sh\necho "$@"')
    (tmp_path / "mpd").chmod(0o755)
    script, path = Path(__file__).parents[2] / "docker" / "entrypoint.sh", f"{tmp_path}:{os.environ['PATH']}"
    words = subprocess.check_output(["sh", script, *given.split()], env={"PATH": path}, text=True).split()
    serve.add_parser((parser := argparse.ArgumentParser()).add_subparsers())
    args = parser.parse_args(words)
    assert (args.folders, args.port, args.host) == (folders, port, "0.0.0.0")


def test_the_client_takes_records(several, model):
    client, record = Client(str(several.http.base_url), "records"), {"body": "soup", "title": "rain", "id": 1}
    assert client.classify([record]) == model.score(["rain\nsoup"]).records()
    assert several.http.get("/v1/models/records").json()["text_columns"] == ["title", "body"]
    with pytest.raises(MPDError, match="top_k"):
        client.classify([None], top_k=0)  # before any text is looked at


def test_a_parent_in_a_hierarchy_comes_through_the_client_and_score(several, tmp_path):
    tree = several.registry.models["tree"].model
    expected = tree.score(TEXTS).records()
    assert "all" in [record["label"] for record in expected]
    assert Client(str(several.http.base_url), "tree").classify(TEXTS) == expected
    source = write_table(TEXTS, tmp_path / "in.csv")
    score_to_file(tree, Request(source=str(source), out=str(tmp_path / "out.parquet")))
    found = pq.read_table(tmp_path / "out.parquet", columns=["prediction", "confidence"]).to_pylist()
    assert [tuple(row.values()) for row in found] == [(one["label"], one["confidence"]) for one in expected]


def test_a_text_that_is_left_to_the_callers_llm_has_no_label(several):
    before = several.metric("mpd_refused_total", reason="handed_on")
    labels = Client(str(several.http.base_url), "logged").predict(TEXTS)
    assert labels == several.registry.models["logged"].model.score(TEXTS).labels()
    assert several.metric("mpd_refused_total", reason="handed_on") - before == labels.count(None) > 0
