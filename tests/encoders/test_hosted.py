"""Hosted embeddings against llama.cpp's server, and vectors that a program brings."""

import json
import pickle
import re
import zlib
from pathlib import Path

import httpx
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import cross_val_score

from mpd import MPDClassifier, MPDError, Task, demo
from mpd.encoders.hosted import PROBE
from mpd.encoders.hosted.embeddings import HostedEmbeddings
from mpd.encoders.hosted.store import Store
from mpd.storage.loading import load_classifier
from tests import tiny
from tests.hosted_support import FaultyProxy, chat_url, embeddings_url
from tests.storage.test_hub import hub, load_each  # noqa: F401 (a fixture)
from tests.stored_folders import joined

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FEW = ["pizza and pasta", "hot soup", "a football match", "tennis"], ["food", "food", "sport", "sport"]
KEY = "sk-0123456789"


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    for name in "MPD_API_KEY", "MPD_API_URL", "OPENAI_API_KEY", "OPENAI_BASE_URL":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MPD_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def proxy():
    with FaultyProxy(embeddings_url()) as proxy:
        yield proxy


def paid_twice(proxy):
    return set(proxy.repeats) - {PROBE}


def keys_sent(proxy, classifier, text):
    before = len(proxy.headers)
    classifier.predict([text])
    return {headers.get("authorization") for headers in proxy.headers[before:]}


@pytest.mark.slow
def test_hosted_minilm_answers_as_the_local_one_even_behind_faults(proxy):
    (texts, labels), new = demo.examples(), demo.pool()[:50]
    local = MPDClassifier(model=MINILM, precision="fp32", device="cpu").fit(texts, labels)
    hosted = MPDClassifier(api=embeddings_url(), model="minilm", text_prefix="").fit(texts, labels)
    assert (hosted.predict(new) == local.predict(new)).mean() >= 0.98
    np.testing.assert_allclose(hosted.predict_proba(new), local.predict_proba(new), atol=0.03)

    vars(proxy).update(max_inputs=10, busy_every=4, drop_every=7, reorder=True)
    faulty = MPDClassifier(api=proxy.url, model="minilm", text_prefix="").fit(texts, labels)
    np.testing.assert_allclose(faulty.predict_proba(new), hosted.predict_proba(new), atol=0.01)
    assert not paid_twice(proxy)


@pytest.mark.slow
def test_the_commands_pay_once_and_a_student_is_local(mpd, proxy, tiny_defaults, tmp_path):
    train = "train", "train.jsonl", "--shots", 3, "--api", proxy.url, "--model", "m", "--out", "hosted"
    assert "cap of 1" in mpd(*train, "--max-calls", 1, fails=True)
    mpd(*train)
    mpd(*train, "--overwrite")
    assert json.loads(mpd("eval", "hosted", "test.jsonl", "--json"))["accuracy"] > 0.9
    mpd("add", "hosted", "train.jsonl", "--out", "more")
    mpd("distill", "hosted", "test.jsonl", "--model", "static", "--epochs", 0, "--out", "student")
    assert not paid_twice(proxy)
    proxy.down = True
    assert mpd("predict", "student", "rain storm")


@pytest.mark.slow
def test_instructions_are_views_only_where_they_pay(proxy):
    texts, labels = tiny.examples(8)
    plain = MPDClassifier(api=proxy.url, model="m").fit(texts, labels)
    assert plain.choices_["instructions"] == []

    def blind(answer):  # a host that reads a text well only under an instruction
        for row, text in zip(answer["data"], proxy.answered[-1]["input"], strict=True):
            if not text.startswith(("Instruct", PROBE)):
                row["embedding"] = (
                    np.random.default_rng(zlib.crc32(text.encode())).normal(0, 0.05, 384).tolist()
                )

    proxy.change = blind
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MPD_PARALLEL_CALLS", "1")
        instructed = MPDClassifier(api=proxy.url, model="other").fit(texts, labels)
        assert instructed.score(*tiny.examples(4, seed=5)) > 0.9
    assert proxy.asked[-2].startswith("Instruct: Classify the text as food, sport or weather\nQuery: ")


@pytest.mark.slow
def test_views_are_the_hosts_vectors_side_by_side(proxy):
    proxy.max_inputs = 1
    encoder = HostedEmbeddings.at(proxy.url, "m").with_instructions(["", "Topic: "])
    request = {"input": ["a cat", "Topic: a cat", "猫", "Topic: 猫"]}
    data = httpx.post(f"{embeddings_url()}/embeddings", json=request).json()["data"]
    expected = np.array([row["embedding"] for row in data]).reshape(2, -1)
    np.testing.assert_allclose(encoder.vectors(["a cat", "猫"]), expected, atol=2e-3)


