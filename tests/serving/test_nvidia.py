"""A written repository on the real NVIDIA Triton server, which `make triton-server` sets up."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInstanceGroup
from tritonclient.utils import InferenceServerException

from benchmarks.serving.servers import TRITON, triton_server
from mpd import MPDClassifier
from mpd.cli import main
from mpd.dataset import Dataset
from mpd.network import calls
from mpd.network.calls import ServerError
from mpd.serving.client import Client
from mpd.storage.loading import load_classifier
from mpd.storage.saving import save_classifier
from mpd.training.settings import Settings
from mpd.training.train import train
from tests import tiny
from tests.serving_support import PAIRS, TEXTS, need, slow_texts, tensors, triton_http
from tests.stored_folders import joined, with_limits

pytestmark = pytest.mark.slow

LABELS = {"food": 'a "quoted" \\ label', "sport": "naïve 猫\0", "weather": "two\nlines }"}
STORED = Path(__file__).parents[1] / "stored" / "format-1"
MIXED = ["<p>RAIN&nbsp;AND FROST</p>", "soup goal", "It was great", "wind rice coach", *TEXTS[:-1]]
CLOSE = {"atol": 1e-5}  # Triton's Python has another numpy, whose sums may round differently


def write(*arguments):
    return main(["triton", *map(str, arguments)])


@pytest.fixture(scope="module")
def odd_folder(tiny_model, tmp_path_factory):
    folder, (texts, labels) = tmp_path_factory.mktemp("odd") / "odd", tiny.examples()
    MPDClassifier(model=tiny_model()).fit(texts, [LABELS[label] for label in labels]).save(folder)
    return folder


@pytest.fixture(scope="module")
def cascade_folder(tiny_model, tiny_folder, tmp_path_factory):
    """Its margin and its stored limits each divide `MIXED`, and its first stage strips HTML."""
    folder, last = tmp_path_factory.mktemp("cascade") / "cascade", load_classifier(tiny_folder)
    first = train(
        Dataset(*tiny.examples()), Settings(model=tiny_model("sentence"), device="cpu", strip=["html"])
    )
    save_classifier(first, folder.with_name("first"), False)
    first = load_classifier(folder.with_name("first"))
    cascade = joined(first, between(first.space.margin(first.score(MIXED).probabilities), 0.5), last)
    scores = cascade.score(MIXED, novelty=True)
    limits = {"threshold": between(scores.confidence, 0.2), "max_novelty": between(scores.novelty, 0.8)}
    save_classifier(with_limits(cascade, **limits), folder, False)
    return folder


def between(values, share):
    """A limit with about this share of the distinct values below it, and none on it."""
    distinct = np.unique(values.round(4))
    above = max(1, int(share * len(distinct)))
    return float(distinct[above - 1 : above + 1].mean())


@pytest.fixture(scope="module")
def server(odd_folder, tiny_pair_folder, cascade_folder, tmp_path_factory):
    need(TRITON.exists(), "NVIDIA Triton: run make triton-server")
    repository = tmp_path_factory.mktemp("repository")
    assert write(odd_folder, cascade_folder, STORED / "tuned", "--out", repository) == 0
    shutil.copytree(STORED / "triton-model", repository / "released")
    shutil.copytree(STORED / "plain", repository / "released" / "1" / "classifier")
    assert write(tiny_pair_folder, "--out", repository, "--max-queue", 1, "--max-batch-size", 16) == 0
    with triton_server(repository, "--disable-auto-complete-config") as up:
        yield up


@pytest.mark.parametrize("module", [tritonclient.http, tritonclient.grpc])
def test_triton_gives_the_librarys_answers(server, odd_folder, tiny_pair_folder, module):
    url = server.url if module is tritonclient.http else server.grpc_url
    client = module.InferenceServerClient(url.partition("//")[2])
    for folder, texts in (odd_folder, TEXTS), (tiny_pair_folder, PAIRS):
        model, result = MPDClassifier.load(folder), client.infer(folder.name, tensors(texts, module=module))
        np.testing.assert_allclose(result.as_numpy("probabilities"), model.predict_proba(texts), **CLOSE)
        assert labels_of(result) == [record["label"] for record in model.classify(texts)]
        assert result.as_numpy("cut")[-1, 0] and not result.as_numpy("cut")[0, 0]


def labels_of(result):
    return [label.decode() or None for label in result.as_numpy("label").ravel()]


@pytest.mark.parametrize("module", [tritonclient.http, tritonclient.grpc])
def test_a_cascade_with_stored_limits_answers_as_the_library(server, cascade_folder, module):
    url = server.url if module is tritonclient.http else server.grpc_url
    client = module.InferenceServerClient(url.partition("//")[2])
    scores, inputs = load_classifier(cascade_folder).score(MIXED), tensors(MIXED, module=module)
    result = client.infer("cascade", inputs)
    assert set(scores.stage) == {1, 2} and 0 < scores.labels().count(None) < len(MIXED)
    assert labels_of(result) == scores.labels()
    assert result.as_numpy("stage").ravel().tolist() == scores.stage.tolist()
    np.testing.assert_allclose(result.as_numpy("novelty").ravel(), scores.novelty, **CLOSE)
    np.testing.assert_allclose(result.as_numpy("probabilities"), scores.probabilities, **CLOSE)
    only = client.infer("cascade", inputs, outputs=[module.InferRequestedOutput("label")])
    assert labels_of(only) == scores.labels() and only.as_numpy("novelty") is None
    assert Client(url, "cascade").predict(MIXED) == scores.labels()


def test_requests_in_one_batch_keep_their_own_limits(server, cascade_folder):
    client = tritonclient.http.InferenceServerClient(server.url.partition("//")[2], concurrency=8)
    scores = load_classifier(cascade_folder).score(MIXED)
    limits = [
        {},
        {"threshold": 0, "max_novelty": 1},
        {"threshold": "0", "max_novelty": 0.4},
        {"threshold": 1},
    ]
    client.async_infer("cascade", tensors(slow_texts(20)))  # the others gather behind it
    bad = client.async_infer("cascade", tensors(MIXED), parameters={"max_novelty": 7})
    pending = [client.async_infer("cascade", tensors(MIXED[:15]), parameters=each) for each in limits]
    found = [labels_of(answer.get_result()) for answer in pending]
    assert found == [scores.labels(**{k: float(v) for k, v in each.items()})[:15] for each in limits]
    assert None not in found[1] and None in found[2]
    with pytest.raises(InferenceServerException, match=r"\[400\] max_novelty is a share"):
        bad.get_result()


def test_a_classifier_with_no_novelty_declares_none_and_refuses_its_limit(server):
    client = triton_http(server)
    assert client.infer("tuned", tensors(TEXTS[:1])).as_numpy("novelty") is None
    with pytest.raises(InferenceServerException, match="can't measure novelty"):
        client.infer("tuned", tensors(TEXTS[:1]), parameters={"max_novelty": 0.5})


def test_a_repository_of_the_first_release_still_serves(server):
    answers, client = json.loads((STORED / "answers.json").read_text()), triton_http(server)
    result = client.infer("released", tensors(answers["texts"]))
    outputs = {output["name"] for output in result.get_response()["outputs"]}
    assert outputs == {"label", "probabilities", "cut", "fingerprint"}
    np.testing.assert_allclose(result.as_numpy("probabilities"), answers["plain"]["probabilities"], atol=0.02)
    limited = client.infer("released", tensors(MIXED), parameters={"max_novelty": 0.9})
    scores = load_classifier(STORED / "plain").score(MIXED, novelty=True)
    assert labels_of(limited) == scores.labels(max_novelty=0.9)


@pytest.mark.parametrize("kind", ["plain", "zero-shot", "regression", "student"])
def test_novelty_is_declared_for_just_the_folders_that_have_it(kind, tmp_path):
    assert write(STORED / kind, "--out", tmp_path) == 0
    config = text_format.Parse((tmp_path / kind / "config.pbtxt").read_text(), ModelConfig())
    declared = "novelty" in [output.name for output in config.output]
    assert declared == load_classifier(STORED / kind).has_novelty


def test_requests_share_batches_and_a_bad_one_fails_alone(server, odd_folder):
    client = tritonclient.http.InferenceServerClient(server.url.partition("//")[2], concurrency=20)

    def executions():
        return client.get_inference_statistics("odd")["model_stats"][0]["execution_count"]

    before, requests = executions(), [slow_texts(20), *([text] for text in TEXTS[:8]), [" "], TEXTS[8:11]]
    pending = [client.async_infer("odd", tensors(texts)) for texts in requests]
    with pytest.raises(InferenceServerException, match=r"\[400\] At index 0, the text is empty"):
        pending.pop(-2).get_result()
    requests.pop(-2)
    model = MPDClassifier.load(odd_folder)
    for texts, answer in zip(requests, pending, strict=True):
        np.testing.assert_allclose(
            answer.get_result().as_numpy("probabilities"), model.predict_proba(texts), **CLOSE
        )
    assert executions() - before < len(requests)


@pytest.mark.parametrize("protocol", ["url", "grpc_url"])
def test_the_client_splits_and_backs_off(server, odd_folder, tiny_pair_folder, protocol, monkeypatch):
    url, texts = getattr(server, protocol), tiny.examples(22)[0][:65]
    client, model = Client(url, "odd", batch_size=100), MPDClassifier.load(odd_folder)
    assert client.classes == sorted(LABELS.values())
    np.testing.assert_allclose(client.predict_proba(texts), model.predict_proba(texts), **CLOSE)
    with pytest.raises(ServerError, match="over the limit of 100,000"):
        client.predict(["a" * 100_001])

    client, pauses = Client(url, "pairs", timeout=180), []
    monkeypatch.setattr(calls, "sleep", lambda seconds: pauses.append(time.sleep(seconds)))
    parts = [[(slow_texts(1, seed)[0], f"{n} rain") for n in range(6)] for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        found = np.concatenate(list(pool.map(client.predict_proba, parts)))
    expected = MPDClassifier.load(tiny_pair_folder).predict_proba([pair for part in parts for pair in part])
    np.testing.assert_allclose(found, expected, **CLOSE)
    assert pauses


def test_writing_keeps_what_is_there(tiny_folder, tmp_path, capsys):
    out = tmp_path / "models"
    (out / "theirs").mkdir(parents=True)
    (out / "theirs" / "config.pbtxt").write_text("theirs")
    theirs, broken = (shutil.copytree(tiny_folder, tmp_path / name) for name in ("theirs", "broken"))
    (broken / "encoder" / "model.onnx").write_text("")
    assert write(tiny_folder, "--out", out) == 0
    for arguments, cause in (
        ([tiny_folder, "--out", out], "--overwrite"),
        ([theirs, "--out", out, "--overwrite"], "left alone"),
        ([broken, "--out", out], "model.onnx is damaged"),
        ([theirs, "--out", theirs / "inside"], "itself"),
        ([tiny_folder / "encoder", "--out", out], "not a classifier folder"),
        ([tiny_folder, "--out", out, "--overwrite", "--device", "cuda"], "--precision fp16"),
    ):
        assert write(*arguments) == 1
        assert cause in capsys.readouterr().err
    assert write(tiny_folder, "--out", out, "--overwrite", "--max-batch-size", 8) == 0
    assert sorted(path.name for path in out.iterdir()) == ["theirs", "topics"]
    assert (out / "theirs" / "config.pbtxt").read_text() == "theirs"
    config = text_format.Parse((out / "topics" / "config.pbtxt").read_text(), ModelConfig())
    assert config.max_batch_size == 8 and config.HasField("dynamic_batching")


def test_an_fp16_encoder_in_any_stage_asks_for_a_gpu(tiny_model, tiny_folder, tmp_path):
    half = train(Dataset(*tiny.examples()), Settings(model=tiny_model(), precision="fp16", device="cpu"))
    for name, model in ("half", half), ("mixed", joined(load_classifier(tiny_folder), 0.5, half)):
        save_classifier(model, tmp_path / name, False)
        assert write(tmp_path / name, "--out", tmp_path / "models") == 0
        config = text_format.Parse((tmp_path / "models" / name / "config.pbtxt").read_text(), ModelConfig())
        assert config.instance_group[0].kind == ModelInstanceGroup.KIND_GPU


def test_a_classifier_swapped_by_hand_is_not_loaded(server, tiny_folder, odd_folder, tmp_path):
    assert write(tiny_folder, "--out", tmp_path) == 0
    shutil.copytree(odd_folder, tmp_path / "topics" / "1" / "classifier", dirs_exist_ok=True)
    with pytest.raises(RuntimeError, match="describes another classifier"), triton_server(tmp_path):
        pass
