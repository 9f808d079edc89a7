"""Texts that fit no class: teaching them, measuring them, and their share of a pool."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from mpd import MPDClassifier, MPDError
from mpd.evaluation.strays import auroc
from tests import tiny

TAUGHT = {name: tiny.TOPICS[name] for name in ("food", "sport")}


def strays(count, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(tiny.TOPICS["weather"], k=8)) for _ in range(count)]


def traffic(count, seed):
    """A third of it fits no class."""
    texts, labels = tiny.examples(count, seed, TAUGHT)
    return texts + strays(count, seed), labels + ["n/a"] * count


@pytest.fixture(scope="module")
def plain(tiny_model):
    return MPDClassifier(model=tiny_model("sentence")).fit(*tiny.examples(24, 0, TAUGHT))


def test_strays_get_the_none_label_with_or_without_rows_of_it(tiny_model, tmp_path):
    texts, labels = traffic(30, 1)
    for rows, least in (traffic(24, 0), 0.9), (tiny.examples(24, 0, TAUGHT), 0.5):
        MPDClassifier(model=tiny_model("sentence"), none_label="N/A").fit(*rows).save(
            tmp_path / "m", overwrite=True
        )
        found = MPDClassifier.load(tmp_path / "m").evaluate(texts, labels)
        assert found["strays"] == 30 and found["stray_recall"] >= least and found["stray_precision"] > 0.9
        assert found["overall_accuracy"] == found["accuracy"]


def test_eval_counts_a_refused_stray_as_right(plain):
    texts, labels = traffic(30, 1)
    with pytest.raises(MPDError, match="--none-label"):
        plain.evaluate(texts, labels)
    found, answers = plain.evaluate(texts, labels, 0.8, none_label="n/a"), plain.predict(texts, 0.8)
    assert found["rows"] == 60 and found["accuracy"] == plain.score(texts[:60], labels[:60])
    assert found["stray_recall"] == np.mean([answer is None for answer in answers[60:]]) > 0
    assert found["overall_accuracy"] == np.mean(
        [(a or "n/a") == b for a, b in zip(answers, labels, strict=True)]
    )
    confidence = plain.predict_proba(texts).max(axis=1)
    assert found["stray_auroc"] == pytest.approx(roc_auc_score(np.arange(90) < 60, confidence))


def test_a_promise_counts_an_answered_stray_as_wrong_and_is_proved_again(plain):
    strict = plain.calibrate(*traffic(150, 2), accuracy=0.85, none_label="n/a")
    assert strict.threshold_ > plain.calibrate(*tiny.examples(150, 2, TAUGHT), accuracy=0.85).threshold_
    assert "n/a" not in strict.add_examples(["soup soup"], ["food"]).classes_
    texts, labels = traffic(100, 3)
    assert np.mean([a == b for a, b in zip(strict.predict(texts), labels, strict=True) if a]) > 0.85


def test_the_commands(mpd, plain):
    plain.save("m")
    tiny.write_rows("more.jsonl", *traffic(10, 4))
    tiny.write_rows("traffic.jsonl", *traffic(20, 5))
    assert json.loads(mpd("eval", "m", "traffic.jsonl", "--none-label", "n/a", "--json"))["stray_recall"] == 0
    mpd("add", "m", "more.jsonl", "--none-label", "n/a", "--out", "taught")
    mpd("add", "taught", "--rename", "n/a=nothing", "--out", "renamed")
    assert MPDClassifier.load("renamed").task.none_label == "nothing"
    assert json.loads(mpd("eval", "taught", "traffic.jsonl", "--json", "--report"))["stray_recall"] > 0.9
    assert "fit no class (20)" in Path("report.html").read_text()
    assert "none label is 'n/a'" in mpd("eval", "taught", "traffic.jsonl", "--none-label", "x", fails=True)


def test_a_pools_share_of_strays_is_estimated(tiny_model, caplog):
    rows = tiny.examples(40, 0, TAUGHT)
    with caplog.at_level("INFO", "mpd"):
        clean, mixed = (
            MPDClassifier(model=tiny_model("sentence")).fit(*rows, unlabelled=pool).check()
            for pool in (tiny.examples(60, 1, TAUGHT)[0], tiny.examples(60, 1)[0])
        )
    assert clean["pool_strays"] < 0.1 and not clean["notes"]
    assert mixed["pool_strays"] == pytest.approx(1 / 3, abs=0.12) and "easier than" in mixed["notes"][0]
    assert f"About {mixed['pool_strays']:.0%} of the unlabelled texts look like strays" in caplog.text


def test_a_pool_full_of_strays_raises_their_prior(tiny_model):
    texts, labels = tiny.examples(40, 0, TAUGHT)
    rows, pool = (texts + strays(3), labels + ["n/a"] * 3), strays(25, 1) + tiny.examples(10, 1, TAUGHT)[0]
    classifier = MPDClassifier(model=tiny_model("sentence"), none_label="n/a")
    without, raised = (classifier.fit(*rows, unlabelled=one)._model.first.head for one in (None, pool))
    assert np.exp((raised.biases - without.biases) / raised.temperature) == pytest.approx([1, 3, 1])


@pytest.mark.parametrize("options", [{"none_label": ""}, {"none_label": "x", "ordered": ["a", "b"]}])
def test_a_bad_none_label_is_refused(tiny_model, options):
    with pytest.raises(MPDError, match="none label"):
        MPDClassifier(model=tiny_model(), **options).fit(["soup", "goal"], ["a", "b"])


@settings(max_examples=30, deadline=None, derandomize=True)
@given(*[st.lists(st.integers(0, 5), min_size=1)] * 2)
def test_auroc_is_scikit_learns(high, low):
    expected = roc_auc_score([1] * len(high) + [0] * len(low), high + low)
    assert auroc(np.array(high), np.array(low)) == pytest.approx(expected)


def test_a_named_none_label_is_refused_beside_numbered_classes(tiny_model):
    texts, labels = tiny.examples(8, 0, TAUGHT)
    numbered = MPDClassifier(model=tiny_model("sentence")).fit(texts, [int(x == "food") for x in labels])
    with pytest.raises(MPDError, match="mix strings and numbers"):
        numbered.add_examples(none_label="other")
    assert numbered.add_examples(none_label="-1").classes_.tolist() == [-1, 0, 1]
