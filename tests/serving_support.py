"""Shared by the tests of the servers."""

import http.client
import json
import os
import random
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import httpx
import numpy as np
import pytest
import tritonclient.http

from benchmarks.serving.servers import Server
from mpd.serving.contract import HostedOptions
from mpd.serving.server.admission import ServerLimits
from mpd.serving.server.app import App
from mpd.serving.server.audit import AuditOptions
from mpd.serving.server.registry import LoadOptions, ModelRegistry
from mpd.serving.server.running import listen, web_server
from mpd.storage.loading import load_classifier
from mpd.training.distillation import DistillOptions
from mpd.training.distillation.distill import distill
from tests import tiny

AWKWARD = ["naïve 猫", "rain\0", "\0", "<mask> </s> [MASK] {text}", " spaced \n", "😀", "storm " * 3000]
TEXTS = [*tiny.examples(4, seed=5)[0], *AWKWARD]
PAIRS = [*tiny.pair_examples(3, seed=5)[0], ("naïve 猫\0", "rain " * 900)]


def need(found, what):
    """Skip where a program is missing, except in CI."""
    if not found:
        (pytest.fail if os.environ.get("MPD_REQUIRE_ALL") == "1" else pytest.skip)(f"This needs {what}.")


def tolerance(sentence_model):
    """None, but for a mean over tokens, which a wider batch sums in another order."""
    return 1e-5 if sentence_model else 0


def slow_texts(count, seed=0):
    """Distinct texts that fill the model, so that even a tiny one takes a while."""
    rng, words = random.Random(seed), [word for topic in tiny.TOPICS.values() for word in topic]
    return [" ".join(rng.choices(words, k=500)) for _ in range(count)]


@cache
def static_student(tiny_folder, tiny_model):
    options = DistillOptions("static", epochs=0, start_from=[tiny_model("sentence")], device="cpu")
    return distill(load_classifier(tiny_folder), tiny.examples(20, seed=5)[0], options).model


def tensors(texts, binary=True, module=tritonclient.http):
    columns = [texts] if isinstance(texts[0], str) else list(zip(*texts, strict=True))
    options = {} if binary else {"binary_data": False}
    return [
        module.InferInput(name, [len(texts), 1], "BYTES").set_data_from_numpy(
            np.array(column, object).reshape(-1, 1), **options
        )
        for name, column in zip(("text", "text2"), columns, strict=False)
    ]


def triton_http(server):
    return tritonclient.http.InferenceServerClient(server.url.removeprefix("http://"), network_timeout=180)


def classify(server, texts, **options):
    return server.http.post("/v1/classify", json={"texts": texts, **options})


def probabilities(reply):
    assert reply.status_code == 200, reply.text
    return np.array(
        [list(result["probabilities"].values()) for result in reply.json()["results"]], np.float32
    )


@contextmanager
def in_process(folders, origins=(), key=None, show_examples=False, audit=None, hosted=None, **limits):
    """The real server on a thread, for tests that reach into it. Gives its registry, and a client."""
    registry = ModelRegistry(
        folders,
        LoadOptions("cpu", 1, show_examples, audit or AuditOptions(), hosted or HostedOptions()),
        ServerLimits(**limits),
    )
    for name in folders:
        registry.load(name)
    registry.ready = True
    listener, server = listen("127.0.0.1", 0), web_server(App(registry, key, origins))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    (thread := threading.Thread(target=server.run, args=([listener],))).start()
    try:
        with httpx.Client(base_url=url, timeout=180, trust_env=False) as client:
            yield Local(registry, client)
    finally:
        server.should_exit = True
        thread.join()
        registry.close()


@dataclass(frozen=True)
class Local:
    registry: ModelRegistry
    http: httpx.Client

    metric = Server.metric

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.http.base_url.port), 120)


class Held:
    """Makes calls of a method wait until `go` is set, and then lets the real one run."""

    def __init__(self, monkeypatch, owner, name):
        self.calls, self.go = [], threading.Event()
        real = getattr(owner, name)

        def wait_first(*arguments):
            self.calls.append(arguments)
            assert self.go.wait(120)
            return real(*arguments)

        monkeypatch.setattr(owner, name, wait_first)


def post(body, route="/v1/classify", headers=""):
    """A request's bytes."""
    body = json.dumps(body)
    head = f"POST {route} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\n{headers}"
    return f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


def read_reply(caller):
    reply = http.client.HTTPResponse(caller)
    reply.begin()
    return reply.status, json.load(reply)
