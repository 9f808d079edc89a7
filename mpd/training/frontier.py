"""Training within a speed budget: the most accurate frozen model, student or cascade that is fast enough."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from mpd.dataset import Dataset
from mpd.errors import MPDError
from mpd.inference.model import Model
from mpd.tasks.task import load_task
from mpd.texts import Text, as_texts, text_key
from mpd.training.budget import Budget, Option, frontier_lines, measure
from mpd.training.distillation.student import stage_name
from mpd.training.fast_students import MIN_POOL, students_from_pool, students_from_rows
from mpd.training.ladder import Ladder, Rung
from mpd.training.recipes import clearly_better, enough_rows
from mpd.training.rows import training_rows, with_valid_labels
from mpd.training.selection import MIN_MODEL_GAIN, SAMPLE_ROWS, SAMPLE_SHOTS
from mpd.training.settings import Settings
from mpd.training.train import train

TIMED_TEXTS = 4096
TEACHER_POOL, TEACHER_POOL_SHOTS = 600, 25  # unlabelled texts for a teacher: so many, or so many a class

log = logging.getLogger("mpd")


def train_within(
    rows: Dataset,
    settings: Settings,
    classes: Sequence[Any] = (),
    unlabelled: Sequence[Text] = (),
    descriptions: Mapping[Any, str] | None = None,
) -> Model:
    """As `train`, within the settings' `speed` and `latency`. `choices["frontier"]` lists what it found."""
    budget = Budget(settings.speed, settings.latency)
    if budget == Budget():
        return train(rows, settings, classes, unlabelled, descriptions)
    if settings.has_outside_model or settings.recipe != "auto" or settings.demonstrations:
        raise MPDError(
            "A speed budget chooses among local models, and takes no api, recipe or demonstrations."
        )
    settings, pool = (
        replace(settings, speed=None, latency=None),
        [*(() if rows.labels else rows.texts), *unlabelled],
    )
    rows = rows if rows.labels else Dataset()

    def fit(chosen: Settings, pool: Sequence[Text]) -> Model:
        return train(rows, chosen, classes, pool, descriptions)

    with _without_repeats():
        task = load_task(settings.task)
        valid = with_valid_labels(rows, settings.valid_labels, task)
        task, known = training_rows(
            task, valid or Dataset(pool), [*classes, *(descriptions or ())], settings.shots
        )
        pool = as_texts(pool, known.pairs)
        options = _search(
            fit, known, pool, settings, Ladder(known.space, task, settings, budget, _timed_texts(known, pool))
        )
    options.sort(key=lambda option: -option.timing.seconds)
    records = [option.record() for option in options]
    if not (model := next((option.model for option in options if option.model), None)):
        found = "\n".join(frontier_lines(records))
        raise MPDError(
            f"Nothing that mpd can train meets a budget of {budget} on this machine. It found:\n{found}"
        )
    first = replace(model.first, choices=model.first.choices | {"budget": str(budget), "frontier": records})
    return replace(model, stages=[first, *model.stages[1:]])


