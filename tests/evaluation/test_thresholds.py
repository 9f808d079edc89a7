"""A proved threshold, on made-up answers whose true accuracy is known."""

import numpy as np
import pytest

from mpd.evaluation.bounds import proved_threshold


@pytest.mark.parametrize("rows", [150, 1000])
def test_the_promise_fails_no_more_often_than_is_stated(rows):
    # An answer of confidence c is right with chance c, so those above t are right (1 + t) / 2 of the time.
    rng, found = np.random.default_rng(0), []
    for _ in range(300):
        confidences = rng.uniform(0.5, 1, rows)
        found.append(proved_threshold(confidences, rng.random(rows) < confidences, 0.85, 0.9))
    proved = np.array([threshold for threshold in found if threshold is not None])
    assert (proved < 0.7).sum() <= 0.1 * len(found)
    assert len(proved) > 150 and np.median(proved) < (0.82 if rows == 150 else 0.75)


def test_rows_of_one_confidence_stand_or_fall_together():
    right = np.arange(400) < 300
    assert proved_threshold(np.ones(400), right, 0.9) is None
    assert proved_threshold(np.where(right, 1.0, 0.6), right, 0.9) == 1


def test_too_few_rows_prove_nothing():
    confidences = np.linspace(0.5, 1, 59)
    assert proved_threshold(confidences, np.ones(59, bool), 0.95) == 0.5
    assert proved_threshold(confidences[1:], np.ones(58, bool), 0.95) is None
    assert proved_threshold(np.zeros(0), np.zeros(0, bool), 0.95) is None
