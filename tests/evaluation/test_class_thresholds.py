"""Thresholds for single classes and estimates of shares, on simulated scores whose truth is known."""

import numpy as np
import pytest
from sklearn import metrics

from mpd import MPDError
from mpd.evaluation.bounds import accuracy_threshold
from mpd.evaluation.class_thresholds import prove_class_thresholds
from mpd.evaluation.metrics import are_right, evaluate, precision_recall
from mpd.evaluation.shares import bin_counts, confusion_counts, estimate_shares
from mpd.inference.scores import Limits, Scores
from mpd.tasks.label_space import LabelSpace, MultiLabel

SPACE = LabelSpace(["ham", "scam", "spam"])


def draw(rows, seed, shares=(0.85, 0.05, 0.1), space=SPACE):
    """Labels, and the scores of a classifier that takes the classes for equally common."""
    rng = np.random.default_rng(seed)
    truth = rng.choice(3, rows, p=shares)
    logits = 2.5 * (2.5 * np.eye(3)[truth] + rng.normal(size=(rows, 3))) - 3
    probabilities = space.probabilities(logits).astype(np.float32)
    labels = [space.classes[c] if space.exclusive else [space.classes[c]] for c in truth]
    return labels, Scores(space, probabilities, probabilities, np.zeros(rows, bool))


def prove(labels, scores, distinct=None, **promise):
    distinct = np.ones(len(labels), bool) if distinct is None else distinct
    return prove_class_thresholds(labels, scores, distinct, {"confidence": 0.9, **promise})


@pytest.mark.slow
@pytest.mark.parametrize("space", [SPACE, MultiLabel(SPACE.classes)])
def test_promises_fail_no_more_often_than_their_confidence_allows(space):
    labels, later = draw(40_000, 1000, space=space)
    truth, found = space.targets(labels), []
    for seed in range(100):
        thresholds = prove(
            *draw(1500, seed, space=space), min_recall=[["scam", 0.9]], min_precision=[["spam", 0.7]]
        )
        given = space.given(later.probabilities, thresholds)
        found.append((given[truth[:, 1], 1].mean(), truth[given[:, 2], 2].mean()))
    assert ((np.array(found) < (0.9, 0.7)).mean(axis=0) <= 0.15).all()
    assert (np.mean(found, axis=0) < (0.97, 0.8)).all()  # and they are not kept by needless caution


def test_copies_are_no_evidence_and_refused_texts_are_not_found():
    labels, scores = draw(2000, 0)
    with pytest.raises(MPDError, match=r"recall of 90% for 'scam'.* at least 22.* --min-recall scam=0\.\d"):
        prove(labels, scores, np.arange(2000) < 200, min_recall=[["scam", 0.9]])
    with pytest.raises(MPDError, match="unreadable or past the limit of novelty"):
        prove(
            labels,
            scores.changed(unreadable=np.arange(2000) % 4 == 0, limits=Limits(max_novelty=1)),
            min_recall=[["scam", 0.9]],
        )


def test_a_recall_and_a_precision_share_one_threshold_or_are_refused():
    labels, scores = draw(3000, 0)
    both = prove(labels, scores, min_recall=[["spam", 0.8]], min_precision=[["spam", 0.7]])
    found = evaluate(labels, scores.changed(limits=Limits(class_thresholds=both)))["classes"][2]
    assert len(both) == 1 and found["recall"] > 0.8 and found["precision"] > 0.7
    with pytest.raises(MPDError, match="can't promise both for 'spam'"):
        prove(labels, scores, min_recall=[["spam", 0.97]], min_precision=[["spam", 0.9]])


def test_the_last_of_all_classes_takes_the_rest():
    labels, scores = draw(3000, 0)
    thresholds = prove(labels, scores, min_recall=[["scam", 0.8], ["spam", 0.8], ["ham", 0.9]])
    found = evaluate(labels, scores.changed(limits=Limits(class_thresholds=thresholds)))["classes"]
    assert thresholds[-1] == (0, 0) and (np.array([one["recall"] for one in found]) > (0.9, 0.8, 0.8)).all()
    with pytest.raises(MPDError, match=r"for 'ham'.* are given 'scam' or 'spam' first"):
        prove(labels, scores, min_recall=[["scam", 0.8], ["spam", 0.8], ["ham", 0.998]])


def test_an_accuracy_is_proved_without_refusing_a_flagged_text():
    labels, scores = draw(4000, 0, (0.45, 0.1, 0.45))
    thresholds = prove(labels, scores, min_recall=[["scam", 0.92]])
    scores = scores.changed(limits=Limits(class_thresholds=thresholds))
    right = are_right(labels, scores.predictions)
    target = right.mean()
    threshold = accuracy_threshold(scores.confidence, right, np.ones(4000, bool), scores.flagged, target)
    refused = scores.refused(threshold)
    assert refused.any() and right[~refused].mean() > target
    assert (scores.flagged & (scores.confidence < threshold)).any() and not scores.given[refused, 1].any()


def test_average_precision_and_its_curve_are_scikit_learn_s():
    labels, scores = draw(500, 0)
    scores = scores.changed(probabilities=scores.probabilities.round(2))  # with ties
    found, truth = evaluate(labels, scores), SPACE.targets(labels)
    expected = metrics.average_precision_score(truth, scores.probabilities, average=None)
    assert [one["average_precision"] for one in found["classes"]] == pytest.approx(expected)
    assert found["majority_accuracy"] == labels.count("ham") / 500
    precision, recall, _ = metrics.precision_recall_curve(truth[:, 1], scores.probabilities[:, 1])
    ours = precision_recall(scores.probabilities[:, 1], truth[:, 1])
    np.testing.assert_allclose(ours, [precision[-2::-1], recall[-2::-1]])


def test_shares_are_estimated_from_rows_with_other_shares():
    errors, covered, plain = [], [], []
    for seed in range(30):
        confusion = confusion_counts(*draw(900, seed, (1 / 3,) * 3))
        labels, scores = draw(3000, 100 + seed, (0.9, 0.03, 0.07))
        found = estimate_shares(SPACE.classes, confusion, bin_counts(scores.probabilities))[1]
        share = labels.count("scam") / 3000
        errors.append(abs(found["share"] - share))
        covered.append(found["interval"][0] <= share <= found["interval"][1])
        plain.append(abs(scores.predictions.count("scam") / 3000 - share))
    assert np.mean(errors) < 0.01 < 0.025 < np.mean(plain) and np.mean(covered) >= 0.9


def test_no_share_is_estimated_from_scores_that_say_nothing():
    labels, scores = draw(60, 0, (1 / 3,) * 3)
    counts = bin_counts(scores.probabilities)
    assert estimate_shares(SPACE.classes, confusion_counts(sorted(labels), scores), counts) == []
    assert estimate_shares(SPACE.classes, [counts.tolist()] * 3, counts) == []
    assert confusion_counts(["ham"] * 60, scores) is None
