"""`mpd serve` with its encoders and heads on the GPU, against the library on the CPU."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks.serving.servers import free_ports, running
from mpd.dataset import Dataset
from mpd.storage.loading import load_classifier
from mpd.storage.saving import save_classifier
from mpd.tasks.task import Task
from mpd.training.settings import Settings
from mpd.training.train import train
from tests import tiny
from tests.gpu_support import REHEARSAL
from tests.serving_support import classify, probabilities
from tests.stored_folders import joined

pytestmark = pytest.mark.slow

TEMPLATES = ["{text} It was {mask}.", "Topic {mask} {text}", "{text} A {mask} review."]
TEXTS = [*tiny.examples(1, seed=3)[0], "soup goal", "It was great"]
CLOSE = {"atol": 0.02}  # fp16's rounding


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Two classifiers on one fp16 encoder, and a cascade from an int8 stage to one of them."""
    # One layer, since Triton's interpreter takes seconds over each.
    model = str(tiny.write_model("roberta", tmp_path_factory.mktemp("shallow") / "model", depth=1))

    def trained(templates, precision):
        settings = Settings(Task(templates), model=model, precision=precision, device="cpu", recipe="paper")
        return train(Dataset(*tiny.examples()), settings)

    one, three = (trained(TEMPLATES[:count], "fp16") for count in (1, 3))
    first = trained(TEMPLATES[:1], "int8")
    cascade = joined(first, np.sort(first.space.margin(first.score(TEXTS).probabilities))[1:3].mean(), three)
    root = tmp_path_factory.mktemp("served")
    for name, classifier in ("one", one), ("three", three), ("cascade", cascade):
        save_classifier(classifier, root / name, False)
    return {name: root / name for name in ("one", "three", "cascade")}


@pytest.fixture(scope="module")
def server(folders):
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "mpd", "serve", *folders.values(), "--device", "cuda", "--port", port]
    # On the torch engine, all of the model and the head is Triton's kernels and torch.
    with running([*command, "--max-wait", 600], port, REHEARSAL | {"MPD_CUDA_ENGINE": "torch"}) as up:
        yield up
        assert "head runs on the CPU" not in up.log


def test_classifiers_with_one_template_and_three_share_batches_and_answer_as_on_the_cpu(server, folders):
    asked = [(name, text) for text in TEXTS for name in ("one", "three")]
    before = server.metric("mpd_batch_rows_count")
    with ThreadPoolExecutor(len(asked)) as pool:
        replies = list(pool.map(lambda ask: classify(server, [ask[1]], model=ask[0]), asked))
    assert "on cuda in fp16" in server.log
    assert not REHEARSAL or server.metric("mpd_batch_rows_count") - before < len(asked) / 2
    for name, own in ("one", replies[::2]), ("three", replies[1::2]):
        expected = load_classifier(folders[name], "cpu").score(TEXTS).probabilities
        np.testing.assert_allclose(np.vstack(list(map(probabilities, own))), expected, **CLOSE)


def test_a_cascade_runs_across_devices_with_novelty_and_explanations(server, folders):
    expected = load_classifier(folders["cascade"], "cpu").score(TEXTS, novelty=True)
    reply = classify(server, TEXTS, model="cascade", max_novelty=0.9, explain=True)
    np.testing.assert_allclose(probabilities(reply), expected.probabilities, **CLOSE)
    results = reply.json()["results"]
    assert [result["stage"] for result in results] == expected.stage.tolist()
    assert set(expected.stage) == {1, 2}
    np.testing.assert_allclose([result["novelty"] for result in results], expected.novelty, atol=0.05)
    assert all(result["classes"][0]["views"] for result in results)
