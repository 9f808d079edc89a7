"""Class names and unlabelled rows, on features whose classes are known."""

from collections import Counter
from dataclasses import replace

import numpy as np
import ot
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize

from mpd.head import LabelWords
from mpd.training.recipes import FitOptions, auto, self_training
from mpd.training.recipes.modes import k_means
from mpd.training.recipes.off_topic import on_topic
from tests.training.embedded import embedded

WIDTH = 48


def draw(labels, seed, spread=1.3, masked=False):
    """Rows around fixed centres, as sentence vectors or as mask states."""
    centres, rng = np.random.default_rng(0).normal(size=(200, WIDTH)), np.random.default_rng(seed)
    vectors = (centres[labels] + spread * rng.normal(size=(len(labels), WIDTH))).astype(np.float32)
    if not masked:
        return {"pooled": vectors}
    return {"states": vectors[:, None, None] + rng.normal(0, 0.3, (len(labels), 2, 3, WIDTH)).astype("f")}


def labelled(classes, shots, **drawing):
    labels = np.tile(np.arange(classes), shots)
    return embedded(draw(labels, 1, **drawing), labels, classes)


def fitted(train, unlabelled=None, names=()):
    return auto.fit(train, FitOptions(names=names, pool=embedded(unlabelled or {})))


def accuracy(fit, classes, **drawing):
    labels = np.arange(1500) % classes
    return np.mean(fit.head.fused(draw(labels, 9, **drawing)).argmax(axis=1) == labels)


@pytest.mark.parametrize("masked", [False, True])
def test_a_pool_teaches_what_one_row_a_class_cannot(masked):
    data = labelled(6, 1, masked=masked)
    taught = fitted(data, draw(np.arange(400) % 6, 2, masked=masked))
    assert taught.choices["pool_rows"] == 400
    assert accuracy(taught, 6, masked=masked) > accuracy(fitted(data), 6, masked=masked) + 0.05


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    "shares", [[20, 2, 1, 1], [1, 1, 1, 0], [1] * 8], ids=["skewed", "short", "strangers"]
)
def test_a_pool_unlike_the_labelled_rows_does_no_harm(masked, shares):
    data = labelled(4, 8, masked=masked)
    labels = np.random.default_rng(3).choice(len(shares), 400, p=np.divide(shares, sum(shares)))
    taught = fitted(data, draw(labels, 2, masked=masked))
    assert accuracy(taught, 4, masked=masked) > accuracy(fitted(data), 4, masked=masked) - 0.02


