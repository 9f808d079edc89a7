"""A linear head for an LLM's hard labels, with an out-of-fold prediction for each row. It knows no texts."""

from dataclasses import dataclass

import numpy as np

from mpd.evaluation.copies import one_per_group
from mpd.tasks.label_space import LabelSpace, softmax
from mpd.training.distillation.pool import FREQUENT
from mpd.training.logistic import fit_logistic

FOLDS = 10
CHOOSING_FOLDS = 3  # held out together, to choose the prior
PRIOR_STDS = 2.0, 1.0, 4.0, 8.0  # of the weights, for features of length 1; the default comes first
MIN_GAIN = 0.02  # the share by which another prior must lower the loss
NAME_WEIGHT = 6.0  # a class's weights start at this multiple of its name's unit vector
SHRINKAGE = 2.0  # times the mean variance, added to the within-class covariance before whitening
STEPS = 30  # of L-BFGS
SCALES = np.geomspace(0.25, 4, 33)  # tried as the inverse temperature


@dataclass(frozen=True)
class Folds:
    """The folds serve both tests of `mpd.evaluation.copies`: all rows, and one new row of each message."""

    fold: np.ndarray  # [N]; -1 for a row that only teaches
    groups: np.ndarray  # [N], of near copies
    new: np.ndarray  # [N] mask: the rows that are predicted with none of their copies in sight

    @classmethod
    def of(cls, groups: np.ndarray, may_test: np.ndarray, seed: int) -> "Folds":
        fold = np.full(len(groups), -1)
        fold[may_test] = np.random.default_rng([seed, 1]).permutation(int(may_test.sum())) % FOLDS
        first, sizes = (
            one_per_group(np.where(may_test, groups, -1), seed) & may_test,
            np.bincount(groups)[groups],
        )
        return cls(fold, groups, first & (sizes < FREQUENT * np.median(sizes[one_per_group(groups)])))

    def training(self, held_out: np.ndarray) -> np.ndarray:
        """`[N]` mask: the rows that may teach while those of the mask `held_out` are predicted."""
        return ~held_out & ~np.isin(self.groups, self.groups[held_out & self.new])

    def take(self, rows: np.ndarray) -> "Folds":
        return Folds(self.fold[rows], self.groups[rows], self.new[rows])


@dataclass(frozen=True)
class Validated:
    weights: np.ndarray  # [C, H], fitted on all the rows
    biases: np.ndarray  # [C]
    probabilities: np.ndarray  # [N, C], each from a head that was fitted without the row
    loss: float  # their mean cross-entropy


def cross_validate(vectors: np.ndarray, targets: np.ndarray, names: np.ndarray, folds: Folds) -> Validated:
    """From `vectors[N, H]`, `targets[N, C]` and the class names' vectors `[C, H]`, or zeros for a code."""

    def fit(rows: np.ndarray, std: float) -> tuple[np.ndarray, np.ndarray]:
        # A message counts by the root of its copies, so that a common one does not drown the rest.
        copies = np.bincount(folds.groups[rows])[folds.groups[rows]]
        return _fit(vectors[rows], (targets[rows] / np.sqrt(copies)[:, None]).astype(np.float32), names, std)

    def predict(held_out: np.ndarray, std: float) -> np.ndarray:
        weights, biases = fit(folds.training(held_out), std)
        return vectors[held_out] @ weights.T + biases

    has_class = (targets.max(axis=1) == 1) & (folds.fold >= 0)
    choosing = has_class & (folds.fold < CHOOSING_FOLDS)
    losses = np.array([_scaled(predict(choosing, std), targets[choosing])[0] for std in PRIOR_STDS])
    std = PRIOR_STDS[losses.argmin() if losses.min() < (1 - MIN_GAIN) * losses[0] else 0]
    logits = np.zeros_like(targets, np.float32)
    for fold in range(FOLDS):
        logits[folds.fold == fold] = predict(folds.fold == fold, std)
    loss, scale = _scaled(logits[has_class], targets[has_class])
    weights, biases = fit(np.ones(len(targets), bool), std)
    return Validated(scale * weights, scale * biases, softmax(scale * logits), loss)


def _fit(
    vectors: np.ndarray, targets: np.ndarray, names: np.ndarray, std: float
) -> tuple[np.ndarray, np.ndarray]:
    """Logistic regression on partly whitened vectors. Returns weights `[C, H]` and biases for raw ones."""
    mean = vectors.mean(axis=0)
    centred = vectors - mean
    centroids = targets.T @ centred / np.maximum(targets.sum(axis=0), 1e-6)[:, None]
    residuals = centred - centroids[targets.argmax(axis=1)]
    variances, axes = np.linalg.eigh(residuals.T @ residuals)
    whitening = axes / np.sqrt(np.abs(variances) + SHRINKAGE * variances.mean() + 1e-12)
    whitened = centred @ whitening
    length = max(float(np.sqrt((whitened**2).sum(axis=1).mean())), 1e-6)
    features = np.column_stack([whitened / length, np.ones(len(vectors), np.float32)])

    directions = (names - mean) @ whitening * names.any(axis=1, keepdims=True)
    prior = (
        NAME_WEIGHT * (directions / np.maximum(np.linalg.norm(directions, axis=1, keepdims=True), 1e-12)).T
    )
    offsets, space = features[:, :-1] @ prior, LabelSpace([])
    fitted = fit_logistic(
        [features], targets, space, penalty=std**-2, offsets=offsets, steps=STEPS, tolerance=0
    )
    weights = (whitening @ (prior + fitted[:-1]) / length).T
    return weights, fitted[-1] - weights @ mean


def _scaled(logits: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
    """Temperature scaling: the lowest mean cross-entropy, and the factor on the logits that gives it."""
    space = LabelSpace([])
    return min((float(space.cross_entropy(s * logits, targets)[0].mean()), s) for s in SCALES.tolist())
