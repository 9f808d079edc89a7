"""The lexical view, and how much of a long text the language model reads."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.linear_model import Ridge

from mpd import MPDClassifier, Task
from mpd.inference.lexical import FIRST_BIGRAM, Lexical, ngrams
from mpd.training.recipes import lexical
from tests import tiny

FILLER = tiny.WORDS.split()
quick = settings(max_examples=20, deadline=None, derandomize=True)


def tickets(count, seed, filler=600):
    """Texts that are longer than any model reads, whose only evidence comes last."""
    rng, (texts, labels) = random.Random(seed), tiny.examples(count, seed)
    return [f"{' '.join(rng.choices(FILLER, k=filler))} {text}" for text in texts], labels


@pytest.fixture(scope="module")
def router(tiny_model):
    return MPDClassifier(model=tiny_model(), device="cpu").fit(*tickets(10, 0))


def test_evidence_at_the_end_of_a_long_text_counts(router):
    texts, labels = tickets(20, 1)
    assert router.score(texts, labels) > 0.95
    assert not any(record["cut"] for record in router.classify(texts))
    assert router.check()["accuracy"] > 0.9


def test_it_is_saved_and_a_text_is_scored_by_itself(router, tmp_path):
    texts, _ = tickets(2, 2)
    router.save(tmp_path / "router")
    loaded = MPDClassifier.load(tmp_path / "router")
    alone = np.vstack([loaded.predict_proba([text]) for text in texts])
    np.testing.assert_allclose(alone, router.predict_proba(texts), atol=1e-6)


def test_an_explanation_finds_the_words_at_the_end(router):
    [text, *_], [label, *_] = tickets(1, 3)
    [found] = router.explain([text])
    assert found["label"] == label
    assert max(found["spans"], key=lambda span: span["weight"]) == found["spans"][-1]
    top = found["classes"][0]
    parts = sum(view["transport"] + sum(view["words"].values()) for view in top["views"])
    assert top["score"] == pytest.approx(top["bias"] + parts + top["lexical"], abs=1e-3)


def test_added_rows_and_classes_reach_the_lexical_view(router):
    texts, labels = tickets(6, 4)
    changed = router._copy_with(router._model).add_examples(texts, labels, rename={"food": "zucchini"})
    texts, labels = tickets(10, 5)
    assert changed.score(texts, [label.replace("food", "zucchini") for label in labels]) > 0.95


def test_several_labels_and_numbers_gain_too(tiny_model):
    (texts, labels), (new, truth) = tickets(14, 0), tickets(10, 1)
    tags = {"food": ["a"], "sport": ["a", "b"], "weather": []}
    several = MPDClassifier(model=tiny_model()).fit(texts, [tags[label] for label in labels])
    assert several.score(new, [tags[label] for label in truth]) > 0.9
    sizes = {"food": 0.0, "sport": 1.0, "weather": 2.0}
    numbers = MPDClassifier(Task(regression=True), tiny_model()).fit(texts, [sizes[x] for x in labels])
    assert numbers.score(new, [sizes[label] for label in truth]) > 0.8


def test_with_enough_rows_the_model_reads_less_unless_a_length_is_given(tiny_model):
    texts, labels = tickets(44, 0, filler=200)
    chosen = MPDClassifier(model=tiny_model("sentence")).fit(texts, labels)
    assert chosen._model.first.embedder.first.max_length == 64 + 2
    assert chosen.score(*tickets(10, 1, filler=200)) > 0.95
    given_length = MPDClassifier(model=tiny_model("sentence"), max_length=90).fit(texts, labels)
    assert given_length._model.first.embedder.first.max_length == 90


def test_short_texts_and_words_that_say_nothing_get_no_lexical_view(tiny_model, tiny_folder):
    assert not (tiny_folder / "lexical.safetensors").exists()
    texts, labels = tickets(10, 0)
    random.Random(0).shuffle(labels)
    assert "ngrams" not in MPDClassifier(model=tiny_model()).fit(texts, labels).choices_


def test_what_one_text_says_stays_out_of_the_folder(tiny_model):
    texts, labels = tickets(10, 0)
    texts[0] += " brot suppe"
    stage = MPDClassifier(model=tiny_model("sentence")).fit(
        [*texts, *texts[:1] * 4], [*labels, *labels[:1] * 4]
    )
    stage = stage._model.first
    [(secret, _)] = ngrams(stage.embedder.first, ["brot suppe"])
    others = np.concatenate([keys for keys, _ in ngrams(stage.embedder.first, texts[1:])])
    assert (
        len(secret := np.setdiff1d(secret[secret >= FIRST_BIGRAM], others))
        and not np.isin(secret, stage.lexical.keys).any()
    )


def test_a_passage_that_several_texts_quote_leaves_no_order_of_words_in_the_folder(tiny_model):
    (texts, labels), passage = tickets(10, 0), "brot tor regen suppe spiel wolke"
    texts[:4] = [f"{passage} {text}" for text in texts[:4]]
    stage = MPDClassifier(model=tiny_model("sentence")).fit(texts, labels)._model.first
    [(keys, _)] = ngrams(stage.embedder.first, [passage])
    others = np.concatenate([keys for keys, _ in ngrams(stage.embedder.first, texts[4:])])
    pairs = np.setdiff1d(keys[keys >= FIRST_BIGRAM], others)
    assert len(pairs) >= 5 and not np.isin(pairs, stage.lexical.keys).any()
    assert (stage.lexical.keys >= FIRST_BIGRAM).any()


@quick
@given(st.integers(0, 999))
def test_the_regression_is_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    rows = rng.random((30, 80)) * (rng.random((30, 80)) < 0.2)
    rows, targets = rows / np.linalg.norm(rows, axis=1, keepdims=True), rng.random((30, 3))
    expected = Ridge(lexical.PENALTY, fit_intercept=False).fit(rows, targets).coef_.T
    np.testing.assert_allclose(lexical._ridge(sparse.csr_array(rows), targets), expected, atol=1e-4)


@quick
@given(st.integers(0, 999))
def test_scores_are_a_unit_vector_times_the_weights(seed):
    rng = np.random.default_rng(seed)
    known, own = (np.flatnonzero(rng.random(40) < share) for share in (0.5, 0.1))
    view = Lexical(known, rng.random(len(known)) + 0.1, rng.normal(size=(len(known), 3)))
    counts = np.zeros(40)
    counts[own] = rng.random(len(own)) + 1
    vector = counts[known] * view.scales
    expected = vector / max(np.linalg.norm(vector), 1e-9) @ view.weights
    np.testing.assert_allclose(view.scores([(own, counts[own])])[0], expected, atol=1e-5)