def topics(labels, seed, masked=False):
    """Rows of classes that each have four subtopics, which self-training can mistake for classes."""
    centres, rng = np.random.default_rng(0).normal(size=(12, 5, WIDTH)), np.random.default_rng(seed)
    subtopics = centres[labels, rng.integers(1, 5, len(labels))]
    domains = np.random.default_rng(1).normal(size=(3, WIDTH))[np.asarray(labels) // 4]
    vectors = 0.8 * centres[labels, 0] + 0.7 * subtopics + domains + rng.normal(size=(len(labels), WIDTH))
    vectors = vectors.astype(np.float32)
    return {"states": np.tile(vectors[:, None, None], (1, 1, 3, 1))} if masked else {"pooled": vectors}


def mean_gain(shots, pool_shares, test_shares, masked=False):
    """The accuracy that a pool adds, as a mean over draws of the labelled rows and of the common class."""
    gains = []
    for seed in range(4):
        rng, labels = np.random.default_rng(seed), np.tile(np.arange(4), shots)
        hidden, wanted = (
            rng.choice(len(shares), count, p=np.divide(shares, sum(shares)))
            for shares, count in ((pool_shares, 200), (test_shares, 1000))
        )
        hidden, wanted = (row - row % 4 + (row + seed) % 4 for row in (hidden, wanted))
        train, test = embedded(topics(labels, 10 + seed, masked), labels, 4), topics(wanted, 20, masked)
        named = [] if shots else [embedded(topics(np.arange(4), 30 + seed, masked), range(4), 4)]
        before, after = (
            np.mean(fitted(train, unlabelled, named).head.fused(test).argmax(axis=1) == wanted)
            for unlabelled in (None, topics(hidden, 40 + seed, masked))
        )
        gains.append(after - before)
    return np.mean(gains)


@pytest.mark.parametrize(("shots", "masked"), [(0, False), (1, False), (4, False), (1, True)])
@pytest.mark.parametrize("shares", [[7, 1, 1, 1], [57, 1, 1, 1]], ids=["70%", "95%"])
def test_a_skewed_pool_does_not_split_its_common_class(shots, masked, shares):
    assert mean_gain(shots, shares, shares, masked) > -0.02


@pytest.mark.parametrize("shots", [0, 1, 4])
def test_a_pool_about_something_else_does_no_harm(shots):
    assert mean_gain(shots, [0] * 4 + [1] * 4, [1] * 4) > -0.02


@pytest.mark.parametrize(("shots", "masked"), [(0, False), (1, False), (1, True)])
def test_a_pool_that_is_half_about_something_else_still_helps(shots, masked):
    assert mean_gain(shots, [1] * 8, [1] * 4, masked) > 0.05


@pytest.mark.parametrize(("classes", "kept"), [(4, 4), (5, 8), (8, 8)])
def test_part_of_a_pool_is_left_out_only_if_no_class_is_about_it(classes, kept):
    labels, hidden = np.arange(2 * classes) % classes, np.arange(320) % 8
    pool = replace(embedded(topics(hidden, 2)), texts=list(map(str, hidden)))
    found = on_topic(embedded(topics(labels, 1), labels, classes), FitOptions(pool=pool))
    assert Counter(found.texts) == {str(label): 40 for label in range(kept)}


@pytest.mark.parametrize("shots", [0, 1])
def test_an_even_pool_helps_with_few_labels(shots):
    assert mean_gain(shots, [1] * 4, [1] * 4) > 0.05


def test_the_choices_say_whether_a_pool_is_even_and_on_topic():
    labels = np.arange(16) % 4
    train = embedded(topics(labels, 1), labels, 4)
    even, skewed, other = (
        fitted(train, topics(hidden, 2)).choices
        for hidden in (np.arange(200) % 4, np.maximum(np.arange(200) % 12 - 8, 0), 4 + np.arange(200) % 4)
    )
    assert even["pool_evenness"] > 0.9 and skewed["pool_evenness"] < 0.1
    assert even["pool_coverage"] == 1 and other["pool_coverage"] == other["pool_rows"] == 0


@pytest.mark.parametrize(("common", "centring"), [(0.5, 1), (0.95, 0)])
def test_zero_shot_scores_are_centred_only_on_an_even_pool(common, centring):
    hidden = (np.arange(200) >= 200 * common).astype(int)
    features = draw(hidden, 2, masked=True)
    features["transformed"] = features["states"][:, :1, 0]
    rows = draw(np.arange(2), 3, spread=0.5)["pooled"][None] / WIDTH
    words = LabelWords(rows, np.float32([[0.1, 0]]), np.arange(2), ["a", "b"])
    fit = auto.fit(embedded({}, classes=2), FitOptions(words={True: words}, pool=embedded(features)))
    assert fit.choices["centring"] == pytest.approx(centring, abs=0.1)


@pytest.mark.parametrize("shots", [1, 8])
def test_a_pool_of_identical_vectors_changes_no_answer(shots):
    train, new = labelled(3, shots), draw([0, 1, 2], 5, spread=0.3)
    head = fitted(train, {"pooled": np.ones((60, WIDTH), np.float32)}).head
    assert head.predict_proba(new).argmax(axis=1).tolist() == [0, 1, 2]


def test_a_skewed_pool_does_not_swell_the_rare_class_where_classes_overlap():
    skewed = (np.arange(1500) % 7 == 0).astype(int)
    data, test = labelled(2, 3, spread=2.2, masked=True), draw(skewed, 9, 2.2, True)
    plain, taught = fitted(data), fitted(data, draw(skewed[:600], 2, 2.2, True))
    before, after = (np.mean(fit.head.fused(test).argmax(axis=1) == skewed) for fit in (plain, taught))
    assert taught.choices["pool_rows"] == 600 and after > before


def test_a_none_class_gets_modes_which_tell_its_scattered_strays():
    def rows(count, seed, none):
        """Six classes, and strays from twenty other clusters."""
        clusters = np.append(np.arange(6 * count) % 6, 6 + np.arange(5 * count) % 20)
        data = embedded(draw(clusters, seed), np.minimum(clusters, 6), 7)
        return replace(data, space=replace(data.space, none=none))

    test = rows(200, 9, None)
    plain, split = (fitted(rows(12, 1, none)) for none in (None, 6))
    before, after = (
        np.mean(fit.head.fused(test.features).argmax(axis=1) == test.labels) for fit in (plain, split)
    )
    assert "modes" not in plain.choices and split.choices["modes"] > 10 and after > before + 0.02


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(3, 80), st.integers(2, 32), st.integers(0, 100))
def test_no_mode_gives_away_a_single_row(count, modes, seed):
    sizes = np.bincount(k_means(draw(np.arange(count), seed)["pooled"], modes, seed))
    assert sizes.sum() == count and len(sizes) <= modes and sizes.min() >= 3


