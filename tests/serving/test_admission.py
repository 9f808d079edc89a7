"""Overload and abandoned requests: every step of a request counts, and none outlives its caller."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.serving.servers import wait_until
from mpd.inference.embedder import Embedder
from mpd.inference.scores import Scores
from mpd.inference.stage import Stage
from mpd.serving.server.admission import Backlog, CostEstimate, HttpError
from tests.serving_support import Held, classify, in_process, post, slow_texts


def test_a_small_request_waits_for_one_turn_of_a_large_one():
    backlog = Backlog(max_wait=5)
    with backlog.admit(100, turns=50) as large:
        assert (backlog.expected_wait(1), backlog.expected_wait(1000)) == (2, 100)
        with backlog.admit(0.5, turns=1):
            assert backlog.expected_wait(1) == 2.5
        with pytest.raises(HttpError, match=r"would wait 6\.0 s"):
            backlog.admit(6, turns=3)
        large.release(96)
        with backlog.admit(6, turns=3):
            assert backlog.seconds == 10
    assert (backlog.seconds, backlog.reservations) == (0, set())


def test_a_cost_estimate_ignores_a_stall_and_follows_a_change():
    cost = CostEstimate()
    for seconds in [2] * 20 + [1000]:
        cost.record(seconds, 4)
    assert cost.seconds == 0.5
    for _ in range(8):
        cost.record(12, 4)
    assert cost.seconds == 3


@pytest.mark.parametrize("step", ["tokenising", "head", "reply"])
@pytest.mark.slow
def test_every_step_counts_towards_the_wait(tiny_folder, monkeypatch, step):
    """The step is made slow, as a head of 2,000 classes is, while the encoder stays as quick as it was."""
    owner, name = {
        "tokenising": (Embedder, "tokenize"),
        "head": (Stage, "score_features"),
        "reply": (Scores, "records"),
    }[step]
    real, texts = getattr(owner, name), ["rain"]
    monkeypatch.setattr("mpd.serving.server.admission._TIMINGS", 1)
    monkeypatch.setattr("mpd.serving.server.json_routes._writing", CostEstimate())
    with in_process({"topics": tiny_folder}, max_wait=0.4) as server, ThreadPoolExecutor(1) as pool:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, lambda *arguments: time.sleep(0.5) or real(*arguments))
            assert classify(server, texts).status_code == 200
        held = Held(monkeypatch, server.registry.models["topics"].encoders[0], "encode")
        first = pool.submit(classify, server, texts)
        wait_until(lambda: held.calls)
        with server.connect() as second:
            second.sendall(post({"texts": texts}))
            second.settimeout(20)
            try:
                assert second.recv(12) == b"HTTP/1.1 429"
            finally:
                held.go.set()
        assert first.result().status_code == classify(server, texts).status_code == 200


def test_an_abandoned_request_is_tokenised_no_further(tiny_folder, monkeypatch):
    with in_process({"left": tiny_folder}) as server:
        held, texts = Held(monkeypatch, Embedder, "tokenize"), slow_texts(400)
        with server.connect() as caller:
            caller.sendall(post({"texts": texts}))
            wait_until(lambda: held.calls)
        try:
            wait_until(lambda: server.metric("mpd_requests_total", model="left", status="499") == 1, 30)
        finally:
            held.go.set()
        assert classify(server, ["rain"]).status_code == 200
        assert not server.registry.models["left"].workers.backlog.reservations
    (_, first), (_, second) = held.calls
    assert len(first) < len(texts) / 10 and second == ["rain"]
