"""The design matrix that a head is fitted to, ridge regression on it, and the resulting projection."""

from dataclasses import dataclass

import numpy as np

from mpd.dataset import Features

VARIANCE_FLOOR = 0.1  # of the median variance, so that standardising does not blow up a constant channel


@dataclass(frozen=True)
class Projection:
    """Maps raw features to V views in M dimensions. The mean of a text's views is its linear score."""

    states: np.ndarray | None  # [K * H, M], of the last K layers
    pooled: np.ndarray | None  # [H, M]
    offsets: np.ndarray  # [V, M]

    def views(self, features: Features) -> np.ndarray:
        """`[N, V, M]`."""
        views = []
        if self.states is not None:
            count, templates, layers, width = features["states"].shape
            states = features["states"].reshape(-1, layers * width)[:, -len(self.states) :]
            views.append(
                (states.astype(np.float32) @ self.states).reshape(count, templates, self.states.shape[1])
            )
        if self.pooled is not None:
            views.append((features["pooled"].astype(np.float32) @ self.pooled)[:, None])
        return np.concatenate(views, axis=1) + self.offsets

    def plus(self, other: "Projection") -> "Projection":
        states, pooled = (
            None if mine is None or theirs is None else mine + theirs
            for mine, theirs in ((self.states, other.states), (self.pooled, other.pooled))
        )
        return Projection(states, pooled, self.offsets + other.offsets)

    def times(self, factor: float) -> "Projection":
        scale = np.float32(factor)
        states, pooled = (None if part is None else scale * part for part in (self.states, self.pooled))
        return Projection(states, pooled, scale * self.offsets)

    def shifted(self, scores: np.ndarray) -> "Projection":
        """With `scores[M]` added to every view."""
        return Projection(self.states, self.pooled, self.offsets + scores.astype(np.float32))


class Design:
    """The design matrix, `rows[N, d]`: the mask states of the last `layers` layers, then the sentence vector.

    Mask states are averaged over templates. Each block is centred, and scaled to its share of a unit norm.
    """

    def __init__(self, features: Features, layers: int = 1, sentence_share: float = 0.5) -> None:
        states = features["states"][:, :, -layers:] if "states" in features else None
        pooled, blocks, shares = features.get("pooled"), [], []
        if states is not None:
            blocks += list(states.mean(axis=1, dtype=np.float32).swapaxes(0, 1))
            shares += [(1 - sentence_share * (pooled is not None)) / len(blocks)] * len(blocks)
        scales = [_scale(block, share, True) for block, share in zip(blocks, shares, strict=True)]
        split = sum(block.shape[1] for block in blocks)  # where the sentence vector starts
        if pooled is not None:
            blocks.append(pooled.astype(np.float32))
            scales.append(_scale(blocks[-1], 1 - sum(shares), False))
        scale = np.concatenate(scales)
        self.rows = np.concatenate(blocks, axis=1)
        self.rows -= self.rows.mean(axis=0, dtype=np.float64)
        self.rows *= scale

        templates = [] if states is None else list(states.swapaxes(0, 1))
        parts = [(slice(split), one.reshape(len(one), -1), len(templates)) for one in templates]
        parts += [] if pooled is None else [(slice(split, None), pooled, 1)]
        self._has_states, self._has_pooled = states is not None, pooled is not None
        # For each view: its columns of the matrix, its raw values, their mean, and the gain that makes the
        # views average to the matrix's row.
        self._views = [
            (
                columns,
                values,
                values.mean(axis=0, dtype=np.float64).astype(np.float32),
                scale[columns] * (len(parts) / sharing),
            )
            for columns, values, sharing in parts
        ]

    def view_products(self, rows: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """`[n, V]`: the dot product of each view of each of these rows with that row of `vectors[n, d]`."""
        products = [
            ((values[rows] - mean) * gain * vectors[:, columns]).sum(axis=1)
            for columns, values, mean, gain in self._views
        ]
        return np.stack(products, axis=1)

    def projection(self, weights: np.ndarray) -> Projection:
        """Convert `weights[d, M]` on the design matrix to a projection of raw features."""
        raw = [gain[:, None] * weights[columns] for columns, _, _, gain in self._views]
        offsets = np.stack([-mean @ part for (_, _, mean, _), part in zip(self._views, raw, strict=True)])
        return Projection(
            raw[0] if self._has_states else None, raw[-1] if self._has_pooled else None, offsets
        )


class Ridge:
    """Ridge regression in closed form on centred `rows[N, d]`, solved once for any centred targets."""

    def __init__(self, rows: np.ndarray, penalty: float) -> None:
        self.rows, self._dual = rows, len(rows) <= rows.shape[1]
        gram = (rows @ rows.T if self._dual else rows.T @ rows).astype(np.float64)
        self._inverse = np.linalg.inv(gram + penalty * np.eye(len(gram))).astype(np.float32)

    def weights(self, targets: np.ndarray) -> np.ndarray:
        """`[d, M]`, for `targets[N, M]`."""
        if self._dual:
            return self.rows.T @ (self._inverse @ targets)
        return self._inverse @ (self.rows.T @ targets)

    def leverage(self, design: Design, rows: np.ndarray) -> np.ndarray:
        """`[n, V]`: the derivative of each view of each of these rows by that row's own target."""
        pulls = self._inverse[rows] @ self.rows if self._dual else self.rows[rows] @ self._inverse
        return design.view_products(rows, pulls) + 1 / len(self.rows)


def leave_one_out(views: np.ndarray, targets: np.ndarray, leverage: np.ndarray) -> np.ndarray:
    """Convert a ridge regression's fitted `views[n, V, M]` to their leave-one-out predictions."""
    residuals = (targets - views.mean(axis=1)) / np.maximum(1 - leverage.mean(axis=1, keepdims=True), 1e-6)
    return views - leverage[..., None] * residuals[:, None]


def _scale(block: np.ndarray, share: float, standardise: bool) -> np.ndarray:
    """Each channel's factor. Mask states are standardised, as a few channels would outweigh the rest."""
    variances = block.var(axis=0, dtype=np.float64)
    floor = VARIANCE_FLOOR * np.median(variances) + 1e-12
    weights = 1 / (variances + floor) if standardise else np.ones_like(variances)
    return np.sqrt(weights * share / max(weights @ variances, 1e-8)).astype(np.float32)