def test_copies_of_one_row_make_no_mode_of_their_own():
    clusters = k_means(np.tile(draw(np.arange(30), 1)["pooled"], (3, 1)), 32, 0)
    assert np.bincount(clusters[:30]).min() >= 3


def test_pairs_start_less_sure_than_single_texts():
    single, new = labelled(3, 1, masked=True), draw(np.arange(300) % 3, 9, masked=True)
    sure, unsure = (fitted(rows).head.logits(new) for rows in (single, replace(single, texts=[("", "")] * 3)))
    assert unsure == pytest.approx(0.4 * sure, abs=1e-4)


def test_a_pool_does_not_make_one_row_a_class_sure_of_itself():
    labels = np.arange(1500) % 4
    head = fitted(labelled(4, 1, spread=2.5, masked=True), draw(labels[:600], 2, 2.5, True)).head
    chances = head.probabilities(head.fused(draw(labels, 9, 2.5, True)))
    assert chances.max(axis=1).mean() == pytest.approx(np.mean(chances.argmax(axis=1) == labels), abs=0.15)


@pytest.mark.parametrize("masked", [False, True])
def test_validation_labels_do_not_leak_through_a_pool(masked):
    """The labels are noise, so a held-out row can be right only by chance, or if its label has leaked."""
    rows = fitted(labelled(3, 40, spread=1000, masked=masked), draw([0] * 200, 2, 1000, masked)).validation
    assert np.mean(rows.probabilities.argmax(axis=1) == rows.labels) < 0.45


@pytest.mark.parametrize("rows", [1, 7, auto.MIN_POOL - 1])
def test_a_tiny_pool_changes_nothing(rows):
    data, new = labelled(3, 2), draw([0, 1, 2], 5)
    taught = fitted(data, draw(np.arange(rows) % 3, 2))
    np.testing.assert_array_equal(taught.head.fused(new), fitted(data).head.fused(new))


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.integers(0, 999), st.floats(0.1, 0.6))
def test_the_pools_plan_is_unbalanced_sinkhorns(seed, relaxation):
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(40, 5)) + rng.normal(size=5)
    rows, classes, pull = np.full(40, 1 / 40), np.full(5, 1 / 5), relaxation / (1 - relaxation)
    plan = ot.sinkhorn_unbalanced(rows, classes, -logits, 1, (np.inf, pull))
    np.testing.assert_allclose(self_training.transport_plan(logits, relaxation), 40 * plan, atol=0.01)


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.integers(0, 999), st.integers(self_training.NEIGHBOURS + 1, 60), st.floats(0.1, 0.8))
def test_label_propagation_in_closed_form_matches_its_iteration(seed, count, share):
    rng = np.random.default_rng(seed)
    rows, own = rng.normal(size=(count, 24)).astype(np.float32), rng.dirichlet(np.ones(4), count)
    links = kneighbors_graph(rows, self_training.NEIGHBOURS, mode="distance", metric="cosine")
    links.data = np.exp(-self_training.NEIGHBOUR_INVERSE_TEMPERATURE * links.data)
    links = normalize(links, "l1")
    steps, spread = normalize(links + links.T, "l1"), own
    for _ in range(100):
        spread = (1 - share) * own + share * (steps @ spread)
    np.testing.assert_allclose(self_training.propagation_matrix(rows, share) @ own, spread, atol=1e-4)