@pytest.mark.slow
def test_a_text_too_long_for_the_host_is_shortened(proxy, caplog):
    classifier = MPDClassifier(api=proxy.url, model="m").fit(*FEW)
    assert classifier.predict(["soup", "pizza " + ". " * 600, "tennis ball"]).tolist()[::2] == [
        "food",
        "sport",
    ]
    assert "too long" in caplog.text and classifier._model.first.hosted.batch_size == 31


@pytest.mark.slow
def test_a_changed_model_is_an_error_until_it_is_trained_on(proxy):
    old = MPDClassifier(api=proxy.url, model="m").fit(*FEW)
    proxy.change = lambda answer: [row["embedding"].reverse() for row in answer["data"]]
    with pytest.raises(MPDError, match="no longer the one"):
        old.predict(["a goal"])
    assert MPDClassifier(api=proxy.url, model="m").fit(*FEW).predict(["a goal", "soup"]).tolist() == [
        "sport",
        "food",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda answer: answer["data"].pop(),
        lambda answer: answer["data"][0].update(index=1),
        lambda answer: answer["data"][0].update(embedding=[None] * 384),
        lambda answer: answer["data"][0].update(embedding="AAAA"),
    ],
)
def test_a_malformed_answer_is_an_error(proxy, change):
    encoder = HostedEmbeddings.at(proxy.url, "m")
    proxy.change = change
    with pytest.raises(MPDError, match="did not answer with a vector"):
        encoder.vectors(["a", "b"])
    assert not encoder.answered(["a", "b"]).any()


@pytest.mark.slow
def test_the_key_is_not_stored_and_goes_only_where_it_belongs(proxy, tmp_path, monkeypatch):
    proxy.key = KEY
    monkeypatch.setenv("MPD_API_KEY", "wrong-key")
    with pytest.raises(MPDError, match="401") as refusal:
        MPDClassifier(api=proxy.url, model="m").fit(*FEW)
    assert "wrong-key" not in str(refusal.value)
    monkeypatch.setenv("MPD_API_KEY", KEY)
    trained = MPDClassifier(api=proxy.url, model="m").fit(*FEW)
    trained.save(folder := tmp_path / "hosted")
    assert keys_sent(proxy, MPDClassifier.load(folder), "one") == {f"Bearer {KEY}"}
    assert KEY.encode() not in pickle.dumps(trained)
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    proxy.key = None
    monkeypatch.setenv("MPD_API_KEY", "another host's")
    monkeypatch.setenv("OPENAI_API_KEY", "OpenAI's")
    assert keys_sent(proxy, MPDClassifier.load(folder), "two") == {None}
    monkeypatch.setenv("MPD_API_URL", proxy.url.replace("/v1", "/other/v1"))
    assert keys_sent(proxy, MPDClassifier.load(folder, encoder=proxy.url), "three") == {None}
    monkeypatch.setenv("OPENAI_BASE_URL", proxy.url)
    assert keys_sent(proxy, MPDClassifier.load(folder), "four") == {"Bearer OpenAI's"}