def _search(
    fit: Callable[[Settings, Sequence[Text]], Model],
    rows: Dataset,
    pool: list[Text],
    settings: Settings,
    ladder: Ladder,
) -> list[Option]:
    """The options, of which at most one has its model."""
    budget, texts = ladder.budget, ladder.texts
    tokenizing = measure(ladder.embedder.first.unpadded, texts)
    if not budget.allows(tokenizing):
        return [Option("splitting the texts into tokens, with no model at all", tokenizing)]
    plain, *rungs = ladder.rungs()
    usable = pool if rows.space.kind == "single" else []
    options = {rung.name: Option(rung.name, rung.timing, rung.estimated) for rung in (*rungs, plain)}

    def trained(rung: Rung, pool: Sequence[Text]) -> tuple[Option, Model]:
        """Its timing now includes the head, and any second model."""
        log.info("Training %s.", rung.name)
        model = fit(rung.settings, pool)
        timing, others = measure(model.score, texts), model.first.embedder.readers
        name = " and ".join(map(stage_name, others)) if rung.plain else rung.name
        if rung.plain:
            options.pop(rung.name, None)
        options[name] = Option(
            name, timing, accuracy=_accuracy(model), model=model if budget.allows(timing) else None
        )
        return options[name], model

    can_distil = (
        len(set(map(text_key, pool)).difference(map(text_key, rows.texts if rows.labels else ()))) >= MIN_POOL
    )
    if budget.allows(plain.timing) or can_distil:
        # A teacher reads only part of the pool now. The students choose what else it reads.
        most = (
            None
            if budget.allows(plain.timing)
            else max(TEACHER_POOL, TEACHER_POOL_SHOTS * len(rows.space.classes))
        )
        order = np.random.default_rng([settings.seed, 2]).permutation(len(usable))
        best, teacher = trained(
            plain, [usable[row] for row in order[: most and min(most, len(usable) // 2)].tolist()]
        )
        if best.model:
            return list(options.values())
        if can_distil:
            return [best, *students_from_pool(teacher, best.timing, pool, settings, budget, ladder.smallest)]

    fitting = [rung for rung in rungs if budget.allows(rung.timing)]
    if len(fitting) > 1 and rows.labels and enough_rows(rows):
        shots = min(settings.shots or len(rows), max(SAMPLE_SHOTS, SAMPLE_ROWS // len(rows.space.classes)))
        log.info("Comparing %s.", "; ".join(rung.name for rung in fitting))
        models = [fit(replace(rung.settings, shots=shots), ()) for rung in fitting]
        options |= {
            r.name: replace(options[r.name], accuracy=_accuracy(m))
            for r, m in zip(fitting, models, strict=True)
        }
        fitting.insert(0, fitting.pop(_most_accurate(models)))
    if any(trained(rung, usable)[0].model for rung in fitting):
        return list(options.values())
    log.warning("Only a static student can be this fast. With --unlabelled texts it would be more accurate.")
    small, teacher = trained(ladder.smallest_rung(), usable)
    students = (
        []
        if small.model
        else students_from_rows(teacher, small.timing, texts, settings, budget, ladder.smallest)
    )
    return [*options.values(), *students]


def _timed_texts(rows: Dataset, pool: list[Text]) -> list[Text]:
    texts = list(dict.fromkeys([*pool, *rows.texts]))
    if not texts:
        raise MPDError("A speed depends on the texts. Give some with --unlabelled, to measure it on.")
    return [texts[row] for row in np.random.default_rng(0).permutation(len(texts))[:TIMED_TEXTS].tolist()]


def _most_accurate(models: Sequence[Model]) -> int:
    """The index of the first model, unless a later one validates clearly better on the same rows."""

    def losses(model: Model) -> dict[Text, float]:
        rows = model.first.validation
        if not rows:
            return {}
        found, targets = np.clip(rows.probabilities, 1e-6, 1 - 1e-6), rows.targets
        each = targets * np.log(found) + (0 if rows.space.exclusive else (1 - targets) * np.log(1 - found))
        return dict(zip(rows.texts, (-each.sum(axis=1)).tolist(), strict=True))

    best, by_model = 0, list(map(losses, models))
    for index, rival in enumerate(by_model):
        pairs = np.array(
            [(loss, by_model[best][text]) for text, loss in rival.items() if text in by_model[best]]
        )
        if len(pairs) > 1 and clearly_better(pairs[:, 0], pairs[:, 1], MIN_MODEL_GAIN):
            best = index
    return best


def _accuracy(model: Model) -> float | None:
    rows = model.first.validation
    if not (rows and enough_rows(rows)) or rows.space.kind == "regression":
        return None
    return float((rows.space.given(rows.probabilities) == rows.targets).all(axis=1).mean())


@contextmanager
def _without_repeats() -> Iterator[None]:
    """Several candidates are trained on the same rows, and would each say the same of them."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        count = len(said)
        said.add(record.getMessage())
        return len(said) > count

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)
