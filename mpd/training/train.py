"""From labelled rows, class names and unlabelled texts to a trained classifier."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mpd.dataset import Dataset
from mpd.errors import MPDError
from mpd.evaluation.strays import pool_strays
from mpd.inference.model import Model
from mpd.network.limits import call_limit
from mpd.tasks.label_space import LabelSpace
from mpd.tasks.labels import as_classes
from mpd.tasks.task import load_task
from mpd.texts import Text, as_texts, problem, text_key
from mpd.training.calibration import with_confusion
from mpd.training.readability import readable_rows
from mpd.training.recipes import POOL_VECTORS
from mpd.training.rows import describe, training_rows, with_valid_labels
from mpd.training.selection import ModelSelection
from mpd.training.settings import Settings
from mpd.training.trainer import POOL_ROWS, Trainer

log = logging.getLogger("mpd")


def train(
    rows: Dataset,
    settings: Settings,
    classes: Sequence[Any] = (),
    unlabelled: Sequence[Text] = (),
    descriptions: Mapping[Any, str] | None = None,
) -> Model:
    """Choose the models, embed the rows and fit a head. Rows with no labels count as unlabelled texts.

    `classes` and the keys of `descriptions` may name classes that have no labelled row.
    """
    if not rows.labels:
        rows, unlabelled = Dataset(), [*rows.texts, *unlabelled]
    task = load_task(settings.task)
    rows = with_valid_labels(rows, settings.valid_labels, task)
    pool = _sample_pool(unlabelled, rows.texts, settings.seed)
    named = [*classes, *(descriptions or ())]
    if valid := settings.valid_labels:
        for name in as_classes(named, valid, task.exact_labels):
            if name not in valid:
                raise MPDError(f"{name!r} is named as a class, but --valid-labels does not list it.")
    # With no labelled row, the pool shows whether the texts are pairs, and their language.
    task, rows = training_rows(task, rows or Dataset(pool), named, settings.shots)
    describe(rows)
    pool = as_texts(pool, rows.pairs or task.pairs)
    described = _by_class(descriptions or {}, rows.space)
    if described and (rows.pairs or task.pairs or task.regression):
        raise MPDError("Descriptions are for classes of single texts, not for pairs or a regression.")
    if settings.recipe == "paper" and rows.labels and (pool or described):
        raise MPDError("The paper's recipe learns from labelled rows alone. Use --recipe auto.")
    if rows.weights and (settings.recipe == "paper" or settings.llm):
        raise MPDError("The paper's recipe and an LLM count every row alike. Leave out sample_weight.")
    if settings.llm:
        from mpd.training.llm import train_llm

        if pool:
            log.warning("An LLM does not use unlabelled texts. mpd distill teaches a student on them.")
        with call_limit(settings.max_calls):
            return Model([train_llm(rows, task, described, settings)])
    if pool and rows.space.kind != "single":
        log.warning("The unlabelled texts are not used: they teach only tasks with one class for each text.")
        pool = []
    if pool:
        log.info("Using %s distinct unlabelled texts.", f"{len(pool):,}")

    selection = ModelSelection(rows, pool, described, replace(settings, task=task), task)
    if settings.has_outside_model:
        from mpd.training.hosted import choose_trainer

        with call_limit(settings.max_calls):
            trainer = choose_trainer(selection, pool)
    else:
        trainer = selection.choose(shorten=True)
    if pool:
        trainer = _with_pool(trainer, Dataset(pool), selection)
    stage = trainer.stage()
    used_pool = stage.choices.get("pool_rows" if stage.head.layer else "centring")
    if pool and not used_pool:
        log.warning(
            "The unlabelled texts taught nothing: they are too few, are off topic, or lowered the accuracy."
        )
    if (strays := pool_strays(stage)) is not None:
        log.info("About %.0f%% of the unlabelled texts look like strays, which fit no class.", 100 * strays)
    return with_confusion(Model([stage]))


def _sample_pool(unlabelled: Sequence[Text], labelled: Sequence[Text], seed: int) -> list[Text]:
    """Up to `POOL_ROWS` distinct texts with no label. Repeats would confirm each other's pseudo-labels."""
    distinct = {text_key(text): text for text in unlabelled}
    for text in labelled if distinct else ():
        distinct.pop(text_key(text), None)
    pool = list(distinct.values())
    if len(pool) > POOL_ROWS:
        pool = [pool[row] for row in np.sort(np.random.default_rng(seed).permutation(len(pool))[:POOL_ROWS])]
    return pool


def _with_pool(trainer: Trainer, pool: Dataset, selection: ModelSelection) -> Trainer:
    """Embed the pool. Self-training needs sentence vectors, even if the classifier will not compute them."""
    progress = selection.settings.progress
    pool = trainer.embedder.cached().embedded(readable_rows(trainer.embedder, pool), progress)
    if (
        pool
        and "pooled" not in pool.features
        and not pool.pairs
        and (auxiliary := selection.open_auxiliary())
    ):
        vectors = replace(auxiliary.embedder, windows=1).cached().embed(pool.texts, progress)["pooled"]
        pool = replace(pool, features={**pool.features, POOL_VECTORS: vectors})
    return replace(trainer, pool=pool)


def _by_class(descriptions: Mapping[Any, str], space: LabelSpace) -> dict[Any, str]:
    """The non-empty descriptions, under the classes' own spellings."""
    found: dict[Any, str] = {}
    for label, text in zip(space.match(list(descriptions)), descriptions.values(), strict=True):
        if not text:
            continue
        if reason := problem(text) or (not isinstance(text, str) and "it is a pair"):
            raise MPDError(f"The description of {label!r} can't be read: {reason}.")
        found[label] = f"{found[label]} {text}" if label in found else text
    return found
