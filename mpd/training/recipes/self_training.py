"""Self-training on a pool of unlabelled rows whose classes have about equal shares.

The model of the labelled rows gives the pool pseudo-labels. Optimal transport balances them over the classes,
label propagation smooths them between neighbours, and a second model is fitted to the result.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from mpd.dataset import concat_features, take_features
from mpd.tasks.label_space import softmax
from mpd.training.logistic import fit_logistic
from mpd.training.recipes import MANY_CLASSES, POOL_VECTORS, most_classes_have_rows
from mpd.training.recipes.design import Design, Projection, Ridge, leave_one_out
from mpd.training.recipes.linear import TOLERANCE, LinearFit, LinearProblem, class_balanced

# All of these were set on the pool and dev rows of SST-2, AG News, TREC, CR, Banking77, CLINC150 and
# German tweets.
ROUNDS = 4  # of pseudo-labelling and fitting
POWER = 2  # sharpens the pseudo-labels
RELAXATION = 0.4  # how hard the classes are pushed to equal shares: at 0 not at all, at 1 exactly
SINKHORN_ROUNDS = 6
NEIGHBOURS, NEIGHBOUR_INVERSE_TEMPERATURE = 10, 10.0
ALPHA_MANY_CLASSES, ALPHA_FEW_CLASSES = 0.8, 0.5  # of label propagation
# For logistic regression:
MASS, TOTAL_MASS = 3.0, 36.0  # a class's pseudo-labels weigh at most max(MASS, TOTAL_MASS / classes) rows
STEPS = 12  # of L-BFGS in each round
LOGISTIC_PENALTY, LOGISTIC_GAIN = 0.18, 2.0
# For ridge regression:
PENALTY = 3.0
FIRST_GAIN = 2.0  # of the first model's logits, for the first pseudo-labels
FIRST_MODEL_WEIGHT, LEAVE_ONE_OUT_WEIGHT = 1.0, 6.0  # in each round's logits
LAST_MODEL_WEIGHT = 9.0  # in the head's logits, beside the first model
INTERCEPT = 0.85  # the share of the intercept that is kept; at 0 a rare class swells, and at 1 a common one
# A model that has learnt its own pseudo-labels is overconfident, so its logits are shrunk.
SHRINKAGE = {"ridge": 0.35, "logistic": 0.85}

# Takes the labelled rows' model and a held-out fold. Gives the self-trained model and its views of that fold.
Learner = Callable[[Projection, np.ndarray], tuple[Projection, np.ndarray]]


class PseudoLabeller:
    """Turns a model's logits for the pool into pseudo-labels."""

    def __init__(self, problem: LinearProblem, first: LinearFit) -> None:
        self.problem, self.features, chosen = problem, problem.options.pool.features, first.hyperparameters
        self.solver = chosen.solver
        both = concat_features([problem.features, self.features])
        self.design = Design(both, chosen.layers, chosen.sentence_share)
        self.pool_rows = slice(len(problem.targets), None)  # of that design matrix
        self.word_logits = np.zeros(1, np.float32)
        if first.words:
            scores = first.words.bulk_scores(self.features)[:, problem.modes.classes]
            self.word_logits = np.float32(problem.inverse_temperature * problem.word_weight) * scores

    @cached_property
    def sentence_design(self) -> Design:
        vectors = self.features.get(POOL_VECTORS, self.features.get("pooled"))
        return Design(self.features if vectors is None else {"pooled": vectors})

    @cached_property
    def propagation(self) -> np.ndarray | None:
        # Many fine classes are clusters of sentence vectors. A few broad ones, such as opinions, cut across
        # the clusters, so that propagation swells the commonest. Ridge's fits are smooth enough without it.
        alpha = ALPHA_MANY_CLASSES if self.problem.targets.shape[1] >= MANY_CLASSES else ALPHA_FEW_CLASSES
        skipped = alpha == ALPHA_FEW_CLASSES and self.solver == "ridge"
        return None if skipped else propagation_matrix(self.sentence_design.rows, alpha)

    def logits(self, projection: Projection) -> np.ndarray:
        scores = projection.views(self.features).mean(axis=1)
        return np.float32(self.problem.inverse_temperature) * scores + self.word_logits

    def pseudo_labels(self, logits: np.ndarray) -> np.ndarray:
        plan = transport_plan(logits, RELAXATION)
        sharpened = (plan if self.propagation is None else self.propagation @ plan) ** POWER
        return (sharpened / sharpened.sum(axis=1, keepdims=True)).astype(np.float32)


def self_trainer(labeller: PseudoLabeller) -> Learner:
    learn = _by_logistic(labeller) if labeller.solver == "logistic" else _by_ridge(labeller)
    if most_classes_have_rows(labeller.problem.train):
        return learn
    # Names are unlike texts in ways that favour some classes. An even pool's mean score is that bias.
    return lambda start, fold: learn(start.shifted(-start.views(labeller.features).mean(axis=(0, 1))), fold)


