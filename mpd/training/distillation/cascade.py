"""Choosing a cascade's stages and thresholds, with a guarantee on its agreement with the teacher.

The validation rows put cascades in an order, from the safest to the fastest. The test rows then test them
in that order, each by an exact binomial bound, until one fails. This is fixed-sequence testing: a cascade
that breaks the promise is accepted only if the first such in the order passes its test, so the chance of
that is at most 5%, however many are tried. Nothing here knows of models or texts.

A negative margin marks a text that is out of a student's distribution. It is handed on at any threshold.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product, takewhile

import numpy as np

from mpd.evaluation.bounds import allowed_misses
from mpd.tasks.label_space import MultiLabel
from mpd.training.logistic import fit_logistic

SKIPPED = math.inf  # the threshold of a student that is left out
ANSWERS_ALL = 0.0  # that of a student which hands on only texts with a negative margin
LAST = -math.inf  # that of a student which hands on nothing
QUANTILES = 50  # of a student's margins, tried as thresholds
RISK_STEP = 0.002  # of expected disagreement, between one cascade in the order and the next
RISK_PRIOR = 5.0  # the prior standard deviation, in the logistic regression of misses on margins
EARLY_MISSES = 0.15  # of the misses that are allowed, the share that students before the last may spend

Thresholds = tuple[float, ...]  # for each student: it answers the texts whose margin is at least this


@dataclass(frozen=True)
class Trials:
    """How S students, the fastest first, did on N rows."""

    margins: np.ndarray  # [S, N] float32
    misses: np.ndarray  # [S, N], whether the answer differs from the teacher's, or the probability of that


@dataclass(frozen=True)
class Point:
    """A cascade, and how it did on some rows."""

    thresholds: Thresholds
    shares: tuple[float, ...]  # of the rows, that each student and then the teacher answered
    agreement: float
    speed: float  # as a multiple of the teacher's, from the stages' costs and the rows that reach each


def measure(cascades: Sequence[Thresholds], trials: Trials, costs: Sequence[float]) -> list[Point]:
    """Run cascades on the rows. `costs` are the seconds per text of each student, then the teacher."""
    rows = trials.margins.shape[1]
    waiting = np.ones((len(cascades), rows), bool)
    shares, misses, seconds = [], np.zeros(len(cascades)), np.zeros(len(cascades))
    for student, thresholds in enumerate(np.array(cascades, np.float32).T):
        answered = waiting & (trials.margins[student] >= thresholds[:, None])
        seconds += costs[student] * waiting.mean(axis=1) * (thresholds != SKIPPED)
        misses += answered @ trials.misses[student].astype(np.float32)
        shares.append(answered.mean(axis=1))
        waiting &= ~answered
    shares.append(waiting.mean(axis=1))
    speeds = costs[-1] / (seconds + costs[-1] * shares[-1])
    by_cascade = map(tuple, np.transpose(shares).tolist())
    return list(map(Point, cascades, by_cascade, (1 - misses / rows).tolist(), speeds.tolist()))


def safest_first(validation: Trials, costs: Sequence[float]) -> list[Thresholds]:
    """For each step of expected disagreement, the fastest cascade. The first is the teacher alone."""
    expected = Trials(validation.margins, np.array(list(map(_risks, validation.margins, validation.misses))))
    choices = [[SKIPPED, *values] for values in _thresholds(np.maximum(validation.margins, 0))]
    hands_on = [bool((margins < 0).any()) for margins in validation.margins]
    cascades = dict.fromkeys(_trimmed(thresholds, hands_on) for thresholds in product(*choices))
    points = measure(list(cascades), expected, costs)
    fastest: dict[int, Point] = {}
    order = [points[0]]
    for point in sorted(points[1:], key=lambda point: point.speed):
        fastest[math.ceil((1 - point.agreement) / RISK_STEP)] = point
    for _, point in sorted(fastest.items()):
        if point.speed > order[-1].speed:
            order.append(point)
    return [point.thresholds for point in order]


def every_cascade(trials: Trials, costs: Sequence[float], partial: bool) -> list[Point]:
    """The cascades, with their expected agreement. One may end in a student, whose threshold is then `LAST`.

    Without `partial`, a stage answers every text or none, and the misses may be any differences up to 1.
    """
    clipped, choices = np.maximum(trials.margins, 0), [[SKIPPED, LAST] for _ in trials.margins]
    if partial:
        trials = Trials(trials.margins, np.array(list(map(_risks, clipped, trials.misses))))
        choices = [[*ends, *values] for ends, values in zip(choices, _thresholds(clipped), strict=True)]
    ended = (one[: one.index(LAST) + 1] if LAST in one else one for one in product(*choices))
    return measure(
        [(*one, *[SKIPPED] * (len(choices) - len(one))) for one in dict.fromkeys(ended)], trials, costs
    )


def measure_worst(
    cascades: Sequence[Thresholds], tests: Sequence[Trials], costs: Sequence[float]
) -> list[Point]:
    """Each cascade's shares and speed on the first test set, with its lowest agreement on any."""
    curves = [measure(cascades, trials, costs) for trials in tests]
    return [
        replace(points[0], agreement=min(p.agreement for p in points)) for points in zip(*curves, strict=True)
    ]


