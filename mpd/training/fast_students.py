"""The students and cascades of a speed budget, and the choice among them. None carries a promise."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec

import numpy as np

from mpd.dataset import Dataset
from mpd.export.check import MismatchError
from mpd.files import Scratch
from mpd.inference.embedder import Embedder
from mpd.inference.model import Model
from mpd.inference.seen import SeenTexts
from mpd.inference.stage import Stage
from mpd.texts import Text
from mpd.training.budget import Budget, Option, Timing, measure
from mpd.training.distillation import DistillOptions
from mpd.training.distillation.cascade import LAST, RISK_STEP, SKIPPED, Point, Trials, every_cascade
from mpd.training.distillation.distill import held_out_metrics, pruned_student, small_student, static_student
from mpd.training.distillation.frozen import candidate_models, open_frozen, pick_model
from mpd.training.distillation.pool import Splits, label_pool
from mpd.training.distillation.rounds import read_in_rounds
from mpd.training.distillation.stages import trials_on
from mpd.training.distillation.student import stage_name
from mpd.training.distillation.teacher import ModelTeacher, labelled_rows
from mpd.training.settings import Settings

MIN_POOL = 300  # distinct unlabelled texts, from which students are distilled
HELD_OUT, MIN_HELD_OUT = 6, 50  # with no pool, one row in so many sets a threshold, if that makes enough
USEFUL_SHARE = 0.1  # a further student is trained only if it has time for this share of the texts
PRUNED_TIME = 0.5  # about the share of its time that a student takes once it is pruned
CHECKS, CHECK_SECONDS, HEADROOM = 4, 2.0, 1.03  # a cascade is timed whole, and chosen again if it is too slow
STEP = 2.5  # the factor of speed between two cascades that the frontier shows

log = logging.getLogger("mpd")


@dataclass(frozen=True)
class Cascade:
    stages: Sequence[Stage]  # the last has no `min_margin`
    shares: Sequence[float]  # of the texts, that each answers
    timing: Timing  # its latency is that of a text which reaches the last stage
    agreement: float  # expected, or for a regression 1 less the mean difference

    def option(self, rated: bool) -> Option:
        names = [stage_name(stage.embedder.first) for stage in self.stages]
        shared = ", ".join(f"{name} {share:.0%}" for name, share in zip(names, self.shares, strict=True))
        name = shared if names[1:] else f"{names[0]} student"
        return Option(name, self.timing, agreement=self.agreement if rated else None)


def students_from_pool(
    model: Model, timing: Timing, pool: list[Text], settings: Settings, budget: Budget, smallest: str
) -> list[Option]:
    """Distil `model`, which has that `timing`. `smallest` is a sentence model."""
    teacher, options, scratch = ModelTeacher(model, settings.progress), _options(settings), Scratch()
    splits = label_pool(teacher, pool, options)
    picked = pick_model(
        teacher, list(dict.fromkeys([smallest, *candidate_models(teacher.hints)[1:]])), splits, options
    )
    splits = read_in_rounds(teacher, picked, splits, options)
    rows = splits.validation.concat(splits.test)
    small = small_student(teacher, picked, splits, options, scratch.path)
    static = static_student(teacher, smallest, small, splits, options, scratch.path).first
    smalls, timings = [small.first], [measure(small.score, rows.texts)]

    def is_useful(faster: Timing) -> bool:
        has_time = budget.allows(Timing(USEFUL_SHARE * faster.seconds, faster.latency))
        return has_time and not budget.allows(timings[-1])

    def add(student: Model) -> None:
        smalls.append(student.first)
        timings.append(measure(student.score, rows.texts))

    # A sentence student is narrow, and has too few neurons to spare.
    can_prune = (
        options.epochs
        and picked != smallest
        and small.first.embedder.first.encoder.spec.family.graph == "bert"
    )
    if can_prune and is_useful(timings[0].times(PRUNED_TIME)):
        try:
            add(pruned_student(teacher, picked, small, splits, options, scratch.path))
        except MismatchError as error:
            log.info("The pruned student is left out. %s", error)
    if picked != smallest and is_useful(
        measure(Embedder([open_frozen(teacher, smallest, options).reader]).embed, rows.texts)
    ):
        add(small_student(teacher, smallest, splits, options, scratch.path, ModelTeacher(small)))
    texts, last = list(dict.fromkeys([*rows.texts, *splits.train_texts]))[:4096], model.without_rows().first
    fastest = measure(static.score, texts)
    cascades = [
        cascade
        for stage, own in zip(smalls, timings, strict=True)
        for cascade in _cascades([static, stage, last], [fastest, own, timing], rows, True)
    ]

    def finished(chosen: Model) -> Model:
        stages = [replace(stage, scratch=scratch, seed=settings.seed) for stage in chosen.stages]
        stages[0] = replace(stages[0], choices=stages[0].choices | held_out_metrics(chosen, splits))
        return Model(stages, hashes=model.seen | SeenTexts.of(unlabelled=splits.train_texts))

    found = _frontier(cascades, budget, texts, rows.space.kind != "regression")
    return [replace(one, model=one.model and finished(one.model)) for one in found]


def students_from_rows(
    model: Model, timing: Timing, texts: list[Text], settings: Settings, budget: Budget, smallest: str
) -> list[Option]:
    """With too few unlabelled texts, a static student learns `model`'s answers for pieces of its own rows."""
    from mpd.static.fitting import augmented_texts  # it imports onnx

    teacher, options, scratch = ModelTeacher(model, settings.progress), _options(settings), Scratch()
    own = labelled_rows(teacher)
    others = model.first.pool.texts or ([] if own else texts)
    rows = own.concat(Dataset(others, probabilities=teacher.answer(others)))
    rows = replace(rows, space=model.space).take(np.random.default_rng(settings.seed).permutation(len(rows)))
    if real := (count := len(rows) // HELD_OUT) >= MIN_HELD_OUT:
        rows, held_out = rows.take(slice(count, None)), rows.take(slice(count))
    else:
        pieces: list[Text] = [*augmented_texts(rows.texts, 4 * MIN_HELD_OUT, settings.seed + 1)] or rows.texts
        held_out = Dataset(pieces, probabilities=teacher.answer(pieces), space=model.space)
    splits = Splits(rows, held_out, held_out, held_out, [])
    static = static_student(teacher, smallest, model, splits, options, scratch.path).first
    stages = [replace(static, scratch=scratch, seed=settings.seed), model.without_rows().first]
    found = _frontier(
        _cascades(stages, [measure(static.score, texts), timing], held_out, real), budget, texts, False
    )
    return [replace(one, model=one.model and replace(one.model, hashes=model.seen)) for one in found]


def _options(settings: Settings) -> DistillOptions:
    shared = {
        name: getattr(settings, name) for name in ("seed", "precision", "device", "threads", "progress")
    }
    if find_spec("torch") and find_spec("transformers"):
        return DistillOptions(**shared)
    log.info("No student is tuned, as that needs the 'train' extra. A tuned one is often more accurate.")
    return DistillOptions(epochs=0, **shared)


def _cascades(
    stages: Sequence[Stage], timings: Sequence[Timing], rows: Dataset, partial: bool
) -> list[Cascade]:
    """Those with a student. `stages` come fastest first, and end with the teacher, who labelled the rows."""
    students = stages[:-1]
    if rows.space.kind == "regression":  # its margin does not say how far its number can be trusted
        errors = np.array(
            [np.abs(one.score(rows.texts).probabilities - rows.probabilities)[:, 0] for one in students]
        )
        trials, partial = Trials(np.zeros_like(errors), errors), False
    else:
        trials = trials_on(students, rows)

    def cascade(point: Point) -> Cascade:
        thresholds = [*point.thresholds, SKIPPED if LAST in point.thresholds else LAST]
        used = [index for index, threshold in enumerate(thresholds) if threshold != SKIPPED]
        return Cascade(
            [
                *(replace(stages[index], min_margin=thresholds[index]) for index in used[:-1]),
                stages[used[-1]],
            ],
            [point.shares[index] for index in used],
            Timing(timings[-1].seconds / point.speed, sum(timings[index].latency for index in used)),
            point.agreement,
        )

    points = every_cascade(trials, [one.seconds for one in timings], partial)
    return [cascade(point) for point in points if set(point.thresholds) != {SKIPPED}]


def best_within(cascades: Sequence[Cascade], budget: Budget) -> Cascade | None:
    """Of those that the budget allows, the simplest and then the fastest that agrees about as well as any."""
    allowed = [one for one in cascades if budget.allows(one.timing)]
    best = max((one.agreement for one in allowed), default=0)
    close = (one for one in allowed if one.agreement >= best - RISK_STEP)
    return min(close, key=lambda one: (len(one.stages), one.timing.seconds), default=None)


def _frontier(cascades: list[Cascade], budget: Budget, texts: list[Text], rated: bool) -> list[Option]:
    """The best cascade that really meets the budget, each student alone, and the best at other speeds."""
    chosen, options, tighter = None, [], 1.0
    for _ in range(CHECKS):
        stricter = Budget(budget.speed and budget.speed * tighter, budget.latency)
        if not (chosen := best_within(cascades, stricter)):
            break
        model = Model(chosen.stages)
        seconds = (
            measure(model.score, texts, CHECK_SECONDS).seconds if model.is_cascade else chosen.timing.seconds
        )
        if budget.allows(timing := Timing(seconds, chosen.timing.latency)):
            options.append(replace(chosen.option(rated), timing=timing, model=model))
            break
        tighter = HEADROOM * max(tighter, seconds / chosen.timing.seconds)
    else:  # the timings swing, so a student alone is safer
        if chosen := best_within([one for one in cascades if len(one.stages) == 1], budget):
            options.append(replace(chosen.option(rated), model=Model(chosen.stages)))
    shown = [one for one in cascades if len(one.stages) == 1]
    speed = STEP / max(one.timing.seconds for one in cascades)
    while best := best_within(cascades, Budget(speed)):
        shown.append(best)
        speed = STEP / best.timing.seconds
    others = {option.name: option for option in (one.option(rated) for one in shown)}
    return list((others | {option.name: option for option in options}).values())
