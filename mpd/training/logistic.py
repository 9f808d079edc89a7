"""L2-regularised logistic regression by L-BFGS, for heads, students and the calibration of scores."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mpd.tasks.label_space import LabelSpace

MEMORY, MAX_HALVINGS = 6, 20
# A step must gain this share of what the slope predicts (Armijo's rule). Otherwise one that jumps across the
# minimum to nearly the same loss would pass for convergence.
SUFFICIENT_DECREASE = 0.01


def fit_logistic(
    blocks: Sequence[Any],
    targets: np.ndarray,
    space: LabelSpace,
    *,
    penalty: float = 1.0,
    offsets: np.ndarray | float = 0.0,
    row_weights: np.ndarray | None = None,
    start: np.ndarray | None = None,
    steps: int = 60,
    tolerance: float = 1e-5,
) -> np.ndarray:
    """The weights that minimise the cross-entropy of `features @ weights + offsets` against `targets[N, C]`.

    `blocks` are the features, side by side, and each may be dense or sparse. Features `[N, D]` get weights
    `[D, C]`. Features `[N * C, D]`, with a row for each text and class, get weights `[D, 1]` that all classes
    share. The search stops when a step lowers the loss by less than the share `tolerance`.
    """
    dtype, edges = blocks[0].dtype, np.cumsum([block.shape[1] for block in blocks])
    targets = targets.astype(dtype, copy=False)

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        first, *others = (
            block @ part for block, part in zip(blocks, np.split(weights, edges[:-1]), strict=True)
        )
        logits = sum(others, first).reshape(targets.shape)
        logits += offsets
        losses, by_logit = space.cross_entropy(logits, targets)
        if row_weights is not None:
            losses, by_logit = losses * row_weights, by_logit * row_weights[:, None]
        gradient = np.concatenate([block.T @ by_logit.reshape(first.shape) for block in blocks])
        loss = losses.sum(dtype=np.float64) + penalty / 2 * np.vdot(weights, weights)
        return float(loss), (gradient + penalty * weights).astype(dtype, copy=False)

    if start is None:
        start = np.zeros((edges[-1], targets.size // blocks[0].shape[0]), dtype)
    return _lbfgs(loss_and_gradient, start, steps, tolerance)


def _lbfgs(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]],
    point: np.ndarray,
    steps: int,
    tolerance: float,
) -> np.ndarray:
    loss, gradient = objective(point)
    history: list[tuple[np.ndarray, np.ndarray]] = []
    for _ in range(steps):
        step = _direction(gradient, history)
        for _ in range(MAX_HALVINGS):
            new_loss, new_gradient = objective(point + step)
            if loss - new_loss > SUFFICIENT_DECREASE * abs(np.vdot(gradient, step)):
                break
            step /= 2
        else:
            break
        if np.vdot(step, new_gradient - gradient) > 0:
            history = [*history, (step, new_gradient - gradient)][-MEMORY:]
        point, gradient, decrease, loss = point + step, new_gradient, loss - new_loss, new_loss
        if decrease < tolerance * loss:
            break
    return point


def _direction(gradient: np.ndarray, history: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """The two-loop recursion. `history` holds each recent step, with the change of gradient that it made."""
    direction, alphas = -gradient, []
    for step, change in reversed(history):
        alphas.append(np.vdot(step, direction) / np.vdot(step, change))
        direction -= alphas[-1] * change
    if history:
        direction *= np.vdot(*history[-1]) / np.vdot(history[-1][1], history[-1][1])
    for (step, change), alpha in zip(history, reversed(alphas), strict=True):
        direction += (alpha - np.vdot(change, direction) / np.vdot(step, change)) * step
    return direction
