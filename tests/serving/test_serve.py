"""`mpd serve`, as its callers see it. The server is a real process, in which torch can't be imported."""

import gzip
import json
import random
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from benchmarks.serving.servers import mpd_server
from mpd import MPDClassifier
from mpd.cli import main
from mpd.inference.model import Model
from mpd.network.tensors import HEADER
from mpd.serving.client import Client
from mpd.storage.loading import load_classifier
from mpd.storage.rows import is_data_folder
from mpd.storage.saving import save_classifier
from mpd.training.trainer import Trainer
from tests import tiny
from tests.network.test_tensors import damaged
from tests.serving_support import PAIRS, TEXTS, classify, probabilities, tensors, tolerance, triton_http

pytestmark = pytest.mark.slow

MAX_BODY = 300_000
SENTENCES = "my 猫"  # the name of a classifier on a sentence model


@pytest.fixture(scope="module")
def folders(tiny_folder, tiny_pair_folder, tiny_model, tmp_path_factory):
    """Every kind of classifier, by its name."""
    root, (texts, labels) = tmp_path_factory.mktemp("kinds"), tiny.examples()
    numbers = [{"food": 10, "sport": 2, "weather": 1}[label] for label in labels]
    several = [
        [label, "long"] if len(text) > 38 else [label] for text, label in zip(texts, labels, strict=True)
    ]
    made = {
        "numbers": MPDClassifier(model=tiny_model(), passes="separate", windows=3).fit(texts, numbers),
        "several": MPDClassifier(model=tiny_model()).fit(texts, several),
        SENTENCES: MPDClassifier(model=tiny_model("sentence")).fit(texts, [n > 1 for n in numbers]),
    }
    for name, model in made.items():
        model.save(root / name)
    rows = str(tiny.write_rows(tmp_path_factory.mktemp("rows") / "scale.jsonl", texts, numbers))
    flags = (
        "--keep-tuned",
        "--regression",
        "--ensemble",
        "--demonstrations",
        "2",
        "--sentence-model",
        tiny_model("sentence"),
    )
    assert not main(
        ["finetune", rows, "--model", tiny_model(), "--steps", "2", *flags, "--out", str(root / "tuned")]
    )

    masked, sentences = (load_classifier(folder) for folder in (tiny_folder, root / SENTENCES))
    both = Trainer.of(masked).joined(Trainer.of(sentences))
    save_classifier(Model([both.stage()]), root / "both")
    served = {path.name: path for path in root.iterdir() if not is_data_folder(path)}
    return {"topics": tiny_folder, "pairs": tiny_pair_folder} | served


@pytest.fixture(scope="module")
def server(folders, tiny_folder):
    limits = "--max-body", MAX_BODY, "--max-texts", 64, "--max-characters", 20_000
    with mpd_server(*folders.values(), tiny_folder / "encoder", *limits, "--show-examples") as up:
        yield up
        assert up.metric("mpd_requests_total", status="500") == 0, up.log


def as_json(value):
    return json.loads(json.dumps(value))


@pytest.mark.parametrize("name", ["topics", "pairs", "numbers", "several", SENTENCES, "both", "tuned"])
def test_every_route_gives_the_librarys_answers(server, folders, name):
    model, texts = MPDClassifier.load(folders[name]), PAIRS if name == "pairs" else TEXTS
    records = model.classify(texts)
    reply, result = classify(server, texts, model=name), triton_http(server).infer(name, tensors(texts))
    client, most = Client(server.url, name), tolerance(name in (SENTENCES, "both"))
    for found in probabilities(reply), result.as_numpy("probabilities"), client.predict_proba(texts):
        np.testing.assert_allclose(found, model.predict_proba(texts), rtol=0, atol=most)
    for found in reply.json()["results"], client.classify(texts):
        assert [repr((r["label"], r["cut"])) for r in found] == [
            repr((r["label"], r["cut"])) for r in records
        ]
    labels = [label.decode() for (label,) in result.as_numpy("label")]
    parse = str if name in ("topics", "pairs", "both") else json.loads
    assert [parse(label) if label else None for label in labels] == [record["label"] for record in records]
    assert result.as_numpy("cut").tolist() == [[record["cut"]] for record in records]


def test_top_k_thresholds_and_explanations(server, tiny_folder):
    model = MPDClassifier.load(tiny_folder)
    threshold = float(np.median(model.predict_proba(TEXTS).max(axis=1)))
    results = classify(server, TEXTS, model="topics", top_k=2, threshold=threshold).json()["results"]
    assert results == model.classify(TEXTS, threshold, 2)
    assert {result["label"] is None for result in results} == {True, False}
    explained = classify(server, TEXTS, model="topics", explain=True).json()["results"]
    assert explained == as_json(model.explain(TEXTS))
    assert explained[0]["nearest"]


