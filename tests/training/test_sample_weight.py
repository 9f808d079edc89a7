"""`fit(sample_weight=...)`."""

import numpy as np
import pytest
from sklearn.utils.validation import has_fit_parameter

from mpd import MPDClassifier, MPDError
from tests import tiny

TEXTS, LABELS = tiny.examples()
SWAPPED = [{"food": "sport", "sport": "food"}.get(label, label) for label in LABELS]
NEW, TRUTH = tiny.examples(20, seed=5)


@pytest.mark.parametrize("kind", ["roberta", "sentence"])  # fitted by ridge, and by logistic regression
@pytest.mark.parametrize("listed", [False, True])
def test_the_heavier_of_two_labels_wins(tiny_model, kind, listed):
    form = (lambda labels: [[label] for label in labels]) if listed else list
    names = {"food": "a1", "sport": "a2", "weather": "a3"}
    labels, count = form(names[label] for label in LABELS + SWAPPED), len(TEXTS)
    for weights, expected in ([9, 1], LABELS), ([1, 9], SWAPPED):
        fitted = MPDClassifier(model=tiny_model(kind)).fit(
            TEXTS * 2, labels, sample_weight=np.repeat(weights, count)
        )
        likeliest = fitted.classes_[fitted.predict_proba(TEXTS).argmax(axis=1)]
        assert np.mean(likeliest == [names[label] for label in expected]) > 0.9


def test_equal_weights_change_nothing_and_zero_leaves_a_row_out(tiny_model):
    plain = MPDClassifier(model=tiny_model()).fit(TEXTS, LABELS)
    weighted = MPDClassifier(model=tiny_model()).fit(
        [" ", *TEXTS, "soup"],
        ["food", *LABELS, "junk"],
        sample_weight=[7, *[0.01] * len(TEXTS), 0],
        skip_blank=True,
    )
    assert has_fit_parameter(plain, "sample_weight")
    np.testing.assert_array_equal(weighted.predict_proba(NEW), plain.predict_proba(NEW))


def test_weights_are_kept_for_added_rows(tiny_model, tmp_path):
    weights = np.repeat([1, 9], len(TEXTS))
    names = {"food": "a1", "sport": "a2", "weather": "a3"}
    labels = [names[label] for label in LABELS + SWAPPED]
    MPDClassifier(model=tiny_model()).fit(TEXTS * 2, labels, sample_weight=weights).save(tmp_path / "a")
    grown = MPDClassifier.load(tmp_path / "a").add_examples(["rain cloud"], ["a3"])
    assert grown.score(TEXTS, labels[len(TEXTS) :]) > 0.9


@pytest.mark.parametrize("weights", [[1], [-1] * 24, [np.nan] * 24, "heavy", [0] * 24, [[1] * 24]])
def test_bad_weights_are_refused(tiny_model, weights):
    with pytest.raises(MPDError, match="sample_weight"):
        MPDClassifier(model=tiny_model()).fit(TEXTS, LABELS, sample_weight=weights)


@pytest.mark.parametrize("options", [{"valid_labels": list(tiny.TOPICS)}, {}])
def test_a_heavy_row_that_is_left_out_does_not_lighten_the_others(tiny_model, options):
    plain = MPDClassifier(model=tiny_model("sentence")).fit(TEXTS, LABELS)
    weighted = MPDClassifier(model=tiny_model("sentence"), **options).fit(
        [*TEXTS, "soup"], [*LABELS, "junk"], sample_weight=[*[1] * len(TEXTS), 10_000]
    )
    if not options:
        weighted.add_examples(remove=["junk"])
    np.testing.assert_allclose(weighted.predict_proba(NEW), plain.predict_proba(NEW), atol=1e-4)


def test_a_recipe_that_would_ignore_weights_refuses_them(tiny_model):
    with pytest.raises(MPDError, match="Leave out sample_weight"):
        MPDClassifier(model=tiny_model(), recipe="paper").fit(TEXTS, LABELS, sample_weight=range(1, 25))
