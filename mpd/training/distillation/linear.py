"""Logistic regression on the teacher's probabilities, from which every student starts."""

from collections.abc import Callable, Sequence
from operator import matmul
from typing import Any, TypeVar

import numpy as np
from scipy.optimize import minimize

ITERATIONS = 60  # of L-BFGS, at most
FREEDOMS = 1.0, 2.5, 6.0, 15.0, 40.0  # deviations of the prior, for features of length 1
# Students are taught at this temperature, so that they also learn how the teacher ranks the unlikely classes.
TEMPERATURE = 3.0  # from 2 to 4 did equally well on dev rows; 1 and 8 agreed less

Fitted = TypeVar("Fitted")


def softened(probabilities: np.ndarray, kind: str) -> np.ndarray:
    """`[N, C]`: the probabilities of the same logits over `TEMPERATURE`."""
    roots = probabilities ** (1 / TEMPERATURE)
    if kind == "multi":
        return roots / (roots + (1 - probabilities) ** (1 / TEMPERATURE))
    return roots / roots.sum(axis=1, keepdims=True)


def cross_entropy(logits: np.ndarray, targets: np.ndarray, kind: str) -> np.ndarray:
    """For each row of `logits[N, C]`, against probabilities."""
    if kind == "multi":
        return (np.logaddexp(0, logits) - targets * logits).sum(axis=1)
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.log(np.exp(shifted).sum(axis=1)) - (shifted * targets).sum(axis=1)


def fit_logistic(
    blocks: Sequence[Any],
    targets: np.ndarray,
    kind: str,
    offsets: np.ndarray | float = 0.0,
) -> list[np.ndarray]:
    """A matrix `[D, C]` for each dense or sparse block `[N, D]` of features. Their products add to `offsets`.

    Every coefficient has a standard normal prior, so a block's scale says how freely it is fitted.
    """
    edges, classes = np.cumsum([block.shape[1] for block in blocks]), targets.shape[1]
    targets = targets.astype(np.float32)

    def matrices(flat: np.ndarray) -> list[np.ndarray]:
        return np.split(flat.astype(np.float32).reshape(-1, classes), edges[:-1])

    def loss_and_slope(flat: np.ndarray) -> tuple[float, np.ndarray]:
        logits: Any = offsets + sum(map(matmul, blocks, matrices(flat)))
        errors = to_probabilities(logits, kind) - targets
        loss = cross_entropy(logits, targets, kind).sum(dtype=np.float64) + flat @ flat / 2
        return loss, np.concatenate([block.T @ errors for block in blocks]).ravel() + flat

    start, options = np.zeros(edges[-1] * classes), {"maxiter": ITERATIONS, "maxcor": 5, "ftol": 1e-5}
    return matrices(minimize(loss_and_slope, start, jac=True, method="L-BFGS-B", options=options).x)


def least_loss(fit: Callable[[float], tuple[float, Fitted]]) -> Fitted:
    """`fit` gives a held-out loss and a result for a freedom. The freedom grows while the loss falls."""
    least, best = fit(FREEDOMS[0])
    for freedom in FREEDOMS[1:]:
        loss, fitted = fit(freedom)
        if loss >= least:
            break
        least, best = loss, fitted
    return best
