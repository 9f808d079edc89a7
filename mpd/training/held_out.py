"""Predictions for the training rows, each made by a head that never saw that row."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mpd.errors import MPDError
from mpd.evaluation.copies import copy_groups
from mpd.inference.scores import Scores
from mpd.inference.trained import EncodedRows, Trained
from mpd.prompts.texts import Text
from mpd.tasks.labels import label_sets
from mpd.training.head_trainer import HeadTrainer
from mpd.training.recipes import Fit

FOLDS = 8  # for a recipe that has no closed form for leaving a row out
FEW_COPIES = 0.1  # up to this share of the rows, copies hardly change the scale of a head's confidence


@dataclass(frozen=True)
class HeldOut:
    """Training rows with their out-of-sample scores. Of a large training set, these are a sample."""

    texts: list[Text]
    labels: list[Any]
    scores: Scores
    counts: Counter[Any]  # each class's rows in the whole training set

    @classmethod
    def of(cls, trainer: HeadTrainer, fit: Fit) -> "HeldOut":
        texts, labels, found = trainer.examples.texts, trainer.examples.labels, fit.held_out
        if not labels or found is None or fit.sample is None:
            raise MPDError("There are too few labelled rows to leave any out. Label a few more.")
        rows = fit.sample.tolist()
        scores = Scores(trainer.classes, fit.head.kind, found, found, np.zeros(len(rows), bool))
        counts = Counter(label for row in label_sets(labels) for label in row)
        return cls([texts[row] for row in rows], [labels[row] for row in rows], scores, counts)


def can_hold_out(trained: Trained) -> bool:
    return bool(not trained.next_stage and trained.examples and trained.examples.labels)


def hold_out(trained: Trained, remedy: str, every_row: bool = False) -> HeldOut:
    """Score one row of each group of near copies that share a label, or with `every_row` the copies too.

    `remedy` says what to do instead, if the classifier holds no labelled rows.
    """
    if not can_hold_out(trained):
        cause = trained.missing_rows or (
            "This classifier has no labelled rows of its own to leave out: it is zero-shot, a student or "
            "fine-tuned, or was saved without them."
        )
        raise MPDError(f"{cause} {remedy}")
    trainer = HeadTrainer.of(trained)
    groups = copy_groups(trainer.examples.texts).tolist()
    firsts: dict[tuple[int, str], int] = {}
    keys = zip(groups, map(repr, trainer.examples.labels or []), strict=True)
    originals = np.array([firsts.setdefault(key, row) for row, key in enumerate(keys)])
    kept = np.unique(originals)
    if every_row and len(kept) < (1 - FEW_COPIES) * len(groups):
        # A head that learns many copies is more confident than one that doesn't, so a threshold for it must
        # come from heads that learn them too.
        return HeldOut.of(trainer, _cross_validated(trainer, groups))
    distinct = trainer if len(kept) == len(groups) else _with(trainer, kept.tolist())
    if (fit := distinct.fit()).held_out is None:
        fit = _cross_validated(distinct, [groups[row] for row in kept])
    if not every_row or fit.held_out is None or fit.sample is None:
        return HeldOut.of(distinct, fit)
    places = np.full(len(groups), -1)
    places[kept[fit.sample]] = np.arange(len(fit.sample))
    rows = np.flatnonzero(places[originals] >= 0)  # each copy takes the score of its original
    return HeldOut.of(trainer, replace(fit, held_out=fit.held_out[places[originals[rows]]], sample=rows))


def _cross_validated(trainer: HeadTrainer, groups: list[int]) -> Fit:
    """Stratified k-fold cross-validation, in which each group of rows stays in one fold."""
    labels, features = trainer.examples.labels or [], trainer.examples.features
    label_of = dict(zip(groups, map(repr, labels), strict=True))
    if len(label_of) < 2:
        raise MPDError("The training rows are all copies of one text, so none can be left out.")
    fold_of = {group: index % FOLDS for index, group in enumerate(sorted(label_of, key=label_of.__getitem__))}
    folds = np.array([fold_of[group] for group in groups])
    held_out = np.empty((len(labels), len(trainer.classes)), np.float32)
    for fold in np.unique(folds):
        fit = _with(trainer, np.flatnonzero(folds != fold).tolist()).fit()
        unseen = {name: values[folds == fold].astype(np.float32) for name, values in features.items()}
        held_out[folds == fold] = fit.head.probabilities(fit.head.fused(unseen))
    return replace(fit, held_out=held_out, sample=np.arange(len(labels)))


def _with(trainer: HeadTrainer, rows: list[int]) -> HeadTrainer:
    texts, labels, features = trainer.examples.texts, trainer.examples.labels or [], trainer.examples.features
    taken = {name: values[rows] for name, values in features.items()}
    return replace(trainer, examples=EncodedRows([texts[r] for r in rows], [labels[r] for r in rows], taken))
