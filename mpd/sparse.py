"""A sparse matrix in numpy. It is all that mpd needs of scipy, which would add 140 MB to an install."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

_GATHERED = 2**17  # values of the dense operand that are gathered at once, so that they stay in the cache
_LENGTH_STEP = 1.2  # rows are padded to lengths that grow by this factor


@dataclass(frozen=True, eq=False)
class SparseMatrix:
    """Its entries, in any order. No two are in the same place."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    shape: tuple[int, int]

    @classmethod
    def summed(
        cls, rows: np.ndarray, columns: np.ndarray, values: np.ndarray, shape: tuple[int, int]
    ) -> "SparseMatrix":
        """From entries of which some may be in the same place."""
        places, inverse = np.unique(rows.astype(np.int64) * shape[1] + columns, return_inverse=True)
        sums = np.bincount(inverse, values, len(places)).astype(values.dtype)
        return cls(places // shape[1], places % shape[1], sums, shape)

    @classmethod
    def stacked(cls, parts: Sequence["SparseMatrix"]) -> "SparseMatrix":
        """The parts, one below another."""
        starts = np.cumsum([0, *(part.shape[0] for part in parts)])
        return cls(
            np.concatenate([part.rows + start for part, start in zip(parts, starts, strict=False)]),
            np.concatenate([part.columns for part in parts]),
            np.concatenate([part.values for part in parts]),
            (int(starts[-1]), parts[0].shape[1]),
        )

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @cached_property
    def T(self) -> "SparseMatrix":
        return SparseMatrix(self.columns, self.rows, self.values, self.shape[::-1])

    def with_values(self, values: np.ndarray) -> "SparseMatrix":
        return replace(self, values=values)

    def take_rows(self, kept: np.ndarray) -> "SparseMatrix":
        """These distinct rows, in this order."""
        places = np.full(self.shape[0], -1)
        places[kept] = np.arange(len(kept))
        rows = places[self.rows]
        inside = rows >= 0
        return SparseMatrix(
            rows[inside], self.columns[inside], self.values[inside], (len(kept), self.shape[1])
        )

    def take_columns(self, kept: np.ndarray) -> "SparseMatrix":
        return self.T.take_rows(kept).T

    def multiply(self, factors: np.ndarray | float) -> "SparseMatrix":
        """Entry by entry, with a number, a row `[K]` or a column `[N, 1]`."""
        if isinstance(factors, np.ndarray):
            factors = factors[self.columns] if factors.ndim == 1 else factors[self.rows, 0]
        return self.with_values(self.values * factors)

    def toarray(self) -> np.ndarray:
        dense = np.zeros(self.shape, self.dtype)
        dense[self.rows, self.columns] = self.values
        return dense

    def __matmul__(self, dense: np.ndarray) -> np.ndarray:
        """With `[K]` or `[K, C]`, which must be finite."""
        if dense.ndim == 1:
            return (self @ dense[:, None])[:, 0]
        dense = np.ascontiguousarray(dense, np.result_type(dense, self.values))
        product = np.zeros((self.shape[0], dense.shape[1]), dense.dtype)
        for rows, columns, values in self._padded:
            size = max(1, _GATHERED // max(1, columns.shape[1] * dense.shape[1]))
            for start in range(0, len(rows), size):
                part = slice(start, start + size)
                gathered = dense.take(columns[part], axis=0, mode="clip")  # which skips a check of bounds
                product[rows[part]] = (values[part, None] @ gathered)[:, 0]
        return product

    @cached_property
    def _padded(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Groups of rows `[R]` of about one length, with their columns and values `[R, L]`, padded with 0."""
        order, lengths = np.argsort(self.rows, kind="stable"), np.bincount(self.rows, minlength=self.shape[0])
        starts, limits = lengths.cumsum() - lengths, [0]
        while limits[-1] < lengths.max(initial=0):
            limits.append(int(limits[-1] * _LENGTH_STEP) + 1)
        groups = []
        for shorter, longest in pairwise(limits):
            if len(rows := np.flatnonzero((shorter < lengths) & (lengths <= longest))):
                offsets, own = np.arange(lengths[rows].max()), lengths[rows, None]
                entries = order[starts[rows, None] + np.minimum(offsets, own - 1)]
                groups.append((rows, self.columns[entries], self.values[entries] * (offsets < own)))
        return groups