def fastest_proved(
    order: Sequence[Thresholds], tests: Sequence[Trials], costs: Sequence[float], agreement: float
) -> int:
    """The place in `order` of the last cascade before one fails on any of the test sets."""
    proved = (last_proved(measure(order, one, costs), one.margins.shape[1], agreement) for one in tests)
    return min(order.index(point.thresholds) for point in proved)


def last_proved(curve: Sequence[Point], rows: int, agreement: float) -> Point:
    """Of cascades in their order, measured on that many test rows, the last before one fails its test."""
    allowed = allowed_misses(rows, agreement)
    passed = takewhile(lambda point: round((1 - point.agreement) * rows) <= allowed, curve[1:])
    return [curve[0], *passed][-1]  # the teacher alone needs no proof


def threshold_within(margins: np.ndarray, misses: np.ndarray, share: float) -> float:
    """The lowest threshold at which a student is expected to miss on at most `share` of all rows."""
    order = np.argsort(-margins, kind="stable")[: (margins >= 0).sum()]
    answered = np.searchsorted(_risks(margins, misses)[order].cumsum(), share * len(margins), side="right")
    if answered == len(order):
        return ANSWERS_ALL
    return float(margins[order[answered - 1]]) if answered else SKIPPED


def thresholds_within(tests: Sequence[Trials], allowed: Sequence[int]) -> Thresholds:
    """The lowest thresholds at which the students miss on at most `allowed` rows of each test set.

    A lower threshold for the last student can only add misses, so this is fixed-sequence testing too.
    """
    thresholds: list[float] = []
    for student in range(count := len(tests[0].margins)):
        lowest, share = ANSWERS_ALL, 1 if student == count - 1 else EARLY_MISSES
        for trials, most in zip(tests, allowed, strict=True):
            stage = answering_stage(trials.margins[:student], thresholds)
            spent = sum(int(trials.misses[earlier, stage == earlier].sum()) for earlier in range(student))
            missed = np.sort(trials.margins[student, (stage == student) & trials.misses[student]])[::-1]
            if (room := int(share * most) - spent) < len(missed):
                lowest = max(lowest, float(np.nextafter(missed[room], np.float32(2))))
        thresholds.append(lowest)
    return tuple(thresholds)


def answering_stage(margins: np.ndarray, thresholds: Sequence[float]) -> np.ndarray:
    """`[N]`, from `margins[S, N]`: the index of the student that answers each row, or S for the teacher."""
    sure = margins >= np.array(thresholds, np.float32)[:, None]
    return np.vstack([sure, np.ones(margins.shape[1], bool)]).argmax(axis=0)


def _thresholds(margins: np.ndarray) -> list[list[float]]:
    """Those that are tried for each student, from `margins[S, N]` of 0 or more."""
    quantiles = np.quantile(margins, np.arange(1, QUANTILES) / QUANTILES, axis=1, method="higher").T
    return [np.union1d(values, [ANSWERS_ALL]).tolist() for values in quantiles]


def _trimmed(thresholds: Thresholds, hands_on: Sequence[bool]) -> Thresholds:
    """Skip the students that no text reaches. `hands_on` says which students had a negative margin."""
    final = [
        threshold == ANSWERS_ALL and not some for threshold, some in zip(thresholds, hands_on, strict=True)
    ]
    end = final.index(True) + 1 if any(final) else len(thresholds)
    return (*thresholds[:end], *[SKIPPED] * (len(thresholds) - end))


def _risks(margins: np.ndarray, misses: np.ndarray) -> np.ndarray:
    """Each row's probability of a miss, by logistic regression on its margin. Raw misses are too noisy."""
    risks, rows = np.zeros(len(margins)), margins >= 0  # the student never answers the other rows
    if rows.any():
        gaps = np.arctanh(np.minimum(margins[rows], 1 - 1e-6))  # with two classes, half the logits' gap
        features = np.column_stack([gaps / max(gaps.std(), 1e-6), np.ones_like(gaps)])
        space = MultiLabel(["miss"])
        weights = fit_logistic([features], misses[rows, None], space, penalty=RISK_PRIOR**-2)
        risks[rows] = space.probabilities(features @ weights)[:, 0]
    return risks
