"""Unlabelled texts, descriptions and languages, through the command and the class."""

import json
from pathlib import Path

import numpy as np
import pytest

from mpd import MPDClassifier, MPDError, Task
from mpd.dataset import Dataset
from mpd.encoders import EncoderSpec
from mpd.storage.loading import load_classifier
from mpd.tasks.label_space import LabelSpace
from mpd.tasks.templates import task_in
from mpd.training import memory, train
from tests import tiny

POOL, _ = tiny.examples(40, seed=3)
NEW, NEW_LABELS = tiny.examples(20, seed=5)
DESCRIPTIONS = {f"Q_{index}": " ".join(words) for index, words in enumerate(tiny.TOPICS.values())}


@pytest.fixture
def make(tiny_model):
    return lambda kind="sentence", **settings: MPDClassifier(model=tiny_model(kind), device="cpu", **settings)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sentence", "roberta"])
def test_the_command_and_the_class_learn_the_same_from_a_pool(mpd, make, tiny_model, kind, caplog):
    Path("pool.txt").write_text("\n".join(POOL))
    mpd("train", "train.jsonl", "--unlabelled", "pool.txt", "--model", tiny_model(kind), "--out", "a")
    assert "Using 120 distinct unlabelled texts" in caplog.text
    fitted, plain = make(kind).fit(*tiny.examples(), unlabelled=POOL), make(kind).fit(*tiny.examples())
    assert fitted.choices_["pool_rows"] == 120
    np.testing.assert_allclose(
        MPDClassifier.load("a").predict_proba(NEW), fitted.predict_proba(NEW), atol=1e-5
    )
    assert not np.allclose(fitted.predict_proba(NEW), plain.predict_proba(NEW), atol=1e-3)


def test_repeats_and_labelled_texts_in_a_pool_change_nothing(make):
    texts, labels = tiny.examples()
    clean = make().fit(texts, labels, unlabelled=POOL)
    messy = make().fit(texts, labels, unlabelled=[*POOL, *texts, *[POOL[0]] * 300])
    np.testing.assert_array_equal(messy.predict_proba(NEW), clean.predict_proba(NEW))


def test_a_large_pool_is_sampled(make, monkeypatch):
    monkeypatch.setattr(train, "POOL_ROWS", 60)
    assert make().fit(*tiny.examples(), unlabelled=POOL).choices_["pool_rows"] == 60


def test_descriptions_alone_teach_classes_whose_names_are_codes(mpd, make, tiny_model):
    Path("about.csv").write_text(
        "label,description\n" + "".join(f"{k},{v}\n" for k, v in DESCRIPTIONS.items())
    )
    mpd("train", "--descriptions", "about.csv", "--model", tiny_model("sentence"), "--out", "a")
    codes = dict(zip(tiny.TOPICS, DESCRIPTIONS, strict=True))
    for classifier in MPDClassifier.load("a"), make().fit(classes=DESCRIPTIONS):
        assert classifier.score(NEW, [codes[label] for label in NEW_LABELS]) > 0.8
    with pytest.raises(MPDError, match="names are words, or --descriptions"):
        make().fit(classes=list(DESCRIPTIONS))


def test_added_rows_keep_the_pool_and_the_descriptions(make, tmp_path):
    texts, labels = tiny.examples(2)
    about = {label: " ".join(words) for label, words in tiny.TOPICS.items()}
    make().fit(classes=about, unlabelled=POOL).save(tmp_path / "a")
    grown = MPDClassifier.load(tmp_path / "a").add_examples(texts, labels)
    at_once = make().fit(texts, labels, classes=about, unlabelled=POOL)
    np.testing.assert_allclose(grown.predict_proba(NEW), at_once.predict_proba(NEW), atol=1e-4)


def test_a_pool_that_cannot_teach_is_not_read_and_that_is_said(make, caplog):
    texts, labels = tiny.examples()
    lists = [
        [label, "long"] if len(text) > 40 else [label] for text, label in zip(texts, labels, strict=True)
    ]
    assert "pool_rows" not in make().fit(texts, lists, unlabelled=POOL).choices_
    assert "The unlabelled texts are not used" in caplog.text


def test_bad_pools_and_descriptions_are_named(make):
    rows = tiny.examples()
    with pytest.raises(MPDError, match="Expected single texts"):
        make().fit(*rows, unlabelled=[("a", "b")])
    with pytest.raises(MPDError, match="The description of 'food' can't be read"):
        make().fit(*rows, classes={"food": 3})
    with pytest.raises(MPDError, match="learns from labelled rows alone"):
        make("roberta", recipe="paper").fit(*rows, unlabelled=POOL)


def test_what_is_stripped_in_training_is_stripped_ever_after(mpd, tiny_model):
    mpd("train", "train.jsonl", "--strip", "html", "--model", tiny_model(), "--out", "a")
    plain, marked = (mpd("predict", "a", text, "--json") for text in ("goal match", "<b>goal</b> match"))
    assert json.loads(plain)[0]["probabilities"] == json.loads(marked)[0]["probabilities"]


def test_rows_that_cannot_fit_in_memory_are_refused(tiny_folder, monkeypatch):
    spec = load_classifier(tiny_folder, "cpu").first.embedder.first.encoder.spec
    large = EncoderSpec(**vars(spec) | {"width": 1024})
    monkeypatch.setattr(memory, "free_memory", lambda: 8 * 10**9)
    space = LabelSpace(list(range(2000)))
    memory.check_fitting_memory(Dataset([""] * 8000, space=space), large, 3)
    with pytest.raises(MPDError, match=r"200,000 rows in 2,000 classes needs about .* --shots"):
        memory.check_fitting_memory(Dataset([""] * 200_000, space=space), large, 3)


def test_another_language_gets_its_own_templates_and_words():
    task = task_in("de", Task(), ["negative", "positive"], False)
    assert task.templates[0] == "{text} Das ist {mask}."
    assert [words[0] for words in task.label_words.values()] == ["schlecht", "toll"]
    assert not any(
        word in template for template in task_in("ja", Task(), ["a"], False).templates for word in "iI"
    )