@pytest.mark.slow
def test_a_folder_from_elsewhere_sends_nothing_unasked(proxy, hub, tmp_path, monkeypatch):  # noqa: F811
    MPDClassifier(api=proxy.url, model="m").fit(*FEW).save(folder := hub.root / "hosted")
    before = len(proxy.headers)
    monkeypatch.setenv("MPD_CACHE", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("MPD_API_KEY", KEY)
    with pytest.raises(MPDError, match="would send your texts"):
        MPDClassifier.load(folder).predict(["soup"])
    assert "would send your texts" in load_each(["team/hosted"], hub.server_port, tmp_path)["team/hosted"]
    with FaultyProxy(embeddings_url()) as moved:
        assert keys_sent(moved, MPDClassifier.load(folder, encoder=moved.url), "soup") == {f"Bearer {KEY}"}
        monkeypatch.setenv("MPD_API_MOVED", f"{proxy.url} {moved.url}")
        monkeypatch.setenv("MPD_API_URL", moved.url)
        assert keys_sent(moved, MPDClassifier.load(folder), "rice") == {f"Bearer {KEY}"}
        monkeypatch.delenv("MPD_API_MOVED")
    assert len(proxy.headers) == before
    monkeypatch.setenv("MPD_API_URL", proxy.url)
    assert keys_sent(proxy, MPDClassifier.load(folder), "a goal") == {f"Bearer {KEY}"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["model", "llm"])
def test_training_again_does_not_trust_the_host_that_a_folder_names(kind, tmp_path, monkeypatch):
    with FaultyProxy(chat_url() if kind == "llm" else embeddings_url()) as proxy:
        MPDClassifier(api=proxy.url, **{kind: "m"}).fit(*FEW).save(tmp_path / "theirs")
        monkeypatch.setenv("MPD_API_KEY", KEY)  # it was not this host's key in training
        assert keys_sent(proxy, MPDClassifier.load(tmp_path / "theirs").fit(*FEW), "soup") == {None}

        monkeypatch.setenv("MPD_CACHE", str(tmp_path / "elsewhere"))
        loaded, before = MPDClassifier.load(tmp_path / "theirs"), len(proxy.headers)
        pickled = [] if kind == "llm" else [pickle.loads(pickle.dumps(loaded))]  # which needs its rows
        for classifier in loaded, clone(loaded), *pickled:
            with pytest.raises(MPDError, match="would send your texts"):
                classifier.fit(*FEW)
        assert len(proxy.headers) == before
        assert keys_sent(proxy, loaded.set_params(api=proxy.url).fit(*FEW), "rice") == {f"Bearer {KEY}"}


def test_a_damaged_or_unwritable_cache_still_answers(tmp_path, caplog):
    (tmp_path / "damaged").write_bytes(b"no database" * 100)
    for path, warning in (tmp_path / "damaged", "started anew"), (tmp_path / "damaged/below", "MPD_CACHE"):
        store = Store(path)
        store.put({b"key": np.arange(3)})
        assert store.get([b"key", b"other"])[b"key"].tolist() == [0, 1, 2] and warning in caplog.text


def word_counts(texts):
    return [
        np.bincount([zlib.crc32(word.encode()) % 256 for word in text.split()], minlength=256)
        for text in texts
    ]


def test_a_function_is_an_encoder(tmp_path):
    test = tiny.examples(10, seed=5)
    classifier = MPDClassifier(model=word_counts).fit(*tiny.examples())
    assert classifier.score(*test) > 0.9
    classifier.save(folder := tmp_path / "counts")
    for copy in MPDClassifier.load(folder, encoder=word_counts), pickle.loads(pickle.dumps(classifier)):
        np.testing.assert_array_equal(copy.predict_proba(test[0]), classifier.predict_proba(test[0]))
    with pytest.raises(MPDError, match="encoder=function"):
        MPDClassifier.load(folder).predict(test[0])
    with pytest.raises(MPDError, match="other vectors"):
        MPDClassifier.load(folder, encoder=lambda texts: np.flip(word_counts(texts), axis=1))
    with pytest.raises(MPDError, match="must return the shape"):
        MPDClassifier(model=lambda texts: np.ones((1, 4))).fit(*FEW)


def test_a_pickled_cascade_keeps_its_teachers_function(tiny_folder):
    teacher, texts = MPDClassifier(model=word_counts).fit(*tiny.examples()), tiny.examples(2, seed=5)[0]
    cascade = teacher._copy_with(joined(load_classifier(tiny_folder), 1.0, teacher._model))
    assert pickle.loads(pickle.dumps(cascade)).predict(texts).tolist() == teacher.predict(texts).tolist()


def test_a_function_serves_every_kind_of_task(tiny_defaults):
    texts, labels = tiny.examples()
    numbers = [float(label == "food") + 1 for label in labels]
    regression = MPDClassifier(Task(regression=True), word_counts).fit(texts, numbers)
    several = MPDClassifier(model=word_counts).fit(texts, [[label, "any"] for label in labels])
    pairs = MPDClassifier(model=word_counts).fit([(text, "and") for text in texts], labels)
    assert regression.predict(["soup rice"]) > regression.predict(["rain storm"])
    assert several.predict(["rain storm"])[0] == ["any", "weather"]
    assert pairs.predict([("and", "rain storm")])[0] == "weather"
    student = several.distill(tiny.examples(40, seed=5)[0], "static", epochs=0)
    assert pickle.loads(pickle.dumps(student)).predict(["rain storm"])[0] == ["any", "weather"]


def test_precomputed_vectors_take_the_place_of_texts(tmp_path):
    (texts, labels), (new, truth) = tiny.examples(), tiny.examples(20, seed=5)
    X, new_X = np.array(word_counts(texts)), word_counts(new)
    classifier = MPDClassifier(model="precomputed").fit(X, labels, unlabelled=new_X)
    classifier.add_examples(new_X[:3], truth[:3]).save(tmp_path / "vectors")
    loaded = MPDClassifier.load(tmp_path / "vectors")
    assert loaded.score(new_X, truth) > 0.9 and loaded.evaluate(new_X, truth)["accuracy"] > 0.9
    assert loaded.predict(new_X).tolist() == [record["label"] for record in classifier.explain(new_X)]
    assert cross_val_score(MPDClassifier(model="precomputed"), X, labels, cv=2).mean() > 0.8
    for bad, message in (new, "row of numbers"), (X[:, :9], "shape"), (X * np.nan, "within"):
        with pytest.raises(MPDError, match=message):
            loaded.predict(bad)


@pytest.mark.slow
def test_the_examples_in_the_docs_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"embeddings_url": embeddings_url(), "chat_url": chat_url(), "embed": word_counts}
    names["texts"], names["labels"] = tiny.examples(4)
    page = (Path(__file__).parents[2] / "docs/hosted.md").read_text("utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["records"][0]["label"] in names["labels"] and names["predictions"].tolist() == ["weather"]
