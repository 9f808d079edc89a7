"""Leaving out the part of a pool that is about something else, before it can take over a class.

The pool is cut in two by k-means. A side is left out if few nearest neighbours link it to the other side,
and the labelled rows of every class lie on that other side.
"""

import numpy as np

from mpd.dataset import Dataset, concat_features
from mpd.inference.novelty import first_component
from mpd.kernels.sinkhorn_numpy import unit
from mpd.training.recipes import POOL_VECTORS, FitOptions
from mpd.training.recipes.design import Design
from mpd.training.recipes.linear import Hyperparameters

# These were set on the same rows as the constants of `pool`.
MAX_LINKS = 0.35  # between the sides, as a share of the links that a random cut would have
FEW_CLASSES, MAX_LINKS_FEW_CLASSES = 4, 0.2  # fewer classes often lie on one side by chance
# The side that is kept has its centre at 1, and the other at -1.
MIN_POSITION, MIN_MEAN_POSITION = -0.2, 0.25  # of each class, and of their mean
NEIGHBOURS, ROWS_PER_NEIGHBOUR = 10, 60  # a larger pool has more neighbours
SHOTS = 16  # rows of each class that are looked at
ROUNDS = 12  # of power iteration, and then of k-means


def on_topic(train: Dataset, options: FitOptions) -> Dataset:
    """The pool, less a part that no class is about."""
    pool, known = options.pool, train.first_shots(SHOTS)
    if not known.targets.any(axis=0).all():
        for names in options.names:
            known = known.concat(names)
    features = concat_features([known.features, pool.features])
    known_rows, rows = np.split(unit(Design(features, Hyperparameters.layers).rows), [len(known)])
    vectors = pool.features.get(POOL_VECTORS, pool.features.get("pooled"))
    vectors = rows if vectors is None else unit(vectors.astype(np.float32))

    side, targets = _two_means(vectors), known.targets[:, known.targets.any(axis=0)]
    most = MAX_LINKS if targets.shape[1] >= FEW_CLASSES else MAX_LINKS_FEW_CLASSES
    if side.all() or not side.any() or _links(vectors, side) > most:
        return pool
    positions = _positions(known_rows, rows, side) @ targets / targets.sum(axis=0)
    if positions.mean() < 0:
        side, positions = ~side, -positions
    if positions.min() <= MIN_POSITION or positions.mean() <= MIN_MEAN_POSITION:
        return pool
    return pool.take(np.flatnonzero(side & (_positions(rows, rows, side) > 0)))  # by both kinds of feature


def _two_means(rows: np.ndarray) -> np.ndarray:
    """`[N]`: each row's side, by k-means from a cut across the principal direction."""
    along = first_component(rows, ROUNDS)
    for _ in range(ROUNDS):
        if (along > 0).any() and (along <= 0).any():
            along = _positions(rows, rows, along > 0)
    return along > 0


def _positions(points: np.ndarray, rows: np.ndarray, side: np.ndarray) -> np.ndarray:
    """Where the points lie, from -1 at the centre of `rows[~side]` to 1 at the centre of `rows[side]`."""
    first, second = rows[~side].mean(axis=0), rows[side].mean(axis=0)
    half = (second - first) / 2
    return (points - first - half) @ half / max(half @ half, 1e-12)


def _links(units: np.ndarray, side: np.ndarray) -> float:
    """The nearest neighbours that lie on the other side, as a share of the number that chance would give."""
    cosines, count = units @ units.T, max(NEIGHBOURS, len(units) // ROWS_PER_NEIGHBOUR)
    np.fill_diagonal(cosines, -1)
    nearest = np.argpartition(-cosines, count, axis=1)[:, :count]
    return float((side[nearest] != side[:, None]).mean() / (2 * side.var()))
