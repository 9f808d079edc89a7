"""Sinkhorn in numpy, for inference on a CPU.

Every problem runs a fixed count of rounds and every sum has a fixed order, so a text's scores are the
same, bit for bit, alone and in any batch.
"""

from functools import reduce

import numpy as np

# On cosines the scalings stay within exp(±3 / reg). float32 holds that down to this reg; below it the
# rounds run on logarithms, which is slower.
LOG_DOMAIN_BELOW = 0.05
RELAXED = 0  # as `rounds`: only the views' marginal is enforced, so each goes to its nearest prototypes
MIN_NORM = 1e-12  # a zero vector has cosine 0 to everything
_CHUNK = 1 << 16  # plan entries worked on at once: they stay in the cache, and memory stays bounded


def cosines(views: np.ndarray, prototypes: np.ndarray) -> np.ndarray:
    """Cosines `[B, C, P, Q]` of `views[B, P, D]` and `prototypes[C, Q, D]`."""
    return _products(unit(views), unit(prototypes))


def solve(similarity: np.ndarray, reg: float, rounds: int) -> np.ndarray:
    """Plans `[..., P, Q]` for cost `1 - similarity[..., P, Q]` and uniform marginals.

    `similarity` lies in [-1, 1]. Each of the `rounds` scales the rows, then the columns. With none, the plan
    is relaxed: its rows are scaled once, and its columns are free.
    """
    *_, p, q = similarity.shape
    problems = similarity.reshape(-1, p, q)
    plans = np.empty_like(problems)
    iterate = _relaxed if rounds == RELAXED else _on_logarithms if reg < LOG_DOMAIN_BELOW else _on_scalings
    step = max(1, _CHUNK // (p * q))
    for start in range(0, len(problems), step):
        # With the problems on the last axis, numpy's inner loops are long rather than three wide.
        logits = np.ascontiguousarray(problems[start : start + step].transpose(1, 2, 0)) / float(reg)
        plans[start : start + step] = iterate(logits, rounds).transpose(2, 0, 1)
    return plans.reshape(similarity.shape)


def transport_scores(views: np.ndarray, prototypes: np.ndarray, reg: float, rounds: int) -> np.ndarray:
    """Scores `[B, C]`: the cosines of `views[B, P, D]` and `prototypes[C, Q, D]`, weighted by the plan."""
    views, prototypes = unit(views), unit(prototypes)
    (texts, p, _), (classes, q, _) = views.shape, prototypes.shape
    scores = np.empty((texts, classes), np.result_type(views, prototypes))
    step = max(1, _CHUNK // (classes * p * q))
    for start in range(0, texts, step):
        similarity = _products(views[start : start + step], prototypes)
        # With one view and one prototype, the plan is 1.
        weighted = similarity if p == q == 1 else solve(similarity, reg, rounds) * similarity
        scores[start : start + step] = _sum(_sum(weighted.transpose(2, 3, 0, 1)))
    return scores


def unit(vectors: np.ndarray) -> np.ndarray:
    vectors = np.ascontiguousarray(vectors)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), MIN_NORM)


def _products(views: np.ndarray, prototypes: np.ndarray) -> np.ndarray:
    (texts, p, _), (classes, q, width) = views.shape, prototypes.shape
    # One product per text: in one large product, BLAS rounds a row differently as the batch grows.
    products = views @ prototypes.reshape(-1, width).T
    return products.reshape(texts, p, classes, q).transpose(0, 2, 1, 3)


def _sum(terms: np.ndarray) -> np.ndarray:
    """Sum over the first axis, in order. `np.sum` changes its order when the other axes have length 1."""
    return reduce(np.add, terms)


def _log_sum_exp(terms: np.ndarray) -> np.ndarray:
    top = terms.max(axis=0)
    return top + np.log(_sum(np.exp(terms - top)))


def _relaxed(logits: np.ndarray, rounds: int) -> np.ndarray:
    return np.exp(logits - _log_sum_exp(logits.swapaxes(0, 1))[:, None]) / len(logits)


def _on_scalings(logits: np.ndarray, rounds: int) -> np.ndarray:
    """Plans from `logits[P, Q, N]`. The cost's constant 1 only rescales `u`, so it is left out."""
    p, q, _ = logits.shape
    gibbs = np.exp(logits)
    v = np.ones_like(gibbs[0])
    for _ in range(rounds):
        u = (1 / p) / _sum((gibbs * v).swapaxes(0, 1))
        rows_scaled = gibbs * u[:, None]
        v = (1 / q) / _sum(rows_scaled)
    return rows_scaled * v


def _on_logarithms(logits: np.ndarray, rounds: int) -> np.ndarray:
    """The same rounds, scaling rows and columns to 1: the marginals are constants, and applied last."""
    for _ in range(rounds):
        logits = logits - _log_sum_exp(logits.swapaxes(0, 1))[:, None]
        logits = logits - _log_sum_exp(logits)
    return np.exp(logits) / logits.shape[1]
