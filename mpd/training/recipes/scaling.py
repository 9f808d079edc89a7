"""Temperature scaling: weigh the scores, label words and class priors to calibrate the probabilities."""

from dataclasses import replace

import numpy as np

from mpd.dataset import Dataset
from mpd.head import Head
from mpd.training.logistic import fit_logistic
from mpd.training.recipes import Fit, mean_shots
from mpd.training.recipes.linear import LinearFit, LinearProblem

# Normal priors of the weights, set on the dev rows of the paper's nine tasks.
SCALE_STD, WORD_STD = 0.6, 0.3  # as shares of the default inverse temperature
MIN_SCALE = 0.15  # likewise; validation rows that look like noise must not invert the scores
PAIR_SHOTS = 1.5  # pairs are harder than single texts: with so many rows a class, the default is halved
CLASS_PRIOR_MEANS, CLASS_PRIOR_STDS = [0.5], [0.3]  # for the log of a class's share of the rows
MULTI_PRIOR_MEANS, MULTI_PRIOR_STDS = [1.0, 0.0], [0.5, 1.0]  # for a label's log odds, and for a constant


def scale_scores(problem: LinearProblem, linear: LinearFit, scores: np.ndarray, factor: float = 1.0) -> Fit:
    """Fit a head's temperature, beta and biases to the out-of-fold `scores[n, C]` of the validation rows.

    The head has no layer yet. `scores` are `factor` times those of the layer that it will get.
    """
    train, space = problem.train, problem.train.space
    default, beta = linear.shrinkage * problem.inverse_temperature, problem.word_weight
    if train.pairs and train.space.kind == "single":
        default *= mean_shots(train) / (mean_shots(train) + PAIR_SHOTS)
    validation, counts = problem.validation_rows, problem.weights @ problem.targets
    if space.exclusive:
        sizes = np.maximum(counts, 0.5) / problem.modes.counts
        priors, means, stds = np.log(sizes / sizes.mean())[:, None], CLASS_PRIOR_MEANS, CLASS_PRIOR_STDS
        # Without its only row a class is unknown, so that row says nothing about new texts.
        usable = validation.targets @ train.targets.sum(axis=0) >= 2
    else:
        odds = np.log((counts + 0.5) / (len(problem.targets) - counts + 0.5))
        priors, means, stds = np.stack([odds, np.ones_like(odds)], -1), MULTI_PRIOR_MEANS, MULTI_PRIOR_STDS
        usable = np.full(len(validation), mean_shots(train) >= 2)
    evidence = np.stack([scores + beta * linear.word_scores, beta * linear.word_scores], axis=-1)
    terms = np.concatenate([evidence, np.broadcast_to(priors, (len(scores), *priors.shape))], axis=-1)
    weights = np.array([default, 0, *means])
    if usable.any():
        deviations = np.array([SCALE_STD * default, WORD_STD * default, *stds])
        weights = fit_weights(terms, validation, weights, deviations, usable)
        weights[0] = max(weights[0], MIN_SCALE * default)
        weights[1] = max(weights[1], -weights[0])  # label words never count against their class

    temperature, logits = float(1 / (weights[0] * factor)), terms @ weights
    biases = (priors @ weights[2:] * temperature).astype(np.float32)
    head = Head(space, None, biases, linear.words, float(beta * weights[:2].sum() * temperature), temperature)
    scored = replace(validation, probabilities=space.probabilities(logits))
    return Fit(head, {}, scored, validation.losses(logits), problem.validation)


def fit_weights(
    terms: np.ndarray,
    rows: Dataset,
    means: np.ndarray,
    stds: np.ndarray,
    usable: np.ndarray | slice = slice(None),
) -> np.ndarray:
    """The MAP weights `[J]` of the logits `terms[N, C, J] @ weights`, under independent normal priors."""
    terms, targets, weights = terms[usable], rows.targets[usable], rows.row_weights[usable]
    standardised = (terms * stds).reshape(-1, len(stds))
    shifts = fit_logistic(
        [standardised], targets, rows.space, offsets=terms @ means, row_weights=weights, tolerance=1e-6
    )
    return means + stds * shifts[:, 0]
