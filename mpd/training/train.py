"""From labelled texts, class names and unlabelled texts to a trained classifier."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mpd.encoders.opening import open_encoder
from mpd.errors import MPDError
from mpd.inference.trained import EncodedRows, Trained
from mpd.prompts.texts import Text, as_texts, problem
from mpd.tasks.labels import as_classes
from mpd.tasks.task import load_task
from mpd.training.coverage import unreadable_rows
from mpd.training.features import read_features, with_feature_cache
from mpd.training.head_trainer import POOL_ROWS, HeadTrainer
from mpd.training.opening import Opener, Trainers
from mpd.training.opening import new_trainer as new_trainer
from mpd.training.recipes import GUIDE
from mpd.training.selection import Selection
from mpd.training.settings import Settings
from mpd.training.training_set import TrainingSet, text_key

log = logging.getLogger("mpd")


def train(
    texts: list[Text],
    labels: list[Any] | None,
    settings: Settings,
    classes: Sequence[Any] | None = None,
    opener: Opener = open_encoder,
    unlabelled: Sequence[Text] = (),
    descriptions: Mapping[Any, str] | None = None,
) -> Trained:
    """With no `labels` the classifier is zero-shot, and any `texts` are unlabelled.

    `classes` and the keys of `descriptions` may name classes that have no labelled row.
    """
    task = load_task(settings.task)
    if not labels and not texts:
        labels = None
    if labels is None:
        texts, unlabelled = [], [*texts, *unlabelled]
    pool = _sample_pool(unlabelled, texts, settings.seed)
    named = [*(classes or ()), *(descriptions or ())]
    rows = TrainingSet.of(task, pool if labels is None else texts, labels, named).first_shots(settings.shots)
    rows.describe()
    pool, described = as_texts(pool, rows.pairs), _by_class(descriptions or {}, rows)
    if settings.recipe == "paper" and labels and (pool or described):
        raise MPDError("The paper's recipe learns from labelled rows alone. Use --recipe auto.")

    if pool and labels and rows.kind != "single":
        log.warning("The unlabelled texts are not used: they teach only tasks with one class for each text.")
        pool = []

    trainers = Trainers(rows, pool, described, replace(settings, task=task), opener)
    chosen = Selection(trainers).chosen()
    if pool and (unread := unreadable_rows(chosen.trainer.readers, pool)).any():
        log.warning("Unlabelled texts left out, as the model can't read them: %d.", unread.sum())
        pool = [pool[row] for row in np.flatnonzero(~unread)]
    if not pool:
        return chosen.trainer.trained(chosen.fit)
    trainer = replace(chosen.trainer, pool=_encode_pool(chosen.trainer, pool, trainers))
    return trainer.trained(trainer.fit())


def _sample_pool(unlabelled: Sequence[Text], labelled: Sequence[Text], seed: int) -> list[Text]:
    """Repeats would vouch for each other, so each text counts once, and not at all if it has a label."""
    distinct = {text_key(text): text for text in unlabelled}
    for text in labelled if distinct else ():
        distinct.pop(text_key(text), None)
    pool = list(distinct.values())
    if len(pool) > POOL_ROWS:
        pool = [pool[row] for row in np.sort(np.random.default_rng(seed).permutation(len(pool))[:POOL_ROWS])]
    if unlabelled:
        log.info("Reading %s of %s unlabelled texts.", f"{len(pool):,}", f"{len(unlabelled):,}")
    return pool


def _encode_pool(trainer: HeadTrainer, pool: list[Text], trainers: Trainers) -> EncodedRows:
    progress = trainers.settings.progress
    features = read_features(with_feature_cache(trainer.readers), pool, trainer.windows, progress)
    learns = trainers.training_set.kind == "single" and not trainer.pairs
    if learns and "pooled" not in features and trainers.guide:
        features[GUIDE] = read_features(with_feature_cache(trainers.guide.readers), pool, 1, progress)[
            "pooled"
        ]
    return EncodedRows(pool, None, features)


def _by_class(descriptions: Mapping[Any, str], rows: TrainingSet) -> dict[Any, str]:
    """The descriptions that say something, under the classes' own spellings."""
    spelt = zip(
        as_classes(list(descriptions), rows.classes, rows.task.exact_labels),
        descriptions.values(),
        strict=True,
    )
    found: dict[Any, str] = {}
    for label, text in filter(lambda item: item[1], spelt):
        if reason := problem(text) or (not isinstance(text, str) and "it is a pair"):
            raise MPDError(f"The description of {label!r} can't be read: {reason}.")
        found[label] = f"{found[label]} {text}" if label in found else text
    if found and (rows.pairs or rows.task.regression):
        raise MPDError("Descriptions are for classes of single texts, not for pairs or a regression.")
    return found
