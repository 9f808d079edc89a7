"""Cross-validation of a trained classifier: each training row is predicted by a head that never saw it."""

from dataclasses import replace

import numpy as np

from mpd.dataset import Dataset, take_features
from mpd.errors import MPDError
from mpd.evaluation.copies import copy_groups
from mpd.inference.model import Model
from mpd.inference.novelty import topic_vectors
from mpd.inference.scores import Scores
from mpd.training.trainer import Trainer

FOLDS = 8  # for a recipe that does no cross-validation of its own
FEW_COPIES = 0.1  # up to this share of the rows, copies hardly change the scale of a head's confidence


def can_cross_validate(model: Model) -> bool:
    return not model.is_cascade and bool(model.first.examples)


def cross_validate(model: Model, remedy: str, every_row: bool = False) -> Dataset:
    """The training rows, or a sample of very many, with their out-of-fold probabilities.

    Near copies that share a label count once, unless `every_row`. `remedy` says what to do instead, if the
    classifier holds no labelled rows.
    """
    if not can_cross_validate(model):
        cause = model.missing_rows or (
            "This classifier has no labelled rows of its own to leave out: it is zero-shot, a student or "
            "fine-tuned, or was saved without them."
        )
        raise MPDError(f"{cause} {remedy}")
    trainer = Trainer.of(model)
    rows, groups = trainer.examples, copy_groups(trainer.examples.texts).tolist()
    originals = _originals(rows, groups)
    kept = np.unique(originals)
    if every_row and len(kept) < (1 - FEW_COPIES) * len(rows):
        # A head that learns many copies is more confident than one that doesn't, so a threshold for it must
        # come from heads that learn them too.
        return _grouped_folds(trainer, groups)
    distinct = trainer if len(kept) == len(rows) else replace(trainer, examples=rows.take(kept))
    known = model.first.validation if distinct is trainer else None
    validation = (
        known or distinct.stacked.validation or _grouped_folds(distinct, [groups[row] for row in kept])
    )
    if not every_row:
        return validation
    # Each copy takes the probabilities of its original.
    identities = [(text, repr(label)) for text, label in zip(rows.texts, rows.labels, strict=True)]
    scored = zip(validation.texts, map(repr, validation.labels), strict=True)
    index_of = {identity: index for index, identity in enumerate(scored)}
    found = np.array([index_of.get(identities[original], -1) for original in originals.tolist()])
    copies = replace(rows, features={}).take(np.flatnonzero(found >= 0))
    return replace(copies, probabilities=validation.probabilities[found[found >= 0]])


def deployed_scores(model: Model, rows: Dataset) -> Scores:
    """The cross-validated scores of training rows, discounted for novelty as those of new texts would be."""
    stage = model.first
    if not (stage.discounts_novel and stage.novelty and stage.examples):
        return Scores.of(rows)
    index_of, profile = {text: row for row, text in enumerate(stage.examples.texts)}, stage.novelty.profile
    vectors = topic_vectors(
        take_features(stage.examples.features, np.array([index_of[text] for text in rows.texts]))
    )
    # A row is too near a centroid that it helped to make, so it takes the held-out distance of its rank.
    distances = profile.distances(vectors, rows.texts, stage.embedder.first)
    made = np.array([label != rows.space.none for label in rows.labels])
    distances[made] = profile.reference[
        distances[made].argsort().argsort() * len(profile.reference) // max(made.sum(), 1)
    ]
    probabilities = profile.discounted(rows.probabilities, distances, rows.space.stray_probabilities)
    return Scores.of(replace(rows, probabilities=probabilities))


def distinct_rows(rows: Dataset) -> Dataset:
    """The texts and labels of the first row of each group of near copies that share a label."""
    return replace(rows, features={}).take(np.unique(_originals(rows, copy_groups(rows.texts).tolist())))


def _originals(rows: Dataset, groups: list[int]) -> np.ndarray:
    """For each row, the first row that has its group and its label."""
    firsts: dict[tuple[int, str], int] = {}
    keys = zip(groups, map(repr, rows.labels), strict=True)
    return np.array([firsts.setdefault(key, row) for row, key in enumerate(keys)])


def _grouped_folds(trainer: Trainer, groups: list[int]) -> Dataset:
    """Stratified k-fold cross-validation, in which each group of rows stays in one fold."""
    rows = trainer.examples
    label_of = dict(zip(groups, map(repr, rows.labels), strict=True))
    if len(label_of) < 2:
        raise MPDError("The training rows are all copies of one text, so none can be left out.")
    fold_of = {group: index % FOLDS for index, group in enumerate(sorted(label_of, key=label_of.__getitem__))}
    folds = np.array([fold_of[group] for group in groups])
    probabilities = np.empty(rows.targets.shape, np.float32)
    for fold in np.unique(folds):
        stage = replace(trainer, examples=rows.take(np.flatnonzero(folds != fold))).stage()
        probabilities[folds == fold] = stage.predict_proba(rows.take(np.flatnonzero(folds == fold)))
    return replace(rows, features={}, probabilities=probabilities)