def _by_logistic(labeller: PseudoLabeller) -> Learner:
    problem, design = labeller.problem, labeller.design
    mass = max(MASS, TOTAL_MASS / len(problem.modes.classes))

    def learn(start: Projection, fold: np.ndarray) -> tuple[Projection, np.ndarray]:
        targets, logits = problem.weighted_targets, labeller.logits(start)
        targets[fold] = 0
        weights = np.zeros((design.rows.shape[1], targets.shape[1]), np.float32)
        for _ in range(ROUNDS):
            pseudo_labels = labeller.pseudo_labels(logits)
            pseudo_labels *= mass / np.maximum(pseudo_labels.sum(axis=0), mass)
            weights = fit_logistic(
                [design.rows],
                np.vstack([class_balanced(targets), pseudo_labels]),
                problem.train.space,
                penalty=LOGISTIC_PENALTY,
                start=weights,
                steps=STEPS,
                tolerance=TOLERANCE,
            )
            logits = LOGISTIC_GAIN * (design.rows[labeller.pool_rows] @ weights) + labeller.word_logits
        projection = design.projection(weights * np.float32(LOGISTIC_GAIN / problem.inverse_temperature))
        return projection, projection.views(take_features(problem.features, fold))

    return learn


def _by_ridge(labeller: PseudoLabeller) -> Learner:
    """Co-training: the head's features and the sentence vectors teach each other by leave-one-out fits."""
    problem = labeller.problem
    own, sentence = (_ridge_with_leverage(design) for design in (labeller.design, labeller.sentence_design))

    def learn(start: Projection, fold: np.ndarray) -> tuple[Projection, np.ndarray]:
        held_out, targets = take_features(problem.features, fold), problem.modes.targets.astype(np.float32)
        targets[fold] = softmax(problem.inverse_temperature * start.views(held_out).mean(axis=1))
        first = labeller.logits(start)
        pseudo_labels = labeller.pseudo_labels(FIRST_GAIN * first)
        for _ in range(ROUNDS):
            fits = _smoothed(*own, np.vstack([targets, pseudo_labels]))[labeller.pool_rows]
            fits = fits + _smoothed(*sentence, pseudo_labels)
            pseudo_labels = labeller.pseudo_labels(FIRST_MODEL_WEIGHT * first + LEAVE_ONE_OUT_WEIGHT * fits)
        gain, (ridge, leverage) = np.float32(LAST_MODEL_WEIGHT / problem.inverse_temperature), own
        centred, intercept = _centred(np.vstack([targets, pseudo_labels]) * gain)
        second = labeller.design.projection(ridge.weights(centred)).shifted(intercept)
        unseen = leave_one_out(second.views(held_out), centred[fold] + intercept, leverage[fold])
        return start.plus(second), start.views(held_out) + unseen

    return learn


def _ridge_with_leverage(design: Design) -> tuple[Ridge, np.ndarray]:
    ridge = Ridge(design.rows, PENALTY)
    return ridge, ridge.leverage(design, np.arange(len(design.rows)))


def _smoothed(ridge: Ridge, leverage: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Each row's leave-one-out prediction, so that no pseudo-label confirms itself."""
    centred, intercept = _centred(targets)
    fits = ridge.rows @ ridge.weights(centred)
    return leave_one_out(fits[:, None], centred, leverage.mean(axis=1, keepdims=True))[:, 0] + intercept


def _centred(targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return centred targets and a damped intercept, which preserves class imbalance."""
    mean = targets.mean(axis=0)
    return targets - mean, np.float32(INTERCEPT) * (mean - mean.mean())


def transport_plan(logits: np.ndarray, relaxation: float) -> np.ndarray:
    """Unbalanced Sinkhorn: each row sums to 1, and the classes are pushed towards equal shares."""
    shifts = np.zeros(logits.shape[1], np.float32)
    for _ in range(SINKHORN_ROUNDS):
        shares = softmax(logits + shifts).mean(axis=0)
        shifts = relaxation * (shifts - np.log(len(shares) * shares + 1e-9))
    return softmax(logits + shifts)


def propagation_matrix(rows: np.ndarray, alpha: float) -> np.ndarray:
    """`[N, N]`: label propagation in closed form, on the rows' nearest-neighbour graph by cosine."""
    units = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
    cosines = units @ units.T
    np.fill_diagonal(cosines, -1)
    nearest = np.argpartition(-cosines, NEIGHBOURS, axis=1)[:, :NEIGHBOURS]
    closeness = softmax(NEIGHBOUR_INVERSE_TEMPERATURE * np.take_along_axis(cosines, nearest, 1))
    links = np.zeros_like(cosines)
    np.put_along_axis(links, nearest, closeness, axis=1)
    links = links + links.T
    steps = alpha * links / links.sum(axis=1, keepdims=True)
    return (1 - alpha) * np.linalg.inv(np.eye(len(rows), dtype=steps.dtype) - steps)
