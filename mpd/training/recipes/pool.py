"""Learning from a pool of unlabelled rows.

The labelled rows' model guesses the pool's classes. Optimal transport evens the guesses out over the classes,
rows that lie together correct each other, and a second model learns the result.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from mpd.heads.head import to_probabilities
from mpd.training.recipes import GUIDE, MANY_CLASSES, stack, take
from mpd.training.recipes.design import Design, Projection
from mpd.training.recipes.linear import LinearFit, LinearProblem, balanced
from mpd.training.recipes.logistic import logistic_matrix
from mpd.training.recipes.ridge import Ridge, left_out
from mpd.training.verbalizer import word_scores

# All of these were set on the pool and dev rows of SST-2, AG News, TREC, CR, Banking77, CLINC150 and
# German tweets.
ROUNDS = 4  # of guessing and learning
POWER = 2  # sharpens the guesses
RELAXATION = 0.4  # of the classes' equal shares: at 0 they are free, and at 1 they are forced
SINKHORN_ROUNDS = 6
NEIGHBOURS, NEIGHBOUR_SHARPNESS = 10, 10.0
FAR, NEAR = 0.8, 0.5  # the share of a row's guess that its neighbours give, with many classes and with few
# For logistic regression:
MASS, TOTAL_MASS = 3.0, 36.0  # in labelled rows: what a class's guesses may weigh, or all classes' if more
STEPS = 12  # of L-BFGS in each round
LOGISTIC_PENALTY, LOGISTIC_GAIN = 0.18, 2.0
# For ridge regression:
PENALTY = 3.0
SHARPEN = 2.0  # of the first model's logits, for the first guesses
KEEP, GAIN = 1.0, 6.0  # in each round's logits, the weights of the first model and of the left-out fits
SECOND = 9.0  # in the head's logits, the weight of the last model beside the first
INTERCEPT = 0.85  # kept of the guessed shares; at 0 a rare class swells, and at 1 a common one does
# A model that has learnt its own guesses is too sure of them, so only this share of its logits is believed.
TRUST = {"ridge": 0.35, "logistic": 0.85}

# From the labelled rows' model and the rows that it did not see: a new model, and its views of those rows.
Learner = Callable[[Projection, np.ndarray], tuple[Projection, np.ndarray]]


def with_pool(problem: LinearProblem, first: LinearFit) -> LinearFit:
    """Every fold learns the pool anew, so a held-out row's label never reaches its own guess."""
    pool = Pool(problem, first)
    learn = _by_logistic(pool) if first.choice.solver == "logistic" else _by_ridge(pool)
    held_out = [learn(problem.without(first.choice, fold), fold)[1] for fold in problem.folds]
    projection, no_rows = learn(first.projection, problem.sample[:0])
    views = np.concatenate([no_rows, *held_out])
    return replace(first, projection=projection, held_out=views, trust=TRUST[first.choice.solver])


class Pool:
    def __init__(self, problem: LinearProblem, first: LinearFit) -> None:
        self.problem, self.choice, self.features = problem, first.choice, problem.data.pool
        both = stack([problem.features, self.features])
        self.design = Design(both, self.choice.layers, self.choice.sentence_share)
        self.rows = slice(len(problem.targets), None)  # of the design
        guide = self.features.get(GUIDE, self.features.get("pooled"))
        self.guide = Design(self.features if guide is None else {"pooled": guide})
        # Many fine classes are clusters of sentence vectors. A few broad ones, such as opinions, cut across
        # the clusters, and neighbours swell the commonest. Ridge's left-out fits smooth enough without them.
        share = FAR if problem.targets.shape[1] >= MANY_CLASSES else NEAR
        smoothed = share == NEAR and self.choice.solver == "ridge"
        self.spreading = None if smoothed else spreading(self.guide.rows, share)
        self.word_logits = np.zeros(1, np.float32)
        if first.words:
            scores = word_scores(first.words, self.features)[:, problem.modes.classes]
            self.word_logits = np.float32(problem.sharpness * problem.word_weight) * scores

    def logits(self, projection: Projection) -> np.ndarray:
        scores = projection.views(self.features).mean(axis=1)
        return np.float32(self.problem.sharpness) * scores + self.word_logits

    def guesses(self, logits: np.ndarray) -> np.ndarray:
        plan = transport_plan(logits, RELAXATION)
        sharp = (plan if self.spreading is None else self.spreading @ plan) ** POWER
        return (sharp / sharp.sum(axis=1, keepdims=True)).astype(np.float32)


