"""Shared by the tests of the servers."""

import os
import random

import numpy as np
import pytest
import tritonclient.http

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
