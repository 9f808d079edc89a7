"""The search's stages: a starting task, label words, single templates, and a set of templates."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, takewhile, zip_longest
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
import torch
from tqdm import tqdm

from mpd.dataset import first_shots
from mpd.encoders.checkpoint import load_checkpoint
from mpd.encoders.opening import open_encoder, training_device
from mpd.encoders.source import ModelSource, find_model
from mpd.errors import MPDError
from mpd.export.cache import locate_encoder
from mpd.prompts.preparation import Preparation
from mpd.tasks.task import Task
from mpd.texts import tidied
from mpd.training.recipes import clearly_better
from mpd.training.search import SearchOptions
from mpd.training.search.generator import PAIR_FORMS, SINGLE_FORMS, Generator
from mpd.training.search.scorer import ScoredTask, SearchResult, TaskScorer
from mpd.training.search.words import Vocabulary, rank_assignments, word_groups
from mpd.training.settings import Settings

# These bound the cost, so that a search with a large model fits its default budget on a CPU.
ROWS, MIN_SHOTS = 128, 4  # of training rows, and of dev rows, a search reads ROWS, or MIN_SHOTS a class
GENERATOR_ROWS = 128  # rows over which T5 adds up a template's likelihood
ASSIGNMENTS = 10  # choices of label words for which a head is fitted
FINALISTS = 8  # single templates from which a set is built
GENERATOR_SHARE = 0.5  # of the time that is left; the rest is for ranking what T5 wrote

# The share of the loss by which searched templates must win: the best of many on few rows is partly lucky.
MIN_GAIN = 0.05

T = TypeVar("T")
log = logging.getLogger("mpd")


def search(
    train: TrainingSet, dev: TrainingSet | None, settings: Settings, options: SearchOptions
) -> Iterator[SearchResult]:
    """Yields the best task so far, whenever that changes. The first comes whatever the budget."""
    deadline = time.monotonic() + 60 * options.minutes
    train.check_one_label("A search")
    if (train.targets >= 0.5).sum(axis=0).min() < 2:
        raise MPDError("A search needs at least two rows of each class.")
    source = None if options.generator == "none" else find_model(options.generator)
    scorer = _scorer(train, dev, settings)
    vocabulary = Vocabulary(scorer.encoder)
    if train.words:
        words = dict(zip(map(str, train.classes), train.words, strict=True))
        train = replace(train, task=replace(train.task, label_words=words))

    best = None
    for templates in train.template_sets:
        if best is None or time.monotonic() < deadline:
            scored = scorer.encode_and_score(replace(train.task, templates=templates[: options.templates]))
            scored = _with_best_words(scorer, vocabulary, scored, deadline)
            if best is None or scored.loss < best.loss:
                yield scorer.describe(best := scored)
    assert best is not None

    written = _generate(source, scorer, best, deadline) if source and time.monotonic() < deadline else []
    singles: list[ScoredTask] = []
    candidates = list(dict.fromkeys([*best.task.templates, *written]))
    for template in _until(deadline, candidates, "Ranking templates"):
        single = scorer.encode_and_score(replace(best.task, templates=[template]))
        singles = sorted([*singles, single], key=attrgetter("loss"))[:FINALISTS]
    # A set that is always full, and must win clearly, owes less to luck.
    if len(singles) >= len(best.task.templates):
        scored = _best_set(scorer, singles, options.templates)
        if clearly_better(scored.losses, best.losses, MIN_GAIN):
            yield scorer.describe(scored)
            if (reworded := _with_best_words(scorer, vocabulary, scored, deadline)).task != scored.task:
                yield scorer.describe(reworded)


def _best_set(scorer: TaskScorer, singles: list[ScoredTask], size: int) -> ScoredTask:
    """From the best single template on, add the one that helps most. Then read the set in one pass."""
    chosen, rest = singles[:1], singles[1:]
    while rest and len(chosen) < size:
        chosen.append(rest.pop(int(np.argmin([scorer.together([*chosen, one]).loss for one in rest]))))
    return scorer.encode_and_score(
        replace(chosen[0].task, templates=[one.task.templates[0] for one in chosen])
    )


def _scorer(train: TrainingSet, dev: TrainingSet | None, settings: Settings) -> TaskScorer:
    location = locate_encoder(str(settings.model), settings.precision, settings.device)
    encoder = open_encoder(location, settings.device, settings.threads)
    if not encoder.spec.masked:
        raise MPDError(f"{settings.model} has no LM head, so it takes no prompts. Choose another --model.")
    shots = max(MIN_SHOTS, ROWS // len(train.classes))
    parts = [part.first_shots(shots) for part in (train, dev) if part]
    texts = [text for part in parts for text in part.texts]
    labels = [label for part in parts for label in part.labels or []]
    return TaskScorer(encoder, replace(train, texts=texts, labels=labels), len(parts[0].texts), settings)


def _with_best_words(
    scorer: TaskScorer, vocabulary: Vocabulary, scored: ScoredTask, deadline: float
) -> ScoredTask:
    """The same templates, with searched label words if those beat the words that it has."""
    if scored.task.regression:
        return scored
    features, held_out = scored.features, scorer
    # Rows that picked the words can't judge them. With no dev rows, every second training row is held out.
    if scorer.train_count == len(scorer.rows.texts):
        targets = scorer.rows.targets
        first = (targets.cumsum(axis=0)[targets] % 2).astype(bool)
        order = np.argsort(~first, kind="stable")
        held_out = replace(scorer, rows=scorer.rows.take(order), train_count=int(first.sum()))
        features = {name: values[order] for name, values in features.items()}
    logits = vocabulary.logits(features["transformed"].mean(axis=1, dtype=np.float32))
    picking = logits[: held_out.train_count], held_out.rows.targets[: held_out.train_count], vocabulary.words

    def worded(words: Sequence[Any]) -> Task:
        return replace(scored.task, label_words=dict(zip(map(str, scorer.rows.classes), words, strict=True)))

    grouped = worded(word_groups(*picking))
    tasks = [grouped, *map(worded, rank_assignments(*picking)[:ASSIGNMENTS])]
    tasks = [scored.task, *tasks] if scored.task.label_words else tasks
    judged = [
        held_out.score(task, features)
        for task in chain(tasks[:1], _until(deadline, tasks[1:], "Ranking words"))
    ]
    best = min(judged, key=lambda one: one.losses[held_out.train_count :].mean()).task
    if best is grouped:  # groups gain from more rows
        best = worded(word_groups(logits, held_out.rows.targets, vocabulary.words))
    return scorer.score(best, scored.features)


def _generate(source: ModelSource, scorer: TaskScorer, best: ScoredTask, deadline: float) -> list[str]:
    """T5's templates, each form's in turn."""
    settings, train = scorer.settings, scorer.rows.take(range(scorer.train_count))
    train = train.take(
        first_shots(train.targets, max(1, GENERATOR_ROWS // len(train.classes)))[:GENERATOR_ROWS]
    )
    log.info("Writing templates with %s.", source.name)
    checkpoint = load_checkpoint(source)
    checkpoint.model.to(training_device(settings.device))
    if settings.threads:
        torch.set_num_threads(settings.threads)
    generator, forms = Generator(checkpoint), PAIR_FORMS if train.pairs else SINGLE_FORMS
    class_words = replace(train, task=best.task).needed_words("Writing templates")
    words = [class_words[index][0] for index in train.targets.argmax(axis=1)]
    # No final stop is added, as T5 writes what follows the text.
    texts = list(map(Preparation(normalise=True, strip=settings.strip), train.texts))
    texts = list(map(tidied, texts)) if best.task.tidy else texts
    seconds = GENERATOR_SHARE * (deadline - time.monotonic()) / len(forms)
    found = [generator.templates(texts, words, form, time.monotonic() + seconds) for form in forms]
    return [template for templates in zip_longest(*found) for template in templates if template]


def _until(deadline: float, items: Sequence[T], title: str) -> Iterable[T]:
    bar = tqdm(items, title, delay=2, leave=False, disable=None)
    return takewhile(lambda _: time.monotonic() < deadline, bar)
