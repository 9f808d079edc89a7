"""Novelty is a share of familiar texts, so on new familiar texts it is uniform."""

import numpy as np
import pytest
from scipy.stats import kstest
from sklearn.metrics import pairwise_distances, roc_auc_score

from mpd import MPDClassifier, MPDError
from mpd.inference import novelty
from mpd.inference.novelty import TrainingProfile
from tests.stored_folders import TEXTS, stored, with_limits

CENTRES = np.random.default_rng(0).standard_normal((40, 96))


def draw(centres, seed):
    noise = np.random.default_rng(seed).standard_normal((len(centres), CENTRES.shape[1]))
    return (CENTRES[centres] + noise).astype(np.float32)


def fitted(centres, targets):
    return measure_of(TrainingProfile.fit({"pooled": draw(centres, 1)}, targets))


def measure_of(profile):
    return lambda vectors: profile.percentiles(profile.distances(vectors, (), None))


@pytest.mark.parametrize("shots", [8, 16, 150])
def test_new_familiar_texts_are_spread_evenly_and_strange_ones_stand_out(shots):
    classes = np.repeat(np.arange(30), shots)
    measure = fitted(classes, np.eye(30, dtype=bool)[classes])
    familiar, strange = measure(draw(np.arange(900) % 30, 2)), measure(draw(30 + np.arange(100) % 10, 3))
    # Distances to means that the rows had helped to make would give 0.3 or more at 8 shots.
    assert kstest(familiar, "uniform").statistic < 0.12
    assert (strange > 0.95).all() and strange.max() == 1


def test_a_class_of_many_topics_does_not_make_what_lies_between_them_familiar():
    centres = np.repeat(np.arange(4), 24)
    measure = fitted(centres, np.ones((len(centres), 1), bool))
    between = sum(draw(np.full(100, centre), 10 + centre) for centre in range(4)) / 4
    between = draw(np.full(100, 0), 5) - CENTRES[0] + 1.5 * between
    found = np.concatenate([measure(draw(np.arange(100) % 4, 2)), measure(between.astype(np.float32))])
    assert roc_auc_score(np.arange(200) >= 100, found) > 0.6  # with one mean for the class it is under 0.1


def test_rows_with_no_label_and_soft_targets_are_familiar_too():
    centres = np.repeat(np.arange(4), 10)
    targets = np.array([[0, 0], [1, 0], [0.2, 0.4], [1, 1]])[centres]
    assert np.median(fitted(centres, targets)(draw(np.zeros(50, int), 2))) < 0.8


def test_distances_are_exact_so_no_batch_can_change_them():
    vectors, means = (novelty._on_sphere(draw(np.arange(40), seed)) for seed in (1, 2))
    exact = pairwise_distances(vectors.astype(float), means.astype(float), metric="sqeuclidean").min(axis=1)
    assert novelty._distances(vectors, means).tolist() == exact.tolist()


def test_identical_and_zero_vectors_do_no_harm():
    for vectors in (np.ones((40, 8), np.float32), np.zeros((2, 8), np.float32)):
        measure = measure_of(TrainingProfile.fit({"pooled": vectors}, np.ones((len(vectors), 1), bool)))
        assert measure(vectors[:1]).tolist() == [0]


@pytest.mark.parametrize("kind", ["plain", "two-encoders", "multi-label", "regression", "demonstrations"])
def test_a_format_1_folder_measures_it_from_its_rows_and_only_when_asked(kind):
    model = stored(kind)
    plain = model.score(TEXTS)
    assert plain.novelty is None and not model.first.examples.features._arrays.cache_info().misses
    taught = model.score(model.first.examples.texts, novelty=True).novelty
    scores = model.score(TEXTS, novelty=True)
    assert scores.probabilities.tolist() == plain.probabilities.tolist()
    assert scores.novelty[-2:].mean() > taught.mean()
    assert model.score(TEXTS[3:4], novelty=True).novelty == scores.novelty[3]
    limited = with_limits(model, max_novelty=0.5).score(TEXTS)
    assert [label is None for label in limited.labels()] == (scores.novelty > 0.5).tolist()


@pytest.mark.parametrize("kind", ["tuned", "student"])
def test_a_folder_with_no_rows_says_how_to_get_it(kind):
    model = stored(kind)
    assert model.check_limits(max_novelty=1) is False
    with pytest.raises(MPDError, match=r"can't measure novelty.*again"):
        model.check_limits(max_novelty=0.95)


def rows_in_each_centroid(means):
    """For rows that are orthogonal unit vectors, a centroid has a coordinate for each of its rows."""
    return (means > 0).sum(axis=1)


@pytest.mark.parametrize("seed", range(20))
def test_every_centroid_averages_three_distinct_rows(seed):
    rng = np.random.default_rng(seed)
    distinct = rng.integers(3, 40)
    rows = np.concatenate([np.arange(distinct), np.zeros(rng.integers(100), int)])  # with copies of one
    targets = rng.random((distinct, rng.integers(2, 40))) < 0.1 if seed % 2 else np.eye(distinct, dtype=bool)
    profile = TrainingProfile.fit({"pooled": np.eye(distinct, dtype=np.float32)[rows]}, targets[rows])
    axes = profile.axes.reshape(distinct, -1)
    assert axes.shape[1] <= distinct // 10
    means = np.linalg.solve(
        np.eye(distinct) - axes @ axes.T, profile.means.T
    ).T  # as they were before whitening
    means[np.abs(means) < 2] = 0  # rounding
    assert rows_in_each_centroid(means).min() >= 3 and means.max() <= 2048 / 3 + 1
    assert (means > 0).any(axis=0).all()


def test_an_old_centroid_of_one_row_is_merged_and_the_others_stay():
    rows = 2048 * np.eye(16, dtype=np.float32)
    rows[:10, 0] = rows[10:, 15] = 2048  # two topics
    rows = novelty._on_sphere(rows)
    groups = np.rint([rows[4:10].mean(axis=0), rows[10:].mean(axis=0)])
    means = TrainingProfile(np.vstack([rows[:4], groups]), np.zeros(1)).anonymised().means
    assert rows_in_each_centroid(means).min() >= 3 and (means > 0).any(axis=0).all()
    assert groups[1].tolist() in means.tolist()
    assert TrainingProfile(groups, np.zeros(1)).anonymised().means is groups


@pytest.mark.slow
def test_a_masked_model_finds_gibberish_more_novel_than_a_review_in_another_style():
    subjects = "the film", "this movie", "the director 's latest", "its script", "the cast", "this sequel"
    good = "is a warm , funny delight", "keeps you smiling to the end", "finds real beauty in small moments"
    bad = "is a dull , lifeless mess", "drags on for two long hours", "never earns its cheap tears"
    texts = [f"{subject} {verdict} ." for verdict in (*good, *bad) for subject in subjects]
    labels = np.repeat(["positive", "negative"], 18)
    classifier = MPDClassifier(model="distilbert/distilroberta-base", device="cpu").fit(texts, labels)
    model = classifier._model
    asked = ["this movie is a tedious bore .", "I hated this movie.", "asdf qwer zxcv", "sdfkj weoiru"]
    familiar, reader = model.first.novelty.profile, model.first.embedder.first
    vectors = novelty.topic_vectors(reader.encoder.encode(reader.prompts(asked)[0][0]))
    scores = familiar.distances(vectors, asked, reader)
    assert scores[:2].max() < scores[2:].min()
    assert (model.score(asked, novelty=True).novelty[2:] == 1).all()
