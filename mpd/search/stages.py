"""The search's stages: a starting task, label words, single templates, and a set of templates."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, takewhile, zip_longest
from typing import Any, TypeVar

import numpy as np
import torch
from tqdm import tqdm

from mpd.brief import Brief
from mpd.encoders.checkpoint import load_checkpoint
from mpd.encoders.opening import choose_device, locate_encoder, open_encoder
from mpd.encoders.source import Source, find_model
from mpd.errors import MPDError
from mpd.labels import first_shots
from mpd.recipes.evidence import clearly_better
from mpd.search import Search
from mpd.search.generator import PAIR_FORMS, SINGLE_FORMS, Generator
from mpd.search.judge import Found, Judge, Trial
from mpd.search.words import Vocabulary, rank_assignments, word_groups
from mpd.settings import Settings
from mpd.task import Task
from mpd.texts import tidied

ROWS, MIN_SHOTS = 128, 4  # of training rows, and of dev rows, a search reads this many, or 4 a class
GENERATOR_ROWS = 128
MIN_GAIN = 0.05  # of the loss, for searched templates to replace the starting ones
ASSIGNMENTS, FINALISTS = 10, 8  # of label words that are judged, and of templates that are combined

T = TypeVar("T")
log = logging.getLogger("mpd")


def search(train: Brief, dev: Brief | None, settings: Settings, plan: Search) -> Iterator[Found]:
    """Yields the best task so far, whenever that changes. The first comes whatever the budget."""
    deadline = time.monotonic() + 60 * plan.minutes
    train.check_one_label("A search")
    if (train.targets >= 0.5).sum(axis=0).min() < 2:
        raise MPDError("A search needs at least two rows of each class.")
    source = None if plan.generator == "none" else find_model(plan.generator)
    judge = _judge(train, dev, settings)
    vocabulary = Vocabulary(judge.encoder)
    if train.words:
        words = dict(zip(map(str, train.classes), train.words, strict=True))
        train = replace(train, task=replace(train.task, label_words=words))

    best = None
    for templates in train.template_sets:
        if best is None or time.monotonic() < deadline:
            trial = judge.read(replace(train.task, templates=templates[: plan.templates]))
            trial = _with_best_words(judge, vocabulary, trial, deadline)
            if best is None or trial.loss < best.loss:
                yield judge.describe(best := trial)
    assert best is not None

    written = _generate(source, judge, best, deadline) if source and time.monotonic() < deadline else []
    singles: list[Trial] = []
    for template in _until(
        deadline, list(dict.fromkeys([*best.task.templates, *written])), "Ranking templates"
    ):
        singles = sorted([*singles, judge.read(replace(best.task, templates=[template]))], key=_loss)[
            :FINALISTS
        ]
    # The best of many candidates on few rows is partly lucky. So a set is always full, and must win clearly.
    if len(singles) >= len(best.task.templates):
        trial = _best_set(judge, singles, plan.templates)
        if clearly_better(trial.losses, best.losses, MIN_GAIN):
            yield judge.describe(trial)
            if (reworded := _with_best_words(judge, vocabulary, trial, deadline)).task != trial.task:
                yield judge.describe(reworded)


def _best_set(judge: Judge, singles: list[Trial], size: int) -> Trial:
    """From the best single template on, add the one that helps most. Then read the set in one pass."""
    chosen, rest = singles[:1], singles[1:]
    while rest and len(chosen) < size:
        chosen.append(rest.pop(int(np.argmin([judge.together([*chosen, one]).loss for one in rest]))))
    return judge.read(replace(chosen[0].task, templates=[one.task.templates[0] for one in chosen]))


def _judge(train: Brief, dev: Brief | None, settings: Settings) -> Judge:
    location = locate_encoder(str(settings.model), settings.precision, settings.device)
    encoder = open_encoder(location, settings.device, settings.threads)
    if not encoder.spec.masked:
        raise MPDError(f"{settings.model} has no LM head, so it takes no prompts. Choose another --model.")
    parts = [brief.first_shots(max(MIN_SHOTS, ROWS // len(train.classes))) for brief in (train, dev) if brief]
    texts, labels = (
        [t for part in parts for t in part.texts],
        [y for part in parts for y in part.labels or []],
    )
    return Judge(encoder, replace(train, texts=texts, labels=labels), len(parts[0].texts), settings)


def _with_best_words(judge: Judge, vocabulary: Vocabulary, trial: Trial, deadline: float) -> Trial:
    """The same templates, with searched label words if those beat the trial's own."""
    if trial.task.regression:
        return trial
    features, fair = trial.features, judge
    # Rows that picked the words can't judge them. With no dev rows, half of the others stand in.
    if judge.count == len(judge.rows.texts):
        targets = judge.rows.targets
        first = (targets.cumsum(axis=0)[targets] % 2).astype(bool)
        order = np.argsort(~first, kind="stable")
        fair = replace(judge, rows=judge.rows.take(order), count=int(first.sum()))
        features = {name: values[order] for name, values in features.items()}
    logits = vocabulary.logits(features["transformed"].mean(axis=1, dtype=np.float32))
    picking = logits[: fair.count], fair.rows.targets[: fair.count], vocabulary.words

    def worded(words: Sequence[Any]) -> Task:
        return replace(trial.task, label_words=dict(zip(map(str, judge.rows.classes), words, strict=True)))

    grouped = worded(word_groups(*picking))
    tasks = [grouped, *map(worded, rank_assignments(*picking)[:ASSIGNMENTS])]
    tasks = [trial.task, *tasks] if trial.task.label_words else tasks
    judged = [
        fair.weigh(task, features) for task in chain(tasks[:1], _until(deadline, tasks[1:], "Ranking words"))
    ]
    best = min(judged, key=lambda one: one.losses[fair.count :].mean()).task
    if best is grouped:  # groups gain from more rows
        best = worded(word_groups(logits, fair.rows.targets, vocabulary.words))
    return judge.weigh(best, trial.features)


def _generate(source: Source, judge: Judge, best: Trial, deadline: float) -> list[str]:
    """T5's templates, each form's in turn. It may use half of the time that is left."""
    settings, train = judge.settings, judge.rows.take(range(judge.count))
    train = train.take(
        first_shots(train.targets, max(1, GENERATOR_ROWS // len(train.classes)))[:GENERATOR_ROWS]
    )
    log.info("Writing templates with %s.", source.name)
    checkpoint = load_checkpoint(source)
    checkpoint.model.to(choose_device(settings.device, "fp16", source.name))
    if settings.threads:
        torch.set_num_threads(settings.threads)
    generator, forms = Generator(checkpoint), PAIR_FORMS if train.pairs else SINGLE_FORMS
    of_class = replace(train, task=best.task).needed_words("Writing templates")
    words = [of_class[index][0] for index in train.targets.argmax(axis=1)]
    texts = list(map(tidied, train.texts)) if best.task.tidy else train.texts
    share = (deadline - time.monotonic()) / (2 * len(forms))
    found = [generator.templates(texts, words, form, time.monotonic() + share) for form in forms]
    return [template for templates in zip_longest(*found) for template in templates if template]


def _until(deadline: float, items: Sequence[T], title: str) -> Iterable[T]:
    bar = tqdm(items, title, delay=2, leave=False, disable=None)
    return takewhile(lambda _: time.monotonic() < deadline, bar)


def _loss(trial: Trial) -> float:
    return trial.loss