def test_an_unchanged_tritonclient_works(server, tiny_folder):
    client, expected = triton_http(server), MPDClassifier.load(tiny_folder).predict_proba(TEXTS)
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("topics", "1")
    assert not client.is_model_ready("absent") and not client.is_model_ready("topics", "2")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert client.get_model_metadata("pairs")["inputs"] == [
        {"name": name, "datatype": "BYTES", "shape": [-1, 1]} for name in ("text", "text2")
    ]
    assert client.get_model_config("topics")["max_batch_size"] == 64
    assert "topics" in [model["name"] for model in client.get_model_repository_index()]
    for binary, compression in (True, None), (False, None), (True, "gzip"), (True, "deflate"):
        result = client.infer(
            "topics",
            tensors(TEXTS, binary),
            model_version="1",
            outputs=[triton.InferRequestedOutput("probabilities", binary)],
            request_id="r1",
            request_compression_algorithm=compression,
        )
        np.testing.assert_array_equal(result.as_numpy("probabilities"), expected)
        assert result.get_response()["id"] == "r1" and result.as_numpy("label") is None
    with pytest.raises(InferenceServerException, match="takes the inputs"):
        client.infer("pairs", tensors(["one text"]))
    with pytest.raises(InferenceServerException, match="no classification"):
        client.infer("topics", tensors(["a"]), outputs=[triton.InferRequestedOutput("label", class_count=2)])
    bad = triton.InferInput("text", [2, 1], "BYTES").set_data_from_numpy(
        np.array([[b"ok"], [b"\xff"]], object)
    )
    with pytest.raises(InferenceServerException, match="index 1, the text is not valid Unicode"):
        client.infer("topics", [bad])


def test_concurrent_callers_get_their_own_answers(server, folders):
    texts = tiny.examples(40, seed=9)[0]
    asked = [
        (("topics", "several", SENTENCES)[n % 3], "" if n % 10 == 0 else text) for n, text in enumerate(texts)
    ]
    before = server.metric("mpd_batch_rows_sum")
    with ThreadPoolExecutor(24) as pool:
        replies = list(pool.map(lambda one: classify(server, [one[1]], model=one[0]), asked))
    models = {name: MPDClassifier.load(folder) for name, folder in folders.items()}
    for (name, text), reply in zip(asked, replies, strict=True):
        if text:
            expected, most = models[name].predict_proba([text]), tolerance(name == SENTENCES)
            np.testing.assert_allclose(probabilities(reply), expected, rtol=0, atol=most)
        else:
            assert reply.status_code == 422
    assert server.metric("mpd_batch_rows_sum") - before == 108


@pytest.mark.parametrize(
    ("question", "status", "cause"),
    [
        ({"texts": "good"}, 422, "texts: Input should be a valid list"),
        ({"texts": []}, 422, "at least 1"),
        ({"texts": ["a", None]}, 422, "At index 1, expected a text"),
        ({"texts": ["a", " "]}, 422, "At index 1, the text is empty"),
        ({"texts": ["\ud800"]}, 422, "At index 0"),
        ({"texts": [["a", "b"]]}, 422, "Expected single texts"),
        ({"texts": ["a", "b"], "model": "pairs"}, 422, "Expected pairs"),
        ({"texts": ["a"], "topk": 1}, 422, "topk"),
        ({"texts": ["a"], "threshold": float("nan")}, 422, "threshold"),
        ({"texts": ["a"], "model": None}, 422, "This server has: topics, pairs"),
        ({"texts": ["a"], "model": "../absent"}, 404, "no such model"),
        ({"texts": ["a"], "model": "encoder"}, 422, "is an encoder"),
        ({"texts": ["a"] * 65}, 422, "limit of 64"),
        ({"texts": ["a" * 20_001]}, 422, "limit of 20,000"),
        ({"texts": ["a" * MAX_BODY]}, 413, "limit of 300,000"),
    ],
)
def test_a_refusal_names_its_cause(server, question, status, cause):
    body = json.dumps({"model": "topics"} | question)
    reply = server.http.post("/v1/classify", content=body, headers={"Content-Type": "application/json"})
    assert (reply.status_code, cause in reply.json()["error"]) == (status, True), reply.text


def test_the_limits_themselves_are_accepted(server):
    assert len(probabilities(classify(server, ["a"] * 63 + ["a" * 20_000], model="topics"))) == 64


