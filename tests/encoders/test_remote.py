"""The model as a service: training and predicting through an encoder's URL."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.serving.servers import mpd_server
from mpd import MPDClassifier, MPDError
from mpd.cli import main
from mpd.encoders.opening import open_encoder
from mpd.encoders.remote import RemoteEncoder
from mpd.export.cache import locate_encoder
from mpd.network.tensors import write_message
from mpd.storage.loading import load_classifier
from tests import tiny
from tests.network.servers import other_server
from tests.serving_support import TEXTS, classify, probabilities, tolerance
from tests.stored_folders import with_stage

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def root(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    for kind in "roberta", "sentence":
        shutil.copytree(locate_encoder(tiny_model(kind), "int8", "cpu"), folder / kind)
    return folder


@pytest.fixture(scope="module")
def server(root):
    with mpd_server(root / "roberta", root / "sentence", "--max-texts", 10) as up:
        yield up


@pytest.mark.parametrize(
    ("kind", "recipe"), [("roberta", "auto"), ("roberta", "paper"), ("sentence", "auto")]
)
def test_a_head_trained_through_a_url_is_the_local_one(server, tiny_model, tmp_path, kind, recipe):
    for name, model in ("local", tiny_model(kind)), ("remote", f"{server.url}/v1/models/{kind}"):
        MPDClassifier(model=model, recipe=recipe, device="cpu").fit(*tiny.examples()).save(tmp_path / name)
    local, remote = tmp_path / "local", tmp_path / "remote"
    assert (remote / "head.safetensors").read_bytes() == (local / "head.safetensors").read_bytes()
    assert not (remote / "encoder").exists()
    # Novelty differs, since the words' embeddings are not fetched from a server.
    models = (with_stage(load_classifier(folder), discounts_novel=False) for folder in (remote, local))
    found, expected = (model.score(TEXTS).probabilities for model in models)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance(kind == "sentence"))


def test_the_command_counts_queries_as_the_server_does(server, tmp_path, capsys):
    rows = [json.dumps({"text": text, "label": label}) for text, label in zip(*tiny.examples(), strict=True)]
    (tmp_path / "train.jsonl").write_text("\n".join(rows))
    before, url = server.metric("mpd_texts_total", model="roberta"), f"{server.url}/v1/models/roberta"
    encoder = open_encoder(url)
    counted = encoder.queries
    command = ["train", str(tmp_path / "train.jsonl"), "--model", url, "--out", str(tmp_path / "head")]
    assert main([*command, "--verbose"]) == 0
    assert (
        encoder.queries - counted == server.metric("mpd_texts_total", model="roberta") - before >= len(rows)
    )
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    (printed,) = [int(words[1]) for words in lines if words[:1] == ["queries"]]
    assert counted + len(rows) <= printed == encoder.queries


def test_training_through_a_url_needs_no_extra(server, tmp_path):
    rows, url = tiny.write_rows(tmp_path / "a.jsonl", *tiny.examples()), f"{server.url}/v1/models/roberta"
    absent = ["torch", "transformers", "onnx", "sklearn", "scipy", "psutil", "langdetect", "pandas"]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); from mpd.cli import main; exit(main())"
    )
    subprocess.check_call(
        [sys.executable, "-c", script, "train", rows, "--model", url, "--out", tmp_path / "m"]
    )
    assert MPDClassifier.load(tmp_path / "m").score(*tiny.examples(20, seed=5)) > 0.7


def test_words_and_neighbours_are_the_local_ones(server, root):
    local, remote = open_encoder(str(root / "roberta")), RemoteEncoder(f"{server.url}/v1/models/roberta")
    ids = np.arange(300)  # more than one request holds
    for found, expected in zip(remote.word_rows(ids), local.word_rows(ids), strict=True):
        np.testing.assert_array_equal(found, expected)
    for found, expected in zip(remote.neighbours(ids, 4), local.neighbours(ids, 4), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)
    assert remote.spec == local.spec and remote.tokenizer.to_str() == local.tokenizer.to_str()


@pytest.mark.parametrize(
    ("name", "place", "value", "cause"),
    [
        ("input_ids", (0, 1), 10**6, "input_ids must lie"),
        ("input_ids", (0, 1), -1, "input_ids must lie"),
        ("position_ids", (0, 1), 512, "position_ids must lie"),
        ("owners", (0, 1), -1, "padding"),
        ("mask_positions", (0, 0), 400, "within their rows"),
    ],
)
def test_bad_prompts_are_refused(server, tiny_folder, name, place, value, cause):
    tensors = vars(load_classifier(tiny_folder).first.embedder.tokenize(["rain"]).prompts[0])
    tensors[name][place] = value
    body, headers = write_message({}, "inputs", tensors, [])
    reply = server.http.post("/v2/models/roberta/infer", content=body, headers=headers)
    assert reply.status_code == 422 and cause in reply.text


def test_keys_and_a_replaced_encoder(root, tiny_model, tmp_path, monkeypatch):
    folder, key = shutil.copytree(root / "roberta", tmp_path / "lm"), {"MPD_API_KEY": "sesame"}
    with mpd_server(folder, "--watch", 0, env=key) as server:
        monkeypatch.setenv("MPD_API_KEY", "sesame")
        with pytest.raises(MPDError, match=f"MPD_API_URL to {server.url}"):
            RemoteEncoder(server.url)
        monkeypatch.setenv("MPD_API_URL", server.url)
        model = MPDClassifier(model=server.url).fit(*tiny.examples())
        model.save(tmp_path / "head")
        assert not any(b"sesame" in file.read_bytes() for file in (tmp_path / "head").iterdir())

        with mpd_server(tmp_path / "head", env=key) as front:  # a head is served like any classifier
            server.http.headers["Authorization"] = front.http.headers["Authorization"] = "Bearer sesame"
            np.testing.assert_array_equal(probabilities(classify(front, TEXTS)), model.predict_proba(TEXTS))

            shutil.copytree(locate_encoder(tiny_model("bert"), "int8", "cpu"), folder, dirs_exist_ok=True)
            assert server.http.post("/v2/repository/models/lm/load").status_code == 200
            assert classify(front, TEXTS).status_code == 502
        with pytest.raises(MPDError, match="lm has been replaced"):
            model.predict(TEXTS)
        with pytest.raises(MPDError, match="trained on another encoder"):
            MPDClassifier.load(tmp_path / "head")
    with pytest.raises(MPDError, match="Can't reach the encoder"):
        MPDClassifier.load(tmp_path / "head")
    assert MPDClassifier.load(tmp_path / "head", encoder=str(root / "roberta")).predict(TEXTS).size == len(
        TEXTS
    )


def test_the_key_goes_to_no_other_server(server, monkeypatch):
    monkeypatch.setenv("MPD_API_KEY", "sesame")
    with other_server(200) as (stranger, seen), other_server(307, [("Location", stranger)]) as (owner, sent):
        for url, allowed in (stranger, ""), (stranger, owner), (owner, owner):
            monkeypatch.setenv("MPD_API_URL", allowed)
            with pytest.raises(MPDError, match="does not answer like mpd serve"):
                RemoteEncoder(url)
    assert [headers["Authorization"] for headers in seen] == [None, None]
    assert [headers["Authorization"] for headers in sent] == ["Bearer sesame"]


def test_bad_urls_are_explained(server):
    with pytest.raises(MPDError, match="Name one of the server's encoders, 'roberta', 'sentence'"):
        RemoteEncoder(server.url)
    for url in server.url.replace("//", "//me:sesame@"), f"{server.url}?key=sesame":
        with pytest.raises(MPDError, match="can't hold a password") as error:
            RemoteEncoder(url)
        assert "sesame" not in str(error.value)