def names(order, seed=4, spread=0.5, masked=False):
    return [embedded(draw(order, seed, spread, masked), range(len(order)), len(order))]


@pytest.mark.parametrize("shots", [0, 1])
def test_names_teach_their_classes(shots):
    named = fitted(labelled(30, shots), names=names(np.arange(30)))
    assert accuracy(named, 30) > accuracy(fitted(labelled(30, 1)), 30) + 0.15


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("shots", [1, 2])
def test_names_do_not_give_a_held_out_rows_class_away(shots, masked):
    """The rows are noise, so a quarter of them should be right."""
    labels, right = np.tile(np.arange(4), shots), []
    for seed in range(25):
        train = embedded(draw(labels, seed, 30, masked), labels, 4)
        rows = fitted(train, names=names(np.arange(4), 100 + seed, 1.3, masked)).validation
        right += list(rows.probabilities.argmax(axis=1) == rows.labels)
    assert np.mean(right) < 0.4


def test_names_that_have_nothing_to_do_with_the_rows_are_left_out():
    data, new = labelled(30, 2), draw([0, 1, 2], 5)
    named = fitted(data, names=names(np.arange(100, 130)))
    np.testing.assert_array_equal(named.head.fused(new), fitted(data).head.fused(new))


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_classes_with_only_a_name_stand_beside_one_labelled_row(pooled, masked):
    unlabelled = draw(np.arange(100) % 4, 2, masked=masked) if pooled else None
    fit = fitted(labelled(4, 1, masked=masked).take([0]), unlabelled, names(np.arange(4), masked=masked))
    assert accuracy(fit, 4, masked=masked) > 0.8


def test_with_many_classes_the_head_rivals_logistic_regression():
    data, labels = labelled(100, 3), np.arange(1500) % 100
    peer = LogisticRegression(max_iter=500).fit(data.features["pooled"], data.targets.argmax(axis=1))
    assert accuracy(fitted(data), 100) > peer.score(draw(labels, 9)["pooled"], labels) - 0.01


def test_small_classes_keep_their_texts_beside_a_large_mixed_one():
    sources = np.concatenate([np.tile(np.arange(8), 3), 8 + np.arange(100) % 25])
    fit = fitted(embedded(draw(sources, 1, spread=1), np.minimum(sources, 8), 9))
    others = fit.head.fused(draw(8 + np.arange(300) % 25, 7, spread=1)).argmax(axis=1)
    assert fit.choices["modes"] > 8 and accuracy(fit, 8, spread=1) > 0.85 and np.mean(others == 8) > 0.85


def test_a_pool_does_no_harm_beside_a_large_mixed_class():
    sources = np.concatenate([np.tile(np.arange(8), 3), 8 + np.arange(100) % 25])
    train = embedded(draw(sources, 1, spread=1), np.minimum(sources, 8), 9)
    fit = fitted(train, draw(np.arange(200) % 33, 2, spread=1))
    assert fit.choices["modes"] > 8
    assert accuracy(fit, 8, spread=1) > accuracy(fitted(train), 8, spread=1) - 0.02
