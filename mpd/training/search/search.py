"""The search itself: a starting task, then label words, single templates, and a set of templates."""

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

from mpd.dataset import Dataset
from mpd.encoders.checkpoint import load_checkpoint
from mpd.encoders.opening import training_device
from mpd.encoders.source import ModelSource, find_model
from mpd.errors import MPDError
from mpd.prompts.preparation import Preparation
from mpd.tasks.label_words import choose_words
from mpd.tasks.task import Task
from mpd.tasks.templates import template_sets
from mpd.texts import tidied
from mpd.training.readability import check_readable, readable_rows
from mpd.training.recipes import clearly_better
from mpd.training.rows import require_one_label, required_words
from mpd.training.search import SearchOptions
from mpd.training.search.generator import PAIR_FORMS, SINGLE_FORMS, TemplateGenerator
from mpd.training.search.scorer import ScoredTask, SearchResult, TaskScorer
from mpd.training.search.words import WholeWords, rank_assignments, word_groups
from mpd.training.settings import Settings, default_model
from mpd.training.trainer import Trainer

# These bound the cost, so that a search with a large model fits its default budget on a CPU.
ROWS, MIN_SHOTS = 128, 4  # a search reads ROWS training rows and ROWS dev rows, or MIN_SHOTS of each class
GENERATOR_ROWS = 128  # rows over which T5 averages a template's log-likelihood
ASSIGNMENTS = 10  # choices of label words for which a head is fitted
FINALISTS = 8  # single templates from which a set is built
GENERATOR_SHARE = 0.5  # of the time that is left; the rest is for ranking what T5 wrote

# The share by which searched templates must lower the loss, as the best of many on few rows is partly lucky.
MIN_GAIN = 0.05

T = TypeVar("T")
log = logging.getLogger("mpd")


def search(
    task: Task, train: Dataset, dev: Dataset | None, settings: Settings, options: SearchOptions
) -> Iterator[SearchResult]:
    """Yield the best task so far whenever it changes. There is at least one, however short the budget."""
    deadline, classes = time.monotonic() + 60 * options.minutes, train.space.classes
    require_one_label(train, "A search")
    source = None if options.generator == "none" else find_model(default_model(options.generator))
    starts = [templates[: options.templates] for templates in template_sets(task, classes, train.pairs)]
    scorer = _scorer(replace(task, templates=starts[0]), train, dev or Dataset(), settings)
    vocabulary = WholeWords(scorer.encoder)
    if words := choose_words(task, classes, train.pairs):
        task = _with_words(task, classes, words)

    best = None
    for templates in starts:
        if best is None or time.monotonic() < deadline:
            scored = scorer.embed_and_score(replace(task, templates=templates))
            scored = _search_words(scorer, vocabulary, scored, deadline)
            if best is None or scored.loss < best.loss:
                yield scorer.result(best := scored)
    assert best is not None

    generated = (
        _generate(source, scorer, best.task, deadline) if source and time.monotonic() < deadline else []
    )
    singles: list[ScoredTask] = []
    candidates = list(dict.fromkeys([*best.task.templates, *generated]))
    for template in _until(deadline, candidates, "Ranking templates"):
        single = scorer.embed_and_score(replace(best.task, templates=[template]))
        singles = sorted([*singles, single], key=attrgetter("loss"))[:FINALISTS]
    # Only a full set is tried, as smaller ones more often win by luck.
    if len(singles) >= len(best.task.templates):
        scored = _greedy_set(scorer, singles, options.templates)
        if clearly_better(scored.losses, best.losses, MIN_GAIN):
            yield scorer.result(scored)
            if (reworded := _search_words(scorer, vocabulary, scored, deadline)).task != scored.task:
                yield scorer.result(reworded)


