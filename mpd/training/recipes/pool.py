"""Learning from a pool of unlabelled rows, as far as the pool supports it.

Self-training gains the most, but it assumes that the classes have about equal shares. A mixture model
estimates the shares, and gains less. The result is a weighted average of these two and the model of the
labelled rows, so a pool that is skewed, or about something else, leaves that model nearly as it was.
"""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from mpd.dataset import take_features
from mpd.kernels.sinkhorn_numpy import unit
from mpd.tasks.label_space import softmax
from mpd.training.recipes.design import Design, Projection
from mpd.training.recipes.linear import LinearFit, LinearProblem
from mpd.training.recipes.self_training import SHRINKAGE, Learner, PseudoLabeller, self_trainer

# These were set on the pool and training rows of AG News, SST-2, SST-5, TREC, Subj, CR, MPQA, SMS spam,
# Banking77 and CLINC150.
ROUNDS = 8  # of expectation-maximisation
MAX_POOL_WEIGHT = 20  # in a class's centroid, its pool rows weigh at most as much as this many labelled rows
SHARPNESS = 3.0  # the standard deviation of a mixture's logits over the pool
LABELLED_SHARE = 0.5  # of those logits, the part from the labelled rows' model, in the anchored mixture
PRIOR_WEIGHT = 0.5  # of the log of each class's estimated share, likewise
# In the finished model, unless it has only names. More would cost a class that the pool lacks its recall.
FINAL_PRIOR_WEIGHT = 1.25
MIXTURE_WEIGHT = 0.8  # the most weight that the anchored mixture gets in the average
HALF_SKEW = 0.036  # evenness is 0.5 where skew * classes ** (1 / 6) equals this
# Each of these maps a range of measured values, linearly, to a range of weights.
AGREEMENT = [0.05, 0.4], [0.25, 1.0]  # the share of the logits' variance that lies between clusters
COVERAGE = [0.1, 0.35], [0.0, 1.0]  # the labelled rows' mean percentile of density
NEIGHBOURS = 20  # the most pool rows by which the density round a row is measured
MIN_WEIGHT = 0.03  # a model with a lower weight is left out of the average
SAMPLE = 300  # rows at which the density is measured
TINY = 1e-6


@dataclass(frozen=True)
class Mixture:
    """A centroid for each class, fitted to a pool. It adds `rows @ weights + offsets` to a model's logits."""

    posteriors: np.ndarray  # [N, M], of the pool's rows
    weights: np.ndarray  # [d, M]
    offsets: np.ndarray  # [M]
    priors: np.ndarray  # [M]: the log of each class's share, on the scale of the offsets


@dataclass(frozen=True)
class _Member:
    """One model of the average."""

    learn: Learner
    weight: float
    shrinkage: float | None = None  # calibrates its logits; by default it is as sure as the first model


def fit_with_pool(problem: LinearProblem, first: LinearFit) -> tuple[LinearFit, dict[str, float]]:
    """The averaged model, or `first` itself if the pool is of no use, and the measures that decided."""
    labeller = PseudoLabeller(problem, first)
    known, rows = np.split(labeller.design.rows, [len(problem.targets)])
    even, agreed = assess_clusters(rows, labeller.logits(first.projection), known, problem.modes.targets)
    covered = _coverage(problem, labeller.design)
    # Names are unlike any text, so without labelled rows neither measure counts as much against the pool.
    trust = agreed**2 if problem.train else agreed
    self_training = even * trust * (covered if problem.train else 1.0)
    mixture = (1 - self_training) * trust * covered**2 * MIXTURE_WEIGHT
    members = []
    if self_training >= MIN_WEIGHT:
        members.append(_Member(self_trainer(labeller), self_training, SHRINKAGE[labeller.solver]))
    if mixture >= MIN_WEIGHT:
        members.append(_Member(_mixture_learner(labeller), mixture))
    measures = {"pool_evenness": even, "pool_agreement": agreed, "pool_coverage": covered}
    averaged = _average(labeller, first, members) if members else first
    return averaged, {name: round(value, 2) for name, value in measures.items()}


def assess_clusters(
    rows: np.ndarray, logits: np.ndarray, known: np.ndarray, targets: np.ndarray
) -> tuple[float, float]:
    """Cluster a pool's `rows[N, d]`, and return its evenness and its agreement, each from 0 to 1.

    `logits[N, M]` are a model's for the pool, and `known[n, d]` are the labelled rows, with their `targets`.

    Evenness falls with the skew, which is the squared distance of the classes' shares from equal ones. The
    clusters' sizes understate the skew, as a common class may fill several clusters. The mean logits
    overstate it, as they hold the model's bias too. So the geometric mean of the two estimates is used.

    Agreement is low if the clusters are not the classes, but follow something else, such as topic or style.
    """
    logits = _centred(logits)
    posteriors, mean = (
        fit_mixture(rows, logits, known, targets, anchored=False).posteriors,
        logits.mean(axis=0),
    )
    shares = posteriors.mean(axis=0)
    cluster_logits = posteriors.T @ logits / (len(rows) * shares[:, None] + TINY)
    by_sizes = ((shares - shares.mean()) ** 2).sum()
    by_logits = (mean**2).mean() / ((cluster_logits**2).mean() + TINY)
    skew = float(np.sqrt(by_sizes * by_logits)) * len(shares) ** (1 / 6)
    between_clusters = (shares @ (cluster_logits - mean) ** 2).mean() / _spread(logits) ** 2
    return 1 / (1 + (skew / HALF_SKEW) ** 4), float(np.interp(between_clusters, *AGREEMENT))


