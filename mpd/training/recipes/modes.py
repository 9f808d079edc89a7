"""The none class, and any class that is far larger than the rest, is split into clusters, called modes.

A single direction for such a class would absorb its small neighbours. Each mode gets a prototype.
"""

from dataclasses import dataclass

import numpy as np

from mpd.kernels.sinkhorn_numpy import unit

MIN_MODES = 8  # a class is split if it is at least this many times the size of the median one
NONE_ROWS = 2  # for each starting mode of the none class, whose rows have little in common
MIN_ROWS = 3  # distinct ones in a mode, so that its weights don't give away a single row's vector
MAX_MODES = 32  # the most prototypes that the kernel takes
ROUNDS = 10  # of k-means


@dataclass(frozen=True)
class Modes:
    classes: np.ndarray  # [M], ascending, with every class: the class of each mode
    targets: np.ndarray  # [N, M]

    @classmethod
    def of(
        cls, rows: np.ndarray, targets: np.ndarray, split: bool, seed: int, none: int | None = None
    ) -> "Modes":
        """`none` is the column of the none class."""
        sizes = targets.sum(axis=0)
        counts = sizes // median_class_size(targets) if split else np.zeros(len(sizes), int)
        counts[counts < MIN_MODES] = 1
        if split and none is not None:
            counts[none] = max(counts[none], sizes[none] // NONE_ROWS)
        if counts.max() == 1:
            return cls(np.arange(len(counts)), targets)
        parts = []
        for column, count in zip(targets.T, np.minimum(counts, MAX_MODES), strict=True):
            found = np.full(len(rows), -1)
            found[column] = k_means(rows[column], count, seed) if count > 1 else 0
            parts.append(found[:, None] == np.arange(max(found.max(), 0) + 1))
        return cls(np.repeat(np.arange(len(parts)), [part.shape[1] for part in parts]), np.hstack(parts))

    @property
    def counts(self) -> np.ndarray:
        """`[C]`: each class's modes."""
        return np.bincount(self.classes)

    @property
    def any_split(self) -> bool:
        return len(self.classes) > len(self.counts)

    def by_class(self, scores: np.ndarray) -> np.ndarray:
        """From `[..., M]` to `[..., C]`: a class scores as its nearest mode does."""
        return np.maximum.reduceat(scores, self.counts.cumsum() - self.counts, axis=-1)

    def table(self) -> np.ndarray:
        """`[C, Q]`: each class's modes, repeated until every class has as many."""
        counts = self.counts[:, None]
        return counts.cumsum(axis=0) - counts + np.arange(counts.max()) % counts


def median_class_size(targets: np.ndarray) -> int:
    """The median count of rows, among the classes that have any. Of two middle ones, the smaller."""
    counts = targets.sum(axis=0)
    return int(np.quantile(counts[counts > 0], 0.5, method="lower"))


def k_means(rows: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Each row's cluster by the cosine, numbered from 0 with none under `MIN_ROWS`."""
    centres = rows[np.random.default_rng(seed).permutation(len(rows))[:count]]
    for _ in range(ROUNDS):
        cosines = rows @ unit(centres).T
        _, clusters = np.unique(cosines.argmax(axis=1), return_inverse=True)
        centres = (np.arange(clusters.max() + 1)[:, None] == clusters).astype(np.float32) @ rows
    distinct = list({row.tobytes(): index for index, row in enumerate(rows)}.values())
    while True:
        clusters = cosines.argmax(axis=1)
        sizes = np.bincount(clusters[distinct], minlength=cosines.shape[1])
        if sizes.min() >= min(MIN_ROWS, len(distinct)):
            return clusters
        cosines = np.delete(cosines, sizes.argmin(), axis=1)