def _scorer(task: Task, train: Dataset, dev: Dataset, settings: Settings) -> TaskScorer:
    """Open the model, and take a sample of the rows that it can read."""
    encoder, location = settings.runtime.open(str(settings.model))
    if not encoder.spec.masked:
        raise MPDError(f"{settings.model} has no LM head, so it takes no prompts. Choose another --model.")
    embedder = Trainer.new(encoder, location, task, train, settings).embedder
    check_readable(embedder, train)
    train, dev = readable_rows(embedder, train), readable_rows(embedder, dev)
    if (train.targets >= 0.5).sum(axis=0).min() < 2:
        raise MPDError("A search needs at least two rows of each class.")
    shots = max(MIN_SHOTS, ROWS // len(train.space.classes))
    train = train.first_shots(shots)
    return TaskScorer(encoder, train.concat(dev.first_shots(shots)), len(train), settings)


def _greedy_set(scorer: TaskScorer, singles: list[ScoredTask], size: int) -> ScoredTask:
    """Start from the best template, and keep adding the one that helps most. Score the set in one pass."""
    chosen, rest = singles[:1], singles[1:]
    while rest and len(chosen) < size:
        chosen.append(rest.pop(int(np.argmin([scorer.score_together([*chosen, one]).loss for one in rest]))))
    templates = [one.task.templates[0] for one in chosen]
    return scorer.embed_and_score(replace(chosen[0].task, templates=templates))


def _search_words(
    scorer: TaskScorer, vocabulary: WholeWords, scored: ScoredTask, deadline: float
) -> ScoredTask:
    """The same templates, with searched label words if those beat the words that the task has."""
    if scored.task.regression:
        return scored
    features, split, classes = scored.features, scorer, scorer.rows.space.classes
    # Rows that picked the words can't validate them. With no dev rows, every second row is held out.
    if scorer.train_count == len(scorer.rows):
        targets = scorer.rows.targets
        is_train = (targets.cumsum(axis=0)[targets] % 2).astype(bool)
        order = np.argsort(~is_train, kind="stable")
        split = replace(scorer, rows=scorer.rows.take(order), train_count=int(is_train.sum()))
        features = {name: values[order] for name, values in features.items()}
    logits = vocabulary.logits(features["transformed"].mean(axis=1, dtype=np.float32))
    training = logits[: split.train_count], split.rows.targets[: split.train_count], vocabulary.words

    grouped = _with_words(scored.task, classes, word_groups(*training))
    assigned = [_with_words(scored.task, classes, one) for one in rank_assignments(*training)[:ASSIGNMENTS]]
    first, *others = [scored.task, grouped, *assigned] if scored.task.label_words else [grouped, *assigned]
    results = [
        split.score(task, features) for task in chain([first], _until(deadline, others, "Ranking words"))
    ]
    best = min(results, key=lambda one: one.losses[split.train_count :].mean()).task
    if best is grouped:  # groups gain from more rows, so they are picked again from all
        best = _with_words(best, classes, word_groups(logits, split.rows.targets, vocabulary.words))
    return scorer.score(best, scored.features)


def _with_words(task: Task, classes: Sequence[Any], words: Sequence[Any]) -> Task:
    return replace(task, label_words=dict(zip(map(str, classes), words, strict=True)))


def _generate(source: ModelSource, scorer: TaskScorer, task: Task, deadline: float) -> list[str]:
    """Templates that T5 writes round the task's label words, taken from each form in turn."""
    settings, train = scorer.settings, scorer.rows.take(slice(scorer.train_count))
    train = train.first_shots(max(1, GENERATOR_ROWS // len(train.space.classes))).take(slice(GENERATOR_ROWS))
    log.info("Writing templates with %s.", source.name)
    checkpoint = load_checkpoint(source)
    checkpoint.model.to(training_device(settings.device))
    if settings.threads:
        torch.set_num_threads(settings.threads)
    generator, forms = TemplateGenerator(checkpoint), PAIR_FORMS if train.pairs else SINGLE_FORMS
    class_words = required_words(task, train, "Writing templates")
    words = [class_words[index][0] for index in train.targets.argmax(axis=1)]
    # No full stop is added, as T5 writes what follows the text.
    texts = list(map(Preparation(normalise=True, strip=settings.strip), train.texts))
    texts = list(map(tidied, texts)) if task.tidy else texts
    seconds = GENERATOR_SHARE * (deadline - time.monotonic()) / len(forms)
    found = [generator.templates(texts, words, form, time.monotonic() + seconds) for form in forms]
    return [template for templates in zip_longest(*found) for template in templates if template]


def _until(deadline: float, items: Sequence[T], title: str) -> Iterable[T]:
    """The items, with a progress bar, for as long as there is time."""
    bar = tqdm(items, title, delay=2, leave=False, disable=None)
    return takewhile(lambda _: time.monotonic() < deadline, bar)
