"""From probabilities to answers."""

from dataclasses import replace

import numpy as np
import pytest

from mpd import MPDError
from mpd.inference.scores import Scores
from mpd.tasks.label_space import LabelSpace, MultiLabel, Regression

PROBABILITIES = np.array([[0.7, 0.2, 0.1], [0.1, 0.4, 0.5], [0.05, 0.9, 0.05]])
SCORES = Scores(
    LabelSpace([10, 2, "c"]), PROBABILITIES, PROBABILITIES, np.zeros(3, bool), np.array([0.99, 0.1, 0.5])
)


def test_the_margin_of_each_kind():
    np.testing.assert_allclose(SCORES.cascade_margin, [0.5, 0.1, 0.85])
    np.testing.assert_allclose(replace(SCORES, space=MultiLabel([10, 2, "c"])).cascade_margin, [0.4, 0, 0.8])
    ends = np.array([[0.5, 0.5], [0.1, 0.9]])
    np.testing.assert_allclose(Scores(Regression([0, 5]), ends, ends, np.zeros(2)).cascade_margin, [0, 0.8])


def test_stored_limits_apply_unless_others_are_given():
    limited = SCORES.with_limits(0.6, 0.95)
    assert SCORES.labels() == limited.labels(0, 1) == [10, "c", 2]
    assert limited.labels() == [None, None, 2]
    assert limited.labels(threshold=0) == [None, "c", 2]
    assert limited.labels(max_novelty=1) == [10, None, 2]


def test_records_keep_the_classes_types_and_add_only_what_was_measured():
    assert SCORES.records(top_k=2)[1] == {
        "label": "c",
        "confidence": 0.5,
        "probabilities": {"c": 0.5, 2: 0.4},
        "cut": False,
        "novelty": 0.1,
    }
    assert list(replace(SCORES, novelty=None).records()[0]) == ["label", "confidence", "probabilities", "cut"]


@pytest.mark.parametrize("value", [{"a": 0.5}, "0.5", -0.1, 1.1, float("nan"), [0.5]])
@pytest.mark.parametrize("name", ["threshold", "max_novelty"])
def test_a_limit_is_a_number_from_0_to_1(name, value):
    with pytest.raises(MPDError, match=f"{name}.* from 0 to 1"):
        SCORES.labels(**{name: value})


def test_a_regression_refuses_a_threshold_which_would_blank_the_middle_of_its_scale():
    ends = np.array([[0.5, 0.5]])
    scores = Scores(Regression([0, 5]), ends, ends, np.zeros(1))
    assert scores.labels() == scores.labels(0) == [2.5]
    with pytest.raises(MPDError, match="regression takes no threshold"):
        scores.labels(0.6)
