"""Confidence falls for texts that are unlike the training texts, and no label changes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpd import MPDClassifier, Task
from mpd.inference.novelty import TrainingProfile
from mpd.storage.loading import load_classifier
from mpd.training.validation import deployed_scores
from tests import tiny
from tests.serving_support import classify, in_process, probabilities
from tests.stored_folders import with_stage


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(2, 30))
def test_probabilities_keep_their_sum_and_order_and_most_familiar_ones_their_bits(seed, classes):
    rng = np.random.default_rng(seed)
    profile = TrainingProfile(np.zeros((1, 1)), np.sort(rng.standard_normal(500)))
    before, distances = rng.dirichlet(np.ones(classes), 400).astype(np.float32), rng.standard_normal(400)
    equal = np.full(classes, 1 / classes)
    familiar, strange = (profile.discounted(before, distances + far, equal) for far in (0, 10))
    assert (familiar == before).all(axis=1).mean() > 0.7
    assert strange == pytest.approx(0.2 * before + 0.8 / classes, abs=1e-6)
    assert familiar.sum(axis=1) == pytest.approx(1, abs=1e-5)
    assert (familiar.argmax(axis=1) == before.argmax(axis=1)).all()


def test_a_very_sure_answer_keeps_its_confidence_longer_but_not_for_ever():
    profile = TrainingProfile(np.zeros((1, 1)), np.sort(np.random.default_rng(0).standard_normal(500)))
    (start, end), equal = profile.discount_range, np.full(2, 0.5)
    before = np.float32([[0.9, 0.1], [0.9999, 0.0001], [1, 0]])
    near, far = (
        profile.discounted(before, np.full(3, start + share * (end - start)), equal) for share in (0.3, 1.2)
    )
    assert near[:, 0] == pytest.approx([0.78, 0.9999, 1]) and far[:, 0] == pytest.approx(
        [0.58, 0.6, 0.6], abs=1e-4
    )


@pytest.mark.parametrize("reference", [np.arange(15.0), np.ones(100)])
def test_few_or_identical_training_texts_discount_nothing(reference):
    before = np.float32([[0.9, 0.1]])
    assert (
        TrainingProfile(np.zeros((1, 1)), reference).discounted(before, np.array([1e6]), before[0]) is before
    )


def test_the_library_the_saved_folder_and_the_server_agree(tiny_model, tmp_path):
    rows = [row for row in zip(*tiny.examples(16), strict=True) if row[1] != "weather"]
    classifier = MPDClassifier(model=tiny_model("sentence")).fit(*zip(*rows, strict=True))
    classifier.save(tmp_path / "m")
    texts = [" ".join([word] * 4) for word in tiny.TOPICS["weather"]] + [text for text, _ in rows]
    model = load_classifier(tmp_path / "m")
    plain, scores = with_stage(model, discounts_novel=False).score(texts), model.score(texts, progress=True)
    assert (scores.confidence < plain.confidence - 0.05)[:6].any()
    assert (scores.labels(), scores.novelty) == (plain.labels(), None)
    assert classifier.predict_proba(texts) == pytest.approx(scores.probabilities, abs=1e-4)
    with in_process({"m": tmp_path / "m"}) as server:
        assert probabilities(classify(server, texts)) == pytest.approx(scores.probabilities, abs=1e-3)


@pytest.mark.slow
def test_a_real_model_doubts_strays_and_trusts_short_texts_of_its_classes():
    things = {
        "billing": ["invoice", "refund", "payment", "receipt", "subscription fee", "card charge"],
        "login": ["password", "sign-in code", "login page", "username", "reset link", "account lock"],
    }
    forms = (
        "I have a problem with my {}",
        "Could you help me with the {} please?",
        "{} is wrong",
        "Why is the {} not working",
    )
    rows = [
        (form.format(thing), label) for label, found in things.items() for thing in found for form in forms
    ]
    classifier = MPDClassifier(model="sentence-transformers/all-MiniLM-L6-v2").fit(*zip(*rows, strict=True))
    short = ["refund please", "forgot password", "charged twice", "can't log in"]
    strays = ["What is the capital of Peru?", "Bake the bread for forty minutes", "My cat likes the garden"]
    assert classifier.predict(short, threshold=0.7).tolist() == ["billing", "login", "billing", "login"]
    assert classifier.predict(strays, threshold=0.7).tolist() == [None] * 3


def test_ordered_grades_are_not_discounted_as_that_would_move_their_median(tiny_model):
    graded = MPDClassifier(Task(ordered=["food", "sport", "weather"]), tiny_model("sentence")).fit(
        *tiny.examples()
    )
    model, texts = graded._model, tiny.examples(20, seed=3)[0]
    assert (
        model.score(texts).probabilities == with_stage(model, novelty=None).score(texts).probabilities
    ).all()


def test_training_says_when_a_pool_taught_nothing(tiny_model, caplog):
    MPDClassifier(model=tiny_model("sentence")).fit(
        *tiny.examples(), unlabelled=["rain and goal", "soup wind"]
    )
    assert "taught nothing" in caplog.text


def test_the_discount_ends_where_it_would_change_labels(tiny_folder):
    def discounts(classifier):
        return classifier._model.first.discounts_novel

    classifier = MPDClassifier.load(tiny_folder)
    assert discounts(classifier.add_examples(["rain frost"], ["weather"]))
    assert not discounts(classifier.calibrate(*tiny.examples(60, seed=5), min_recall={"food": 0.8}))
    assert not discounts(classifier.add_examples(["rain and goal"], [["weather", "sport"]]))


def test_cross_validated_scores_are_discounted_about_as_often_as_new_familiar_texts(tiny_model):
    model = MPDClassifier(model=tiny_model("sentence")).fit(*tiny.examples(60))._model
    rows, texts = model.first.validation, tiny.examples(100, seed=7)[0]
    expected = (
        (deployed_scores(model, rows).probabilities != np.float32(rows.probabilities)).any(axis=1).mean()
    )
    plain = with_stage(model, discounts_novel=False).score(texts)
    found = (model.score(texts).probabilities != plain.probabilities).any(axis=1).mean()
    assert expected == pytest.approx(found, abs=0.08) and expected > 0.05