def fit_mixture(
    rows: np.ndarray, logits: np.ndarray, known: np.ndarray, targets: np.ndarray, anchored: bool
) -> Mixture:
    """Soft k-means on a pool's `rows`, from a model's `logits`. The `known` rows stay in their classes.

    An anchored mixture adds those logits, and the classes' estimated shares, to its own in every round.
    """
    anchor, prior_weight = (LABELLED_SHARE, PRIOR_WEIGHT) if anchored else (0.0, 0.0)
    spread, targets = _spread(logits), targets.astype(np.float32)
    sums, counts, squares = targets.T @ known, targets.sum(axis=0), np.einsum("nd,nd->n", rows, rows)[:, None]
    posteriors = softmax(2 * logits / spread)
    for _ in range(ROUNDS):
        sizes = posteriors.sum(axis=0)
        members = posteriors * (MAX_POOL_WEIGHT / np.maximum(sizes, MAX_POOL_WEIGHT))
        totals = np.maximum(counts + members.sum(axis=0), TINY)
        centroids = (sums + members.T @ rows) / totals[:, None]
        offsets = -(centroids**2).sum(axis=1) / 2
        scores = rows @ centroids.T + offsets - members * squares / totals  # less each row's pull on itself
        gain = (1 - anchor) * SHARPNESS / _spread(scores)
        priors = np.log(sizes / sizes.mean() + 0.1)
        posteriors = softmax(gain * scores + prior_weight * priors + anchor * SHARPNESS / spread * logits)
    scale = spread / (LABELLED_SHARE * SHARPNESS)
    return Mixture(posteriors, scale * gain * centroids.T, scale * gain * offsets, scale * priors)


def coverage(rows: np.ndarray, known: np.ndarray, classes: int) -> float:
    """From 0 to 1: how far a pool's `rows[N, d]` are about the same things as the `known[n, d]` ones.

    If they are, then the pool is as dense round a known row as it is round one of its own.
    """
    rows, known = unit(rows.astype(np.float32)), unit(known[:: -(-len(known) // SAMPLE)].astype(np.float32))
    count = min(NEIGHBOURS, max(3, len(rows) // classes // 2))

    def density(cosines: np.ndarray) -> np.ndarray:
        return np.partition(cosines, -count, axis=1)[:, -count:].mean(axis=1)

    sample = np.arange(0, len(rows), -(-len(rows) // SAMPLE))
    own = rows[sample] @ rows.T
    own[np.arange(len(sample)), sample] = -1
    percentile = (density(known @ rows.T)[:, None] >= density(own)).mean()
    return float(np.interp(percentile, *COVERAGE))


def _average(labeller: PseudoLabeller, first: LinearFit, members: list[_Member]) -> LinearFit:
    """Average the members' logits and, with the weight that is left, those of `first`.

    Each fold learns from the pool anew, so no validation row's label reaches its own pseudo-labels.
    """
    problem = labeller.problem

    def learn(start: Projection, fold: np.ndarray) -> list[tuple[Projection, np.ndarray]]:
        unchanged = start, start.views(take_features(problem.features, fold))
        return [unchanged, *(member.learn(start, fold) for member in members)]

    projections, no_views = zip(*learn(first.projection, problem.validation[:0]), strict=True)
    weights = np.array([1 - sum(member.weight for member in members), *(member.weight for member in members)])
    spreads = np.array([_spread(labeller.logits(projection)) for projection in projections])
    factors = weights / spreads  # as if all had the same spread
    factors = (factors / factors.sum()).astype(np.float32)
    views = [np.tensordot(factors, no_views, 1)]
    for fold in problem.folds:
        learnt = learn(problem.fit_without(first.hyperparameters, fold), fold)
        views.append(np.tensordot(factors, [of_fold for _, of_fold in learnt], 1))
    projection = reduce(Projection.plus, map(Projection.times, projections, factors))
    calibrated = [spreads[0]] + [
        member.shrinkage * spread if member.shrinkage else spreads[0]
        for member, spread in zip(members, spreads[1:], strict=True)
    ]
    shrinkage = float(weights @ calibrated / (factors @ spreads))
    return replace(
        first, fit_all_rows=lambda: projection, validation_views=np.concatenate(views), shrinkage=shrinkage
    )


def _coverage(problem: LinearProblem, design: Design) -> float:
    """Of the labelled rows, or else of the names. Sentence vectors are used if the head has them."""
    count, classes = len(problem.train) or len(problem.targets), len(problem.train.space.classes)
    if "pooled" in problem.features:
        return coverage(problem.options.pool.features["pooled"], problem.features["pooled"][:count], classes)
    return coverage(design.rows[len(problem.targets) :], design.rows[:count], classes)


def _mixture_learner(labeller: PseudoLabeller) -> Learner:
    problem, design = labeller.problem, labeller.design
    known, rows = np.split(design.rows, [len(problem.targets)])
    prior_weight = FINAL_PRIOR_WEIGHT if problem.train else PRIOR_WEIGHT

    def learn(start: Projection, fold: np.ndarray) -> tuple[Projection, np.ndarray]:
        targets = problem.weighted_targets
        targets[fold] = 0
        mixture = fit_mixture(rows, labeller.logits(start), known, targets, anchored=True)
        change = design.projection(mixture.weights).shifted(mixture.offsets + prior_weight * mixture.priors)
        projection = start.plus(change.times(1 / problem.inverse_temperature))
        return projection, projection.views(take_features(problem.features, fold))

    return learn


def _centred(logits: np.ndarray) -> np.ndarray:
    return logits - logits.mean(axis=1, keepdims=True)


def _spread(logits: np.ndarray) -> float:
    """The standard deviation of logits over the rows, less what each row or each class has in common."""
    return max(float(_centred(logits - logits.mean(axis=0)).std()), TINY)
