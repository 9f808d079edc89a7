"""Trying students as the stages of a cascade, and joining those that were chosen."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpd.encoders.static import ARCHITECTURE
from mpd.evaluation.bounds import allowed_misses
from mpd.texts import Text
from mpd.training.distillation.cascade import (
    SKIPPED,
    Point,
    Thresholds,
    Trials,
    fastest_proved,
    measure_worst,
    safest_first,
    threshold_within,
)
from mpd.training.distillation.frozen import token_work
from mpd.training.distillation.pool import Answers, Pool, differing

FIRST_BATCH, TIMED_SECONDS = 8, 0.25  # a stage is timed on ever more texts, until they take this long
SMALL_POOL = 0.6  # a pool is called small if its bound allows under this share of the misses that were asked
SAVING = 15  # times less work than the teacher; about 10 times less time, as small models are less efficient
FRONT_CHANGES = 0.01  # the share of a tuned student's answers that a static one in front of it may change

log = logging.getLogger("mpd")


@dataclass(frozen=True)
class Curve:
    """Agreement against speed, on the test rows."""

    names: list[str]  # of the students, and then the teacher
    cascades: list[Point]  # in the order in which they were tested, from the teacher alone
    students: list[Point]  # each by itself
    chosen: Point
    promised: float
    rows: int
    costs: list[float]  # the seconds that a text took in each stage


def build_cascade(
    students: Sequence[Trained], teacher: Trained, pool: Pool, agreement: float
) -> tuple[Trained, Curve]:
    """The fastest cascade that is proved to reach the agreement. `students` come fastest first."""
    stages, rows = [*students, teacher.without_rows()], len(pool.checking)
    costs = [_seconds_per_text(stage.predictor, pool.choosing.texts) for stage in stages]
    order = safest_first(trials_on(students, pool.choosing), costs)
    tests = [trials_on(students, test) for test in pool.tests]
    cascades = measure_worst(order, tests, costs)
    chosen = cascades[fastest_proved(order, tests, costs, agreement)]
    _warn_if_small(rows, agreement, chosen is cascades[0])

    alone = np.where(np.eye(len(students), dtype=bool), -np.inf, SKIPPED).tolist()
    plain = measure_worst(list(map(tuple, alone)), tests, costs)
    names = [*map(_name, students), "teacher"]
    facts = {
        "promised_agreement": float(agreement),
        "cascade_agreement": round(chosen.agreement, 4),
        "held_out_rows": rows,
        "times_as_fast": round(chosen.speed, 1),
    }
    cascade = _joined(stages, chosen.thresholds)
    cascade = replace(cascade, choices=cascade.choices | facts)
    return cascade, Curve(names, cascades, plain, chosen, agreement, rows, costs)


def needs_front(small: Trained, teacher: Trained, pool: Pool) -> bool:
    """Whether the student saves too little alone. Work is counted, not timed, so every machine agrees."""

    def work(predictor: Predictor) -> int:
        prompts = predictor.prepare(pool.choosing.texts).prompts
        passes = zip(pass_encoders(predictor.readers), prompts, strict=True)
        return sum(token_work(encoder.spec) * int(rows.lengths.sum()) for encoder, rows in passes)

    # A regression's margin says nothing of how far its number can be trusted.
    return teacher.predictor.kind != "regression" and work(teacher.predictor) < SAVING * work(small.predictor)


def with_front(static: Trained, small: Trained, pool: Pool) -> Trained:
    """Put the static student in front of the small one, to answer where the two almost surely agree."""
    texts = pool.choosing.texts
    trials = trials_on([static], Answers(texts, small.predictor.score(texts).probabilities))
    threshold = threshold_within(trials.margins[0], trials.misses[0], FRONT_CHANGES)
    return _joined([static, small], (threshold,))


def trials_on(students: Sequence[Trained], rows: Answers) -> Trials:
    """Each student's margins on the rows, and where it differs from the teacher."""
    scores = [student.predictor.score(rows.texts) for student in students]
    misses = [differing(found.probabilities, rows.probabilities, found.kind) for found in scores]
    margins = [student.predictor.margins(found) for student, found in zip(students, scores, strict=True)]
    return Trials(np.array(margins), np.array(misses))


def _joined(stages: Sequence[Trained], thresholds: Thresholds) -> Trained:
    """The cascade of the students that are not skipped. The last stage always stays, for strange texts."""
    cascade = stages[-1]
    for stage, threshold in reversed(list(zip(stages[:-1], thresholds, strict=True))):
        if threshold != SKIPPED:
            cascade = stage.handing_off(threshold, cascade)
    return cascade


def _seconds_per_text(predictor: Predictor, texts: Sequence[Text]) -> float:
    # A first call is slower, and a static student's first on many texts builds its tables.
    predictor.score(texts if predictor.short_cut() else texts[-1:])
    count = FIRST_BATCH
    while True:
        start = time.perf_counter()
        predictor.score(texts[:count])
        seconds = time.perf_counter() - start
        if seconds >= TIMED_SECONDS or count >= len(texts):
            return seconds / len(texts[:count])
        count *= 4


def _name(student: Trained) -> str:
    spec = student.predictor.readers[0].encoder.spec
    return ARCHITECTURE if spec.architecture == ARCHITECTURE else spec.model.rpartition("/")[2]


def _warn_if_small(rows: int, agreement: float, teacher_alone: bool) -> None:
    allowed = allowed_misses(rows, agreement)
    if teacher_alone:
        log.warning(
            "Nothing faster could be proved to agree on %g of texts, so this is the teacher.", agreement
        )
    if allowed < SMALL_POOL * (1 - agreement) * rows:
        log.warning(
            "The pool is small for this promise. To prove %g on %d test rows, a cascade must agree on "
            "%.3f of them. With more texts it could be faster.",
            agreement,
            rows,
            1 - allowed / rows,
        )
