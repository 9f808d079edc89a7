"""The audit's statistics, on simulated streams."""

import numpy as np
import pytest
from scipy.stats import beta

from mpd.evaluation.sequential import ALPHA, HORIZON, ODDS_RATIOS, lower_bound, rate_has_risen

FRESH = np.zeros(len(ODDS_RATIOS))


def trips(misses):
    return rate_has_risen(misses, 0.05, FRESH, 0)[0]


@pytest.mark.parametrize("good_texts", [0, 2000])
def test_a_fall_from_96_to_85_percent_is_found_within_300_texts(good_texts):
    rng, rates = np.random.default_rng(0), np.repeat([0.04, 0.15], [good_texts, 300])
    assert np.mean([trips(rng.random(len(rates)) < rates) for _ in range(200)]) >= 0.95


@pytest.mark.parametrize(("rate", "texts", "runs"), [(0.04, 100_000, 25), (0.05, 2000, 400)])
def test_a_promise_that_holds_is_seldom_called_broken(rate, texts, runs):
    rng = np.random.default_rng(1)
    assert np.mean([trips(rng.random(texts) < rate) for _ in range(runs)]) < ALPHA


def test_the_wealth_is_that_of_the_plain_recursion_however_the_stream_is_cut():
    misses, expected = np.random.default_rng(2).random(200) < 0.08, FRESH
    for time, miss in enumerate(misses, HORIZON):
        stake = HORIZON * (1 / time - 1 / (time + 1)) / len(ODDS_RATIOS)
        higher = 0.05 * ODDS_RATIOS / (0.95 + 0.05 * ODDS_RATIOS)
        expected = (expected + stake) * (higher / 0.05 if miss else (1 - higher) / 0.95)
    wealth = FRESH
    for start in range(0, 200, 7):
        _, wealth = rate_has_risen(misses[start : start + 7], 0.05, wealth, start)
    np.testing.assert_allclose(wealth, expected)


def test_the_bound_holds_at_every_look_while_the_rate_drifts():
    rng, rates, looks = np.random.default_rng(3), np.linspace(0.99, 0.8, 1000), np.arange(10, 1001, 10)

    def ever_wrong():
        counts = (rng.random(1000) < rates).cumsum()
        return any(lower_bound(counts[n - 1], n) > rates[:n].mean() for n in looks)

    assert np.mean([ever_wrong() for _ in range(100)]) < ALPHA


@pytest.mark.parametrize("texts", [100, 10_000, 1_000_000])
def test_the_bound_is_under_three_times_as_wide_as_one_for_a_single_look(texts):
    agreed = 0.96 * texts
    exact = beta.ppf(ALPHA, agreed, texts - agreed + 1)
    assert 1 < (0.96 - lower_bound(agreed, texts)) / (0.96 - exact) < 3
    assert lower_bound(0, 0) == lower_bound(0, texts) == 0
