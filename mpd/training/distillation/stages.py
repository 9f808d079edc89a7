"""Trying students as the stages of a cascade, and joining those that were chosen."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpd.dataset import Dataset
from mpd.evaluation.bounds import allowed_misses
from mpd.evaluation.timing import seconds_per_text
from mpd.inference.hosted import LLM
from mpd.inference.model import Model
from mpd.inference.stage import Stage
from mpd.training.distillation.cascade import (
    LAST,
    SKIPPED,
    Point,
    Thresholds,
    Trials,
    answering_stage,
    fastest_proved,
    measure_worst,
    safest_first,
    threshold_within,
)
from mpd.training.distillation.pool import Splits
from mpd.training.distillation.savings import Savings
from mpd.training.distillation.student import stage_name
from mpd.training.distillation.teacher import TIMED_SECONDS, Teacher, token_work

SMALL_POOL = 0.6  # a pool is small if its bound allows under this share of the misses that were asked for
# A small student gets no static stage if it needs this many times less time, or arithmetic, than its teacher.
TIME_SAVING, WORK_SAVING = 10, 15
STATIC_MISSES = 0.01  # the share of a small student's answers that a static stage before it may change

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

    def summary(self) -> dict[str, float]:
        return {
            "promised_agreement": float(self.promised),
            "cascade_agreement": round(self.chosen.agreement, 4),
            "held_out_rows": self.rows,
            "times_as_fast": round(self.chosen.speed, 1),
        }


@dataclass(frozen=True)
class Distilled:
    model: Model
    curve: Curve | None = None  # of a cascade: agreement against speed
    savings: Savings | None = None  # of a cascade with one class a text, and of what learnt from a log


def build_cascade(
    students: Sequence[Stage], teacher: Teacher, splits: Splits, agreement: float
) -> tuple[Model, Curve, Savings | None]:
    """The fastest cascade that is proved to reach the agreement. `students` come fastest first."""
    assert teacher.hints.model
    texts, rows = splits.validation.texts, len(splits.test)
    costs = [*(seconds_per_text(student, texts, TIMED_SECONDS) for student in students), teacher.cost(texts)]
    order = safest_first(trials_on(students, splits.validation), costs)
    tests = [trials_on(students, test) for test in splits.tests]
    cascades = measure_worst(order, tests, costs)
    chosen = cascades[fastest_proved(order, tests, costs, agreement)]
    _warn_if_small(rows, agreement, chosen is cascades[0])

    one_each = np.where(np.eye(len(students), dtype=bool), LAST, SKIPPED).tolist()
    alone = measure_worst(list(map(tuple, one_each)), tests, costs)
    names = [stage_name(student.embedder.first) for student in students]
    curve = Curve([*names, "teacher"], cascades, alone, chosen, agreement, rows, costs)
    model = _cascade(students, chosen.thresholds, last_stage(teacher.hints.model))
    is_llm = model.stages[-1].recipe == LLM
    return model, curve, _savings(students, curve, splits, is_llm) if teacher.space.kind == "single" else None


def last_stage(teacher: Model) -> Stage:
    """The teacher without its training rows, unless it is an LLM, which is shown them."""
    return teacher.first if teacher.first.recipe == LLM else teacher.without_rows().first


def needs_static_stage(small: Stage, teacher: Teacher, splits: Splits) -> bool:
    """Whether the small student alone is too little faster than the teacher."""
    texts = splits.validation.texts

    def work(stage: Stage) -> int:
        passes = zip(stage.embedder.pass_encoders, stage.embedder.tokenize(texts).prompts, strict=True)
        return sum(token_work(encoder.spec) * int(prompts.lengths.sum()) for encoder, prompts in passes)

    if teacher.space.kind == "regression":  # its margin does not say how far its number can be trusted
        return False
    # Counting, unlike timing, gives the same student on every machine.
    if (model := teacher.hints.model) and not model.first.hosted:
        return work(model.first) < WORK_SAVING * work(small)
    return teacher.cost(texts) < TIME_SAVING * seconds_per_text(small, texts, TIMED_SECONDS)


def static_then_small(static: Stage, small: Stage, splits: Splits) -> Model:
    """A cascade in which the static student answers where it almost surely agrees with the small one."""
    rows = splits.validation
    trials = trials_on([static], replace(rows, probabilities=small.score(rows.texts).probabilities))
    return _cascade([static], (threshold_within(trials.margins[0], trials.misses[0], STATIC_MISSES),), small)


def trials_on(students: Sequence[Stage], rows: Dataset) -> Trials:
    """Each student's margins on the rows, and where it differs from the teacher."""
    scores = [student.score(rows.texts) for student in students]
    misses = [rows.space.disagree(found.probabilities, rows.probabilities) for found in scores]
    return Trials(np.array([found.cascade_margin for found in scores]), np.array(misses))


def _cascade(students: Sequence[Stage], thresholds: Thresholds, last: Stage) -> Model:
    """The students that are not skipped, and then `last`, which always stays for unfamiliar texts."""
    stages = [
        replace(one, min_margin=float(margin)) for one, margin in zip(students, thresholds, strict=True)
    ]
    return Model([*(stage for stage in stages if stage.min_margin != SKIPPED), last])


def _savings(students: Sequence[Stage], curve: Curve, splits: Splits, llm: bool) -> Savings:
    rows = splits.traffic.concat(splits.test)
    used = [index for index, threshold in enumerate(curve.chosen.thresholds) if threshold != SKIPPED]
    scores = [students[index].score(rows.texts) for index in used]
    margins = np.reshape([found.cascade_margin for found in scores], (len(used), len(rows)))
    in_traffic = np.arange(len(rows)) < len(splits.traffic)
    return Savings(
        classes=rows.space.classes,
        llm=llm,
        stages=[curve.names[index] for index in used],
        costs=[curve.costs[index] for index in used],
        promised=curve.promised,
        teacher=rows.space.decide(rows.probabilities),
        guesses=[rows.space.decide(found.probabilities) for found in scores],
        stage=answering_stage(margins, [curve.chosen.thresholds[index] for index in used]),
        tests=[in_traffic, ~in_traffic],
    )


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
