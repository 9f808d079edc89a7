"""Batching: rows are sorted by length, and each batch has a budget of tokens."""

from collections.abc import Callable

import numpy as np

from mpd.dataset import Features
from mpd.prompts import PADDING, Prompts


def token_batches(lengths: np.ndarray, budget: int) -> list[np.ndarray]:
    """Each batch's row numbers, longest rows first. A batch has one row, or fits `budget` when padded."""
    order = np.argsort(-lengths, kind="stable")
    batches, start = [], 0
    while start < len(order):
        size = max(1, budget // int(lengths[order[start]]))
        batches.append(order[start : start + size])
        start += size
    return batches


def encode_in_batches(prompts: Prompts, run: Callable[[Prompts], Features], budget: int) -> Features:
    """Apply `run` to each batch, and restore the rows' order. Prompts that fit one batch are not sorted."""
    if 0 < prompts.input_ids.size <= budget and (prompts.owners[:, -1] != PADDING).any():
        return {name: values.astype(np.float32, copy=False) for name, values in run(prompts).items()}
    features: dict[str, np.ndarray] = {}
    for rows in token_batches(prompts.lengths, budget):
        for name, values in run(prompts.take(rows)).items():
            if name not in features:
                features[name] = np.empty((len(prompts), *values.shape[1:]), np.float32)
            features[name][rows] = values
    return features
