"""Anytime-valid inference on a stream of yes-or-no events: results that hold however often they are read.

Both functions bet on the events at several odds. If the rate is no higher than assumed, a bettor's wealth is
a supermartingale, so by Ville's inequality it ever grows by 1 / α with a probability of at most α.
"""

import numpy as np

ALPHA = 0.05
ODDS_RATIOS = np.array([1.3, 1.8, 2.6, 3.5, 5, 12])  # the rises in the events' odds that are bet on
HORIZON = 2000  # events; half of the wealth is staked on a change that starts before this many
_TILTS = np.geomspace(0.003, 6, 16)  # log odds ratios; each gives the tightest bound at some count


def rate_has_risen(events: np.ndarray, rate: float, wealth: np.ndarray, seen: int) -> tuple[bool, np.ndarray]:
    """Test whether `events[N]`, which follow `seen` others, have become more frequent than `rate`.

    Returns the verdict and the new `wealth`, which starts as zeros like `ODDS_RATIOS`. While the rate is at
    most `rate`, the verdict is ever true with a probability of at most `ALPHA`.

    This is the Shiryaev-Roberts statistic, with weights that sum to 1. A new stake is placed at every event,
    so a long good past hardly delays the verdict.
    """
    gains = events[:, None] * np.log(ODDS_RATIOS) - np.log1p(rate * (ODDS_RATIOS - 1))
    growth = gains.cumsum(axis=0)
    times = HORIZON + seen + np.arange(len(events), dtype=float)
    stakes = np.log(HORIZON / (times * (times + 1)) / len(ODDS_RATIOS))[:, None] - (growth - gains)
    with np.errstate(divide="ignore"):
        logs = growth + np.logaddexp.accumulate(np.vstack([np.log(wealth), stakes]))[1:]
    if np.logaddexp.reduce(logs, axis=1).max() >= -np.log(ALPHA):
        return True, np.zeros_like(wealth)
    return False, np.exp(logs[-1])


def lower_bound(events: float, trials: float) -> float:
    """A confidence sequence: the mean rate so far is ever below it with a probability of at most `ALPHA`.

    It holds for a rate that drifts too, as a Bernoulli's cumulant function is concave in its rate.
    """
    if not trials:
        return 0.0
    needed = np.log(len(_TILTS) / ALPHA)
    return max(0.0, float((np.expm1((_TILTS * events - needed) / trials) / np.expm1(_TILTS)).max()))
