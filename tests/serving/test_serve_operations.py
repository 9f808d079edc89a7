"""`mpd serve` in operation: starting, keys, overload, reloading and stopping."""

import http.client
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import numpy as np
import pytest
from fastapi.testclient import TestClient

from benchmarks.serving.servers import mpd_server, wait_until
from mpd import MPDClassifier
from mpd.network.calls import ServerError
from mpd.serving.client import Client
from mpd.serving.server.admission import ServerLimits
from mpd.serving.server.app import App
from mpd.serving.server.registry import LoadOptions, ModelRegistry
from tests import tiny
from tests.serving_support import TEXTS, classify, probabilities, slow_texts, triton_http

pytestmark = pytest.mark.slow


def send_without_waiting(server, texts):
    connection = http.client.HTTPConnection("127.0.0.1", server.http.base_url.port, timeout=180)
    connection.request(
        "POST", "/v1/classify", json.dumps({"texts": texts}), {"Content-Type": "application/json"}
    )
    return closing(connection)


def test_live_before_ready_and_one_encoder_for_all(tiny_folder, tiny_pair_folder):
    registry = ModelRegistry(
        {"topics": tiny_folder, "pairs": tiny_pair_folder}, LoadOptions(), ServerLimits()
    )
    with closing(registry):
        web = TestClient(App(registry, None))
        assert web.get("/v2/health/live").status_code == 200
        assert web.get("/v2/health/ready").status_code == 503
        reply = web.post("/v1/classify", json={"model": "topics", "texts": ["rain"]})
        assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
        registry.load("topics"), registry.load("pairs")
        assert len({id(encoder) for model in registry.models.values() for encoder in model.encoders}) == 1


def test_a_broken_folder_stops_the_start(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "broken")
    (folder / "encoder" / "weights.safetensors").write_bytes(b"")
    command = [sys.executable, "-m", "mpd", "serve", folder, "--port", "0"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert run.returncode == 1 and run.stdout == ""
    assert run.stderr.startswith(f"mpd: {folder}/encoder/weights.safetensors is damaged")


def test_the_key_guards_all_but_health_and_docs(tiny_folder, monkeypatch):
    with mpd_server(tiny_folder, env={"MPD_API_KEY": "sesame\n"}) as server:
        for path in "/", "/docs", "/openapi.json", "/v2/health/live", "/v2/health/ready":
            assert server.http.get(path).status_code == 200
        for path, methods in server.http.get("/openapi.json").json()["paths"].items():
            for method in methods if "health" not in path and path != "/ping" else ():
                for key in b"", b"Bearer sesam", b"sesame", b"Bearer \xff":
                    reply = server.http.request(
                        method, path.format(name="topics"), headers={"Authorization": key}
                    )
                    assert reply.status_code == 401
        with pytest.raises(ServerError, match="wants its API key"):
            Client(server.url, "topics")
        assert len(Client(server.url, "topics", api_key="sesame").predict(TEXTS)) == len(TEXTS)
        monkeypatch.setenv("MPD_API_KEY", "sesame")
        assert Client(server.url, "topics").classes == ["food", "sport", "weather"]
        server.http.headers["Authorization"] = "Bearer sesame"
        (result,) = classify(server, ["rain"], explain=True).json()["results"]
        assert result["classes"] and result["nearest"] == []  # training rows are shown only on request
        assert "sesam" not in server.log


@pytest.mark.parametrize("limit", [("--max-queue", 3), ("--max-wait", 0.001)])
def test_overload_is_refused_and_the_rest_answered_rightly(tiny_folder, limit):
    requests = [slow_texts(3, seed) for seed in range(32)]
    with mpd_server(tiny_folder, *limit) as server, ThreadPoolExecutor(32) as pool:
        futures = [pool.submit(classify, server, texts) for texts in requests]
        assert server.is_ready()
        replies = [future.result() for future in futures]
        wait_until(lambda: server.metric("mpd_requests_in_progress") == 0)
    assert {reply.status_code for reply in replies} == {200, 429}
    model = MPDClassifier.load(tiny_folder)
    for texts, reply in zip(requests, replies, strict=True):
        if reply.status_code == 200:
            np.testing.assert_array_equal(probabilities(reply), model.predict_proba(texts))
        else:
            assert reply.headers["Retry-After"] == "1" and "busy" in reply.json()["error"]


def test_small_overtakes_large_abandoned_is_dropped_and_sigterm_drains(tiny_folder):
    with mpd_server(tiny_folder) as server:
        warm = server.metric("mpd_batch_rows_sum")
        with send_without_waiting(server, slow_texts(1000)):
            wait_until(lambda: server.metric("mpd_batch_rows_sum") > warm)
            assert classify(server, ["rain"]).status_code == 200
            assert server.metric("mpd_requests_in_progress") == 1
        wait_until(lambda: server.metric("mpd_requests_total", status="499") == 1)
        assert classify(server, slow_texts(4)).status_code == 200  # these would take turns with it
        done = server.metric("mpd_batch_rows_sum")
        assert classify(server, slow_texts(4)).status_code == 200
        assert server.metric("mpd_batch_rows_sum") == done + 4 < warm + 1000

        with send_without_waiting(server, slow_texts(100)) as connection:
            wait_until(lambda: server.metric("mpd_batch_rows_sum") > done + 4)
            server.process.terminate()
            assert len(json.load(connection.getresponse())["results"]) == 100
        assert server.process.wait(120) == 0
        with pytest.raises(httpx.TransportError):
            classify(server, ["rain"])


def test_reloading_fails_no_request(tiny_folder, tiny_model, tmp_path):
    folder, (texts, labels) = shutil.copytree(tiny_folder, tmp_path / "topics"), tiny.examples()
    old = MPDClassifier.load(tiny_folder)
    new = MPDClassifier(model=tiny_model("bert")).fit(texts, [label == "food" for label in labels])
    answers = [json.loads(json.dumps(model.classify(TEXTS[:2]))) for model in (old, new)]
    seen, stop = [], threading.Event()

    def call():
        while not stop.wait(0.01):
            seen.append(answers.index(classify(server, TEXTS[:2]).json()["results"]))

    def reloads(outcome):
        return server.metric("mpd_reloads_total", outcome=outcome)

    with mpd_server(folder, "--watch", 0.1) as server, ThreadPoolExecutor(3) as pool:
        client, callers = Client(server.url, "topics"), [pool.submit(call) for _ in range(3)]
        try:
            wait_until(lambda: seen)
            new.save(folder, overwrite=True)
            wait_until(lambda: reloads("ok") == 1 and seen[-1] == 1)
            assert client.classify(TEXTS) == new.classify(TEXTS)  # it notices the new classes

            os.truncate(folder / "encoder" / "weights.safetensors", 100)  # in place, as a `cp` does
            wait_until(lambda: reloads("failed"))
            reply = server.http.post("/v2/repository/models/topics/load")
            assert (
                reply.status_code == 422 and f"{folder}/encoder/weights.safetensors is damaged" in reply.text
            )
            shutil.rmtree(folder)
            assert server.http.post("/v2/repository/models/topics/load").status_code == 422
            assert server.is_ready() and classify(server, TEXTS[:2]).json()["results"] == answers[1]

            shutil.copytree(tiny_folder, folder)
            triton_http(server).load_model("topics")
            assert classify(server, TEXTS[:2]).json()["results"] == answers[0]
        finally:
            stop.set()
        assert [caller.result() for caller in callers] == [None] * 3
        assert "old version is still serving" in server.log
        assert server.metric("mpd_model_info") == 1
