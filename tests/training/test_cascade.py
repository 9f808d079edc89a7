"""The choice of a cascade, and its guarantee, on made-up students whose true agreement is known."""

import numpy as np
import pytest
from scipy.stats import binomtest

from mpd.training.distillation.cascade import (
    ANSWERS_ALL,
    SKIPPED,
    Point,
    Trials,
    last_proved,
    measure,
    safest_first,
    threshold_within,
)
from mpd.training.distillation.plot import curve_lines
from mpd.training.distillation.stages import Curve

COSTS = 0.001, 0.05, 1.0


def students(noises, rows, seed=0):
    """Each sees the teacher's logit through noise."""
    rng = np.random.default_rng(seed)
    teacher = 3 * rng.normal(size=rows)
    logits = teacher + np.array(noises)[:, None] * rng.normal(size=(len(noises), rows))
    return Trials(np.tanh(np.abs(logits) / 2).astype(np.float32), np.sign(logits) != np.sign(teacher))


def taken(trials, rows):
    return Trials(trials.margins[:, rows], trials.misses[:, rows])


def chosen(choosing, checking, agreement, costs=COSTS):
    curve = measure(safest_first(choosing, costs), checking, costs)
    return last_proved(curve, checking.margins.shape[1], agreement)


@pytest.mark.slow
def test_the_promise_fails_in_at_most_one_split_of_twenty(monkeypatch):
    monkeypatch.setattr("mpd.training.distillation.cascade.QUANTILES", 20)  # for time
    everything, rng, true, naive = students([3, 1.2], 20_000), np.random.default_rng(1), [], []
    for _ in range(200):
        choosing, checking = (taken(everything, rng.integers(20_000, size=size)) for size in (100, 400))
        curve = measure(safest_first(choosing, COSTS), checking, COSTS)
        unproved = [point for point in curve if point.agreement >= 0.95][-1]
        true += measure([last_proved(curve, 400, 0.95).thresholds], everything, COSTS)
        naive += measure([unproved.thresholds], everything, COSTS)
    assert np.mean([point.agreement < 0.95 for point in true]) <= 0.05
    assert np.mean([point.agreement < 0.95 for point in naive]) > 0.15  # so the bound is what keeps it
    assert np.median([point.speed for point in true]) > 2  # and not by always choosing the teacher


def test_testing_is_exact_and_stops_at_the_first_failure():
    allowed = max(k for k in range(20) if binomtest(k, 300, 0.05, "less").pvalue <= 0.05)
    curve = [Point((), (), 1 - misses / 300, 1.0) for misses in (0, allowed, allowed + 1, 1)]
    assert last_proved(curve, 300, 0.95) is curve[1] and last_proved(curve, 300, 0.999) is curve[0]


def test_a_stage_costs_for_every_text_that_reaches_it():
    trials = Trials(
        np.float32([[0.9, 0.5, 0.1, 0.1], [0, 0, 0.8, 0.2]]), np.array([[0, 1, 1, 1], [1, 1, 0, 1]])
    )
    point, alone = measure([(0.5, 0.5), (SKIPPED, ANSWERS_ALL)], trials, COSTS)
    assert (point.shares, point.agreement) == ((0.5, 0.25, 0.25), 0.75)
    assert point.speed == pytest.approx(1 / (0.001 + 0.05 / 2 + 1 / 4))
    assert alone.speed == pytest.approx(20)


def test_stages_that_do_not_pay_are_left_out():
    def thresholds(noises, agreement, costs=COSTS):
        return chosen(students(noises, 500), students(noises, 2000, seed=1), agreement, costs).thresholds

    assert thresholds([0.1, 0.1], 0.95) == (ANSWERS_ALL, SKIPPED)
    assert thresholds([3, 0.1], 0.95)[1] == ANSWERS_ALL
    assert thresholds([1.5, 0.1], 0.97, (0.001, 2.0, 1.0))[1] == SKIPPED


def test_strange_texts_are_handed_on_at_any_threshold():
    trials = students([0.1, 0.1], 1000)
    trials.margins[0, :200], trials.misses[0, :200] = -1, True
    point = chosen(trials, trials, 0.95)
    assert point.shares == pytest.approx((0.8, 0.2, 0), abs=0.01) and point.agreement > 0.97
    assert threshold_within(trials.margins[0], trials.misses[0], 0.05) == ANSWERS_ALL
    trials.margins[:] = -1
    assert chosen(trials, trials, 0.95).thresholds == (SKIPPED, SKIPPED)


def test_a_front_stage_changes_about_the_share_of_answers_that_it_may():
    seen, new = students([2], 1000), students([2], 50_000, seed=1)
    (point,) = measure([(threshold_within(seen.margins[0], seen.misses[0], 0.02),)], new, COSTS[1:])
    assert 0.97 < point.agreement < 0.99 and 0.3 < point.shares[0] < 0.7
    assert threshold_within(seen.margins[0], seen.misses[0], 0.5) == ANSWERS_ALL
    assert threshold_within(seen.margins[0], ~seen.misses[0], 0.0001) == SKIPPED


def test_the_plot_puts_each_point_at_its_agreement_and_speed():
    teacher, mixed = Point((SKIPPED,), (0, 1), 1.0, 1.0), Point((0.5,), (0.9, 0.1), 0.96, 10.0)
    alone = Point((ANSWERS_ALL,), (1, 0), 0.8, 100.0)
    lines = curve_lines(Curve(["static", "teacher"], [teacher, mixed], [alone], mixed, 0.9, 500, [0.01, 1]))
    (marked,), ticks = [line for line in lines if "|" in line and "@" in line], lines[13]
    assert marked.startswith(" 0.960") and marked.index("@") == ticks.index("10 ")
    assert lines[11].startswith(" 0.800") and lines[11].rindex("1") == ticks.index("100")
    assert " @     0.960      10.0   static 90%, teacher 10%" in lines
