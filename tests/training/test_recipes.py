"""Label words, ridge regression, calibration and metrics, against plain formulas and scikit-learn."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sklearn import linear_model
from sklearn import metrics as theirs
from sklearn.linear_model import LogisticRegression

from mpd import MPDError, Task
from mpd.dataset import Dataset, take_features
from mpd.encoders.opening import open_encoder
from mpd.evaluation.metrics import evaluate
from mpd.export.cache import locate_encoder
from mpd.inference.scores import Scores
from mpd.tasks.label_space import LabelSpace, MultiLabel, softmax
from mpd.tasks.label_words import choose_words, name_as_words
from mpd.training.logistic import fit_logistic
from mpd.training.recipes import FitOptions, auto
from mpd.training.recipes.design import Design, Ridge, leave_one_out
from mpd.training.recipes.linear import Hyperparameters
from mpd.training.recipes.scaling import fit_weights
from mpd.training.verbalizer import verbalize
from tests.training.embedded import embedded

quick = settings(derandomize=True, deadline=None, max_examples=20)
TEMPLATES = ["{text} It was {mask}.", "{mask} : {text}"]


@pytest.fixture
def encoder(tiny_model):
    return open_encoder(locate_encoder(tiny_model(), "fp32", "cpu"), "cpu")


def logits(encoder, states):
    rows, biases = encoder.word_rows(np.arange(encoder.tokenizer.get_vocab_size()))
    return states @ rows.T + biases, rows


def test_the_papers_scores_are_its_expansion_and_ratio(encoder):
    words = ["great", "bad"]
    _, rows = logits(encoder, np.zeros(64))
    unit = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    cosines = unit[[encoder.tokenizer.encode(word).ids[0] for word in words]] @ unit.T
    nearest = np.argsort(-cosines, axis=1)[:, :10]
    weights = np.exp(np.take_along_axis(cosines, nearest, 1))
    weights /= weights.sum(axis=1, keepdims=True)
    rng = np.random.default_rng(0)
    # An empty text on which all these words' logits are well above zero, as they are on a real model.
    empty = np.linalg.lstsq(rows[nearest.ravel()], rng.uniform(20, 40, (20, 2)))[0].T
    states = rng.standard_normal((5, 2, 64))
    blank = logits(encoder, empty)[0][:, nearest]
    calibrated = logits(encoder, states)[0][..., nearest] / (blank / blank.mean(axis=(1, 2), keepdims=True))
    found = verbalize(encoder, TEMPLATES, [[word] for word in words], empty, expand=True, as_in_paper=True)
    np.testing.assert_allclose(
        found.scores({"transformed": states}), (calibrated * weights).sum(-1).mean(1), atol=1e-5
    )


def test_every_piece_of_a_word_counts_as_it_would_stand_in_the_slot(encoder):
    words, rng = [["very happy", "great"], ["very angry"]], np.random.default_rng(0)
    empty, states = rng.standard_normal((2, 64)), rng.standard_normal((5, 2, 64))
    gain = logits(encoder, states)[0] - logits(encoder, empty)[0]
    by_template = [
        [
            np.mean([gain[:, template, encoder.tokenizer.encode(space + w).ids].mean(-1) for w in ws], 0)
            for ws in words
        ]
        for template, space in enumerate([" ", ""])
    ]
    # The first pieces are the same and the ratio is unsafe, so the paper's recipe does likewise.
    for as_in_paper in False, True:
        found = verbalize(encoder, TEMPLATES, words, empty, False, as_in_paper)
        np.testing.assert_allclose(
            found.scores({"transformed": states}), np.mean(by_template, 0).T, atol=1e-5
        )


def test_words_that_the_model_cannot_spell_or_tell_apart_are_named(tiny_model):
    bert, empty = open_encoder(locate_encoder(tiny_model("bert"), "fp32", "cpu"), "cpu"), np.zeros((2, 64))
    assert verbalize(bert, TEMPLATES, [["猫"], ["犬"]], empty, False).rows.shape == (2, 2, 64)
    with pytest.raises(MPDError, match="can't spell the label word '鳥'"):
        verbalize(bert, TEMPLATES, [["猫"], ["鳥"]], empty, False)
    with pytest.raises(MPDError, match="can't tell the label words 'bad' and 'bad' apart"):
        verbalize(bert, TEMPLATES, [["bad"], ["great", "bad"]], empty, False)


def test_class_names_become_words():
    names = ["card_not_working", "CardNotWorking", "Sci/Tech", "IT", 3, "3", "LABEL_0", True, "猫"]
    expected = ["card not working"] * 2 + ["sci tech", "IT", None, None, None, None, "猫"]
    assert list(map(name_as_words, names)) == expected
    assert choose_words(Task(), ["Negative", "Positive"], False) == [["bad"], ["great"]]
    assert choose_words(Task(), ["positive", "spam"], False) == [["positive"], ["spam"]]
    with pytest.raises(MPDError, match="no label words for the label 'neg'"):
        choose_words(Task(label_words={"negative": "bad", "positive": "great"}), ["neg", "pos"], False)


@quick
@given(st.integers(0, 999), st.sampled_from([9, 40]), st.booleans(), st.floats(0.05, 3))
def test_held_out_views_are_those_of_a_refit_without_the_row(seed, count, sentence, penalty):
    rng = np.random.default_rng(seed)
    features = {"states": rng.normal(1, 2, (count, 3, 2, 6)).astype("f")}
    features |= {"pooled": rng.normal(size=(count, 5)).astype("f")} if sentence else {}
    targets = rng.normal(size=(count, 3)).astype("f")
    targets -= targets.mean(axis=0)
    design, sample = Design(features, 2, 0.3), np.array([1, 7])
    ridge = Ridge(design.rows, penalty)
    fitted = design.projection(ridge.weights(targets)).views(take_features(features, sample))
    held_out = leave_one_out(fitted, targets[sample], ridge.leverage(design, sample))
    for views, row in zip(held_out, sample, strict=True):
        refit = linear_model.Ridge(penalty).fit(np.delete(design.rows, row, 0), np.delete(targets, row, 0))
        np.testing.assert_allclose(views.mean(axis=0), refit.predict(design.rows[[row]])[0], atol=2e-3)


@quick
@given(st.integers(0, 999), st.integers(3, 6), st.floats(0.5, 3))
def test_logistic_regression_matches_scikit_learn(seed, classes, penalty):
    rng, labels = np.random.default_rng(seed), np.arange(60) % classes
    rows = (rng.normal(size=(classes, 8))[labels] + rng.normal(size=(60, 8))).astype("f") / 4
    matrix = fit_logistic([rows], np.eye(classes)[labels], LabelSpace(list(range(classes))), penalty=penalty)
    peer = LogisticRegression(C=1 / penalty, fit_intercept=False, tol=1e-8).fit(rows, labels)
    np.testing.assert_allclose(softmax(rows @ matrix), peer.predict_proba(rows), atol=0.02)


@quick
@given(st.integers(0, 999), st.sampled_from(["single", "multi"]))
@example(832, "single")  # a full step lands across the minimum, at nearly the same loss
def test_calibration_is_logistic_regression(seed, kind):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(80, 3))
    y = x @ [2, -1, 0] + rng.logistic(size=80) > 0
    terms, weights = x[:, None] if kind == "multi" else np.stack([0 * x, x], 1), rng.uniform(0.5, 1.5, 80)
    labels, classes = ([[1] * one for one in y.tolist()], [1]) if kind == "multi" else (y.tolist(), [0, 1])
    rows = Dataset([""] * 80, labels, space=LabelSpace.of(kind, classes), weights=weights.tolist())
    relative = weights / weights.mean()  # only the weights' ratios count
    expected = LogisticRegression(C=4, fit_intercept=False, tol=1e-8).fit(x, y, relative).coef_[0]
    found = fit_weights(terms, rows, np.zeros(3), np.full(3, 2.0))
    np.testing.assert_allclose(found, expected, atol=0.01)


def blobs(shares, count, seed, spread=6.0):
    """Rows of overlapping classes."""
    centres, rng = np.random.default_rng(0).normal(size=(len(shares), 1, 1, 48)), np.random.default_rng(seed)
    labels = rng.choice(len(shares), count, p=np.divide(shares, sum(shares)))
    states = (
        centres[labels] + spread * rng.normal(size=(count, 1, 1, 48)) + rng.normal(size=(count, 3, 3, 48))
    )
    return embedded({"states": states.astype(np.float32)}, labels, len(shares))


@pytest.mark.parametrize("shares", [[1, 1, 1, 1], [20, 5, 2, 1]])
def test_auto_rivals_logistic_regression_and_is_honest_about_new_rows(shares):
    train, test = blobs(shares, 400, 1, 4), blobs(shares, 4000, 2, 4)
    chances = auto.fit(train, FitOptions()).head.predict_proba(test.features)
    found = evaluate(test.labels, Scores(test.space, chances, chances, np.zeros(1)))
    peer = LogisticRegression(C=0.01).fit(train.features["states"].mean((1, 2)), train.labels)
    assert found["accuracy"] > peer.score(test.features["states"].mean((1, 2)), test.labels) - 0.02
    assert found["calibration_error"] < 0.05


def test_auto_keeps_its_defaults_when_rows_are_too_few_or_all_alike():
    for states in np.random.default_rng(0).normal(size=(3, 3, 3, 8)), np.ones((3, 3, 3, 8)):
        features = {"states": states.astype(np.float32)}
        fit = auto.fit(embedded(features, range(3), 3), FitOptions())
        assert (
            fit.choices["penalty"] == Hyperparameters.penalty and np.isfinite(fit.head.fused(features)).all()
        )


@pytest.mark.parametrize("classes", [3, 4, 5, 6])
@pytest.mark.parametrize("noise", [0, 1])
def test_features_that_say_nothing_do_no_better_than_chance_on_held_out_rows(classes, noise):
    labels, rng = np.tile(np.arange(classes), 12), np.random.default_rng(0)
    # One draw of so few rows can beat chance by luck, so the draws are fixed.
    draws = 1 + noise * rng.standard_normal((8, len(labels), 3, 3, 64), np.float32)
    fits = [auto.fit(embedded({"states": states}, labels, classes), FitOptions()) for states in draws]
    losses = [fit.losses.mean() for fit in fits]
    assert min(losses) > 0.85 * np.log(classes)
    assert np.mean(losses) > 0.95 * np.log(classes)


@quick
@given(st.integers(0, 999), st.integers(2, 5))
def test_metrics_match_scikit_learn(seed, count):
    rng = np.random.default_rng(seed)
    scores, labels = rng.normal(size=(60, count)), rng.integers(count, size=60)
    chances, classes = softmax(scores), list(range(count))
    found = evaluate(labels.tolist(), Scores(LabelSpace(classes), scores, chances, np.zeros(60)))
    predicted = chances.argmax(axis=1)
    assert found["accuracy"] == pytest.approx(theirs.accuracy_score(labels, predicted))
    assert found["macro_f1"] == pytest.approx(theirs.f1_score(labels, predicted, average="macro"))
    assert found["matthews"] == pytest.approx(theirs.matthews_corrcoef(labels, predicted))
    recall = theirs.recall_score(labels, predicted, average=None)
    assert [row["recall"] for row in found["classes"]] == pytest.approx(recall)

    wanted, chances = rng.random((60, count)) < 0.4, MultiLabel(classes).probabilities(scores)
    found = evaluate(
        [np.flatnonzero(row).tolist() for row in wanted],
        Scores(MultiLabel(classes), scores, chances, np.zeros(60)),
    )
    assert found["micro_f1"] == pytest.approx(theirs.f1_score(wanted, chances >= 0.5, average="micro"))
    assert found["accuracy"] == pytest.approx(theirs.accuracy_score(wanted, chances >= 0.5))