def _by_logistic(pool: Pool) -> Learner:
    problem, design = pool.problem, pool.design
    mass = max(MASS, TOTAL_MASS / len(problem.modes.classes))

    def learn(start: Projection, fold: np.ndarray) -> tuple[Projection, np.ndarray]:
        targets, logits = problem.modes.targets.astype(np.float32), pool.logits(start)
        targets[fold] = 0
        matrix = np.zeros((design.rows.shape[1], targets.shape[1]), np.float32)
        for _ in range(ROUNDS):
            guesses = pool.guesses(logits)
            guesses *= mass / np.maximum(guesses.sum(axis=0), mass)
            wanted = np.vstack([balanced(targets), guesses])
            matrix = logistic_matrix(design.rows, wanted, LOGISTIC_PENALTY, matrix, STEPS)
            logits = LOGISTIC_GAIN * (design.rows[pool.rows] @ matrix) + pool.word_logits
        projection = design.projection(matrix * np.float32(LOGISTIC_GAIN / problem.sharpness))
        return projection, projection.views(take(problem.features, fold))

    return learn


def _by_ridge(pool: Pool) -> Learner:
    """The head's features and the sentence model's teach each other, each by its fits of left-out rows."""
    problem, own, other = pool.problem, _Smoother(pool.design), _Smoother(pool.guide)

    def learn(start: Projection, fold: np.ndarray) -> tuple[Projection, np.ndarray]:
        rows, targets = take(problem.features, fold), problem.modes.targets.astype(np.float32)
        targets[fold] = to_probabilities(problem.sharpness * start.views(rows).mean(axis=1), "single")
        first = pool.logits(start)
        guesses = pool.guesses(SHARPEN * first)
        for _ in range(ROUNDS):
            fits = own.left_out(np.vstack([targets, guesses]))[pool.rows] + other.left_out(guesses)
            guesses = pool.guesses(KEEP * first + GAIN * fits)
        wanted = np.vstack([targets, guesses]) * np.float32(SECOND / problem.sharpness)
        centred, intercept = _centred(wanted)
        second = pool.design.projection(own.ridge.matrix(centred))
        second = replace(second, offsets=second.offsets + intercept)
        unseen = left_out(second.views(rows), centred[fold] + intercept, own.leverage[fold])
        return start.plus(second), start.views(rows) + unseen

    return learn


class _Smoother:
    """Ridge regression on all of a design's rows."""

    def __init__(self, design: Design) -> None:
        self.ridge = Ridge(design.rows, PENALTY)
        self.leverage = self.ridge.leverage(design, np.arange(len(design.rows)))

    def left_out(self, targets: np.ndarray) -> np.ndarray:
        """Each row's fit by a regression without it, so that no guess vouches for itself."""
        centred, intercept = _centred(targets)
        fits = self.ridge.rows @ self.ridge.matrix(centred)
        return left_out(fits[:, None], centred, self.leverage.mean(axis=1, keepdims=True))[:, 0] + intercept


def _centred(targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Less their mean, and the part of it that is put back, through which a skewed pool stays skewed."""
    mean = targets.mean(axis=0)
    return targets - mean, np.float32(INTERCEPT) * (mean - mean.mean())


def transport_plan(logits: np.ndarray, relaxation: float) -> np.ndarray:
    """Unbalanced Sinkhorn: every row is sent on whole, and the classes' shares are only drawn to be equal."""
    shifts = np.zeros(logits.shape[1], np.float32)
    for _ in range(SINKHORN_ROUNDS):
        shares = to_probabilities(logits + shifts, "single").mean(axis=0)
        shifts = relaxation * (shifts - np.log(len(shares) * shares + 1e-9))
    return to_probabilities(logits + shifts, "single")


def spreading(rows: np.ndarray, share: float) -> np.ndarray:
    """`[N, N]`: how much of each row's guess comes from each other's, once guesses have spread and settled.

    This is label propagation in closed form, on the graph that joins rows to their nearest by the cosine.
    """
    units = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    cosines = units @ units.T
    np.fill_diagonal(cosines, -1)
    nearest = np.argpartition(-cosines, NEIGHBOURS, axis=1)[:, :NEIGHBOURS]
    closeness = to_probabilities(NEIGHBOUR_SHARPNESS * np.take_along_axis(cosines, nearest, 1), "single")
    links = np.zeros_like(cosines)
    np.put_along_axis(links, nearest, closeness, axis=1)
    links = links + links.T
    steps = share * links / links.sum(axis=1, keepdims=True)
    return (1 - share) * np.linalg.inv(np.eye(len(rows), dtype=steps.dtype) - steps)