def test_a_body_is_limited_however_it_comes(server):
    route = "/v2/models/topics/infer"
    assert server.http.post(route, content=(b" " * 1000 for _ in range(301))).status_code == 413
    packed = gzip.compress(b" " * 10**7)
    assert server.http.post(route, content=packed, headers={"Content-Encoding": "gzip"}).status_code == 413
    assert server.http.post(route, content=b"{}", headers={"Content-Encoding": "gzip"}).status_code == 400
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), 120) as caller:
        caller.sendall(f"POST {route} HTTP/1.1\r\nHost: x\r\nContent-Length: {10**12}\r\n\r\n".encode())
        assert caller.recv(100).startswith(b"HTTP/1.1 413")  # before any of the body
    nested = server.http.post(
        "/v1/classify", content="[" * 10**5, headers={"Content-Type": "application/json"}
    )
    assert nested.status_code == 400
    broken = server.http.post(
        "/v1/classify", content='{"a": 1,}', headers={"Content-Type": "application/json"}
    )
    assert "not valid JSON, at character" in broken.json()["error"]
    assert "Content-Type" in server.http.post("/v1/classify", data={"texts": "a"}).json()["error"]


def test_metrics_count_and_the_log_holds_no_text(server):
    labels = {"route": "/v1/classify", "model": "topics"}
    before = (
        server.metric("mpd_texts_total", model="topics"),
        server.metric("mpd_request_seconds_count", **labels),
    )
    classify(server, ["SECRET one", "SECRET two"], model="topics")
    classify(server, ["SECRET", 1], model="SECRET")
    classify(server, ["SECRET"], model="SECRET")
    server.http.post("/SECRET?text=SECRET")
    assert server.metric("mpd_texts_total", model="topics") == before[0] + 2
    assert server.metric("mpd_request_seconds_count", **labels) == before[1] + 1
    assert "route=/v1/classify model=topics status=200 texts=2" in server.log
    assert "SECRET" not in server.log + server.http.get("/metrics").text


def test_damaged_tensors_get_an_answer_or_a_refusal(server, tiny_folder):
    rng, statuses = random.Random(1), set()
    prompts = load_classifier(tiny_folder).first.embedder.tokenize(["rain", "goal match"]).prompts[0]
    texts = np.array([[b"rain"], ["naïve 猫".encode()]], object)
    for route, valid in (
        ("/v2/models/pairs/infer", {"text": texts, "text2": texts}),
        ("/v2/models/encoder/infer", vars(prompts)),
        ("/v1/models/encoder/neighbours", {"ids": np.array([5, 6])}),
    ):
        for _ in range(200):
            body, size = damaged(valid, rng)
            statuses.add((route, server.http.post(route, content=body, headers={HEADER: size}).status_code))
    assert sorted(status for _, status in statuses) == [200] * 3 + [422] * 3, server.log[-2000:]


def schemathesis(server, folder, options):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options += f" --checks {checks} --seed 0 --request-timeout 120 --suppress-health-check all"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    run = subprocess.run([*command, *options.split()], cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_schemathesis_finds_nothing_on_any_route(server, tmp_path):
    (tmp_path / "schemathesis.toml").write_text(
        '[parameters]\n"path.name" = "topics"\n'
        '[[operations]]\ninclude-tag = "Encoder"\nparameters = { "path.name" = "encoder" }\n'
    )
    schemathesis(server, tmp_path, "--phases examples,coverage,fuzzing --max-examples 12")
    for route in "/v1/models/{name}/word-rows", "/v2/repository/models/{name}/load":
        assert server.metric("mpd_requests_total", route=route, status="200") > 0


def test_schemathesis_finds_nothing_in_classifying(tiny_folder, tmp_path):
    """With one model, a request need not name it, so that many more get as far as the encoder."""
    with mpd_server(tiny_folder, "--show-examples") as server:
        schemathesis(
            server,
            tmp_path,
            "--include-path /v1/classify --phases fuzzing --max-examples 100 --mode positive",
        )
        assert server.metric("mpd_requests_total", route="/v1/classify", status="200") >= 5


def test_bad_starts_are_explained(server, tiny_folder, tmp_path, capsys):
    (tmp_path / "topics").symlink_to(tiny_folder)
    for arguments, cause in (
        ([tmp_path / "absent"], "does not exist"),
        ([tmp_path], "is not a classifier's folder"),
        ([tiny_folder, tmp_path / "topics"], "would both be named 'topics'"),
        ([tiny_folder, "--max-texts", 0], "--max-texts must be above 0"),
        ([tiny_folder, "--port", server.http.base_url.port], "Choose another --port"),
    ):
        assert main(["serve", *map(str, arguments)]) == 1
        assert cause in capsys.readouterr().err
