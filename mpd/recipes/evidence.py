"""When the training rows are enough to overrule a default."""

import numpy as np

MIN_ROWS, MIN_SHOTS = 24, 4
MIN_GAIN = 0.05  # as a share of the default's loss


def enough_rows(rows: int, classes: int) -> bool:
    return rows >= max(MIN_ROWS, MIN_SHOTS * classes)


def clearly_better(losses: np.ndarray, default: np.ndarray) -> bool:
    """Whether held-out `losses` are lower than the default's on the same rows, beyond chance."""
    gains = default - losses
    return bool(gains.mean() > max(MIN_GAIN * default.mean(), 1.5 * gains.std() / np.sqrt(len(gains))))
