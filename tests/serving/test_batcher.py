"""The batcher, on a real encoder whose batches are watched and can be held back."""

import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpd.encoders.opening import open_encoder
from mpd.encoders.pieces import to_features
from mpd.export.cache import locate_encoder
from mpd.inference.embedder import Embedder
from mpd.inference.reader import Reader
from mpd.serving.server.batcher import EncoderBatcher, best_batch
from tests import tiny

ONE, THREE = ["{text} It was {mask}."], ["{text} {mask}", "{mask} : {text}", "{text} A {mask} review."]


class Watched:
    token_budget = 256

    def __init__(self, encoder):
        self.inner, self.batches = encoder, []
        self.started, self.go = threading.Event(), threading.Event()

    def encode(self, prompts):
        self.started.set()
        assert self.go.wait(120)
        self.batches.append(prompts)
        return self.inner.encode(prompts)

    def prompts(self, texts, templates=ONE):
        return Embedder([Reader.of(self.inner, "", templates, True, None)]).tokenize(texts).prompts[0]


@pytest.fixture
def batcher():
    yield (made := EncoderBatcher())
    made.close()


@pytest.fixture
def held(batcher, tiny_folder):
    """An encoder that is busy with a first request, which waited for no other, until `go` is set."""
    encoder = Watched(open_encoder(str(tiny_folder / "encoder"), "cpu"))
    batcher.submit(encoder, encoder.prompts(["rain"]))
    assert encoder.started.wait(120)
    yield encoder
    encoder.go.set()


def assert_as_alone(future, encoder, prompts):
    features, expected = to_features(future.result(120).pieces), encoder.inner.encode(prompts)
    assert features.keys() == expected.keys()
    for name, values in expected.items():
        # A mean over a wider batch is summed in another order.
        np.testing.assert_allclose(features[name], values, rtol=0, atol=1e-5 * (name == "pooled"))


def test_requests_of_other_lengths_and_templates_share_a_batch(batcher, held):
    requests = [held.prompts(["rain " * 20], ONE), held.prompts(["goal " * 15, "soup " * 16], THREE)]
    futures = [batcher.submit(held, prompts) for prompts in requests]
    held.go.set()
    for future, prompts in zip(futures, requests, strict=True):
        assert_as_alone(future, held, prompts)
    assert len(set(held.batches[1].lengths)) > 1
    assert [len(batch) for batch in held.batches] == [1, 3]


@pytest.mark.slow
def test_other_encoders_get_their_own_batches(batcher, held, tiny_model):
    other = Watched(open_encoder(locate_encoder(tiny_model("sentence"), "int8", "cpu"), "cpu"))
    requests = [
        (other, other.prompts(tiny.examples()[0], ["{text}"])),
        (held, held.prompts(tiny.examples()[0])),
    ]
    futures = [batcher.submit(*request) for request in requests]
    other.go.set(), held.go.set()
    for future, request in zip(futures, requests, strict=True):
        assert_as_alone(future, *request)


def test_a_large_request_does_not_starve_a_small_one(batcher, held):
    large, small = held.prompts([f"{n} " + "rain " * 40 for n in range(200)]), held.prompts(["goal"])
    futures = [batcher.submit(held, prompts) for prompts in (large, small)]
    held.go.set()
    assert_as_alone(futures[0], held, large)
    assert small.lengths[0] in held.batches[2].lengths  # after one batch of the large request
    assert len(held.batches) > 30
    assert max(batch.input_ids.size for batch in held.batches) <= held.token_budget


def test_a_bad_request_fails_alone(batcher, held):
    good, bad = held.prompts(["rain rain"]), held.prompts(["goal goal"])
    bad.input_ids[0, 1] = 10**6
    futures = [batcher.submit(held, prompts) for prompts in (good, bad, good)]
    held.go.set()
    assert "out of data bounds" in str(futures[1].exception(120))
    assert_as_alone(futures[0], held, good)
    assert_as_alone(futures[2], held, good)
    assert len(held.batches[1]) == 3


def test_an_abandoned_request_is_not_run(batcher, held):
    assert batcher.submit(held, held.prompts(tiny.examples()[0])).cancel()
    last = batcher.submit(held, held.prompts(["goal"]))
    held.go.set()
    last.result(120)
    assert [len(batch) for batch in held.batches] == [1, 1]


def test_requests_share_the_time_of_their_batch_by_their_tokens(batcher, held):
    requests = [held.prompts(["rain " * 20]), held.prompts(["goal " * 20, "soup " * 20])]
    futures = [batcher.submit(held, prompts) for prompts in requests]
    held.go.set()
    costs = [
        f.result(120).seconds / prompts.lengths.sum() for f, prompts in zip(futures, requests, strict=True)
    ]
    assert costs[0] == pytest.approx(costs[1]) and costs[0] > 0


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 600), min_size=1, max_size=60), st.sampled_from([256, 512, 8192]))
@pytest.mark.slow
def test_a_batch_holds_the_first_row_and_keeps_to_the_budget(lengths, budget):
    rows = best_batch(np.array(lengths), budget)
    assert rows[0] == 0 and len(set(rows)) == len(rows)
    assert len(rows) == 1 or len(rows) * max(lengths[row] for row in rows) <= budget


def test_a_batch_is_not_filled_with_padding():
    assert best_batch(np.array([30, 200, 31, 29, 190, 30]), 2048).tolist() == [0, 5, 2, 3]
    assert len(best_batch(np.full(40, 32), 512)) == 16
