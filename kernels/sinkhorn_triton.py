"""Sinkhorn in Triton, for inference on a GPU: one launch from projected states to fused scores.

There are texts × classes tiny problems. A program takes a block of texts and a block of classes, gets
their cosines from the tensor cores and runs the rounds in registers, so no cosine or plan reaches memory.
The blocks never depend on the batch, so a text's scores are the same, bit for bit, in any batch.
"""

# Triton unrolls the loops that grow a tuple here, which mypy can't follow.
# mypy: disable-error-code="assignment, misc, var-annotated"

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mpd.errors import MPDError
from mpd.kernels.sinkhorn_numpy import LOG_DOMAIN_BELOW, MIN_NORM, RELAXED

MAX_SIDE = 32  # views of a text (16 templates and a sentence vector make 17), and prototypes of a class
_MAX_UNROLLED, _MAX_UNROLLED_VIEWS = 16, 8  # entries and rows of a plan that fit one thread's registers
_MIN_SQUARED_NORM = tl.constexpr(MIN_NORM**2)
_RELAXED = tl.constexpr(RELAXED)
_NEVER = tl.constexpr(-1e30)  # the logarithm of a padded row's mass


@triton.jit
def _load(vectors: tl.tensor, index: tl.tensor, real: tl.tensor, dims: tl.tensor, D: tl.constexpr) -> Any:
    """Columns `dims` of the rows `index` of `vectors[:, D]`, and zeros for padding."""
    inside = real[:, None] & (dims < D)[None, :]
    return tl.load(vectors + index[:, None] * D + dims[None, :], inside, 0.0).to(tl.float32)


@triton.jit
def _dot(views: tl.tensor, prototypes: tl.tensor, total: tl.tensor) -> Any:
    # Plain tf32 is off by 1e-4, which 1 / reg magnifies. Three products give float32's accuracy.
    return tl.dot(views, tl.trans(prototypes), total, input_precision="tf32x3")


@triton.jit
def _inverse_norm(squares: tl.tensor) -> Any:
    return tl.rsqrt(tl.maximum(squares, _MIN_SQUARED_NORM))


@triton.jit
def _reciprocal(x: tl.tensor) -> Any:
    """`1 / x` for positive x in two instructions. Triton's division spends more on range checks."""
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def _block(classes: tl.tensor, BLOCK_B: tl.constexpr, BLOCK_C: tl.constexpr) -> Any:
    """This program's first text and first class. Neighbours share texts, which then stay in the cache."""
    across = tl.cdiv(classes, BLOCK_C)
    return (tl.program_id(0) // across).to(tl.int64) * BLOCK_B, tl.program_id(0) % across * BLOCK_C


@triton.jit
def _store(
    scores: tl.tensor,
    extra: tl.tensor | None,
    transport: tl.tensor,
    first_text: tl.tensor,
    first_class: tl.tensor,
    texts: tl.tensor,
    classes: tl.tensor,
) -> None:
    text = first_text + tl.arange(0, transport.shape[0])[:, None]
    label = first_class + tl.arange(0, transport.shape[1])[None, :]
    inside = (text < texts) & (label < classes)
    if extra is not None:
        transport += tl.load(extra + text * classes + label, inside).to(tl.float32)
    tl.store(scores + text * classes + label, transport, inside)


@triton.jit
def _rescale(
    gibbs: tl.tuple, other: tl.tuple, COUNT: tl.constexpr, STEP: tl.constexpr, OTHER_STEP: tl.constexpr
) -> Any:
    """Half a round: the `COUNT` scalings that give all rows (or all columns) the same sum.

    A common factor cancels in the end, so the first scaling is fixed at 1. That saves a third of the work.
    """
    sums = ()
    for i in tl.static_range(COUNT):
        total = gibbs[i * STEP]
        for j in tl.static_range(1, len(other)):
            total += gibbs[i * STEP + j * OTHER_STEP] * other[j]
        sums += (total,)
    scalings = (tl.full(gibbs[0].shape, 1.0, tl.float32),)
    for i in tl.static_range(1, COUNT):
        scalings += (sums[0] * _reciprocal(sums[i]),)
    return scalings


@triton.jit
def _repeat(value: tl.tensor, COUNT: tl.constexpr) -> Any:
    values = ()
    for _ in tl.static_range(COUNT):
        values += (value,)
    return values


@triton.jit
def _load_each(
    vectors: tl.tensor, index: tl.tensor, real: tl.tensor, dims: tl.tensor, squares: tl.tuple, D: tl.constexpr
) -> Any:
    """A tile for each view (or prototype) of the texts (or classes) `index`, and their updated `squares`."""
    tiles, updated = (), ()
    for i in tl.static_range(len(squares)):
        tile = _load(vectors, index * len(squares) + i, real, dims, D)
        tiles += (tile,)
        updated += (squares[i] + tl.sum(tile * tile, 1),)
    return tiles, updated


@triton.jit(do_not_specialize=["texts", "classes"])
def _unrolled(
    views: tl.tensor,
    prototypes: tl.tensor,
    extra: tl.tensor | None,
    scores: tl.tensor,
    texts: tl.tensor,
    classes: tl.tensor,
    inverse_reg: tl.tensor,
    P: tl.constexpr,
    Q: tl.constexpr,
    D: tl.constexpr,
    ROUNDS: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Small plans. Entry (p, q) is its own `[texts, classes]` tile, so a problem never leaves its thread.

    `inverse_reg` is log2(e) / reg, because the exponentials are in base 2.
    """
    first_text, first_class = _block(classes, BLOCK_B, BLOCK_C)
    text, label = first_text + tl.arange(0, BLOCK_B), first_class + tl.arange(0, BLOCK_C)

    dots = _repeat(tl.zeros((BLOCK_B, BLOCK_C), tl.float32), P * Q)
    left_squares = _repeat(tl.zeros((BLOCK_B,), tl.float32), P)
    right_squares = _repeat(tl.zeros((BLOCK_C,), tl.float32), Q)
    for start in range(0, D, BLOCK_D):
        dims = start + tl.arange(0, BLOCK_D)
        left, left_squares = _load_each(views, text, text < texts, dims, left_squares, D)
        right, right_squares = _load_each(prototypes, label, label < classes, dims, right_squares, D)
        updated = ()
        for i in tl.static_range(P * Q):
            updated += (_dot(left[i // Q], right[i % Q], dots[i]),)
        dots = updated

    cosines, gibbs = (), ()
    for i in tl.static_range(P * Q):
        cosine = dots[i] * _inverse_norm(left_squares[i // Q])[:, None]
        cosine *= _inverse_norm(right_squares[i % Q])[None, :]
        cosines += (cosine,)
        gibbs += (tl.exp2(cosine * inverse_reg),)

    u = _rescale(gibbs, _repeat(tl.full((BLOCK_B, BLOCK_C), 1.0, tl.float32), Q), P, Q, 1)
    for _round in range(ROUNDS - 1):
        u = _rescale(gibbs, _rescale(gibbs, u, Q, 1, Q), P, Q, 1)

    # The last half round gives each column a mass of 1 / Q, so the score is a mean of weighted means.
    transport = tl.zeros((BLOCK_B, BLOCK_C), tl.float32)
    for q in tl.static_range(Q):
        mass, weighted = gibbs[q], gibbs[q] * cosines[q]
        for p in tl.static_range(1, P):
            mass += gibbs[p * Q + q] * u[p]
            weighted += gibbs[p * Q + q] * u[p] * cosines[p * Q + q]
        transport += weighted / mass
    _store(scores, extra, transport / Q, first_text, first_class, texts, classes)


@triton.jit
def _log_sum_exp(terms: tl.tensor, AXIS: tl.constexpr) -> Any:
    top = tl.max(terms, AXIS, keep_dims=True)
    return top + tl.log2(tl.sum(tl.exp2(terms - top), AXIS, keep_dims=True))


@triton.jit
def _rounds_on_logarithms(
    logits: tl.tensor, real_p: tl.tensor, real_q: tl.tensor, ROUNDS: tl.constexpr
) -> Any:
    """The plan `[P, texts, Q, classes]`, before the last scaling of its columns."""
    f = tl.where(real_p, -_log_sum_exp(tl.where(real_q, logits, _NEVER), 2), _NEVER)
    for _round in range(ROUNDS - 1):
        g = tl.where(real_q, -_log_sum_exp(logits + f, 0), _NEVER)
        f = tl.where(real_p, -_log_sum_exp(logits + g, 2), _NEVER)
    return tl.exp2(logits + f - tl.max(logits + f, 0, keep_dims=True))


@triton.jit
def _rounds_on_scalings(
    logits: tl.tensor, real_p: tl.tensor, real_q: tl.tensor, COLUMN_MASS: tl.constexpr, ROUNDS: tl.constexpr
) -> Any:
    gibbs = tl.exp2(logits)
    u = tl.where(real_p, _reciprocal(tl.sum(tl.where(real_q, gibbs, 0.0), 2, keep_dims=True)), 0.0)
    for _round in range(ROUNDS - 1):
        v = tl.where(real_q, _reciprocal(tl.sum(gibbs * u, 0, keep_dims=True)) * COLUMN_MASS, 0.0)
        u = tl.where(real_p, _reciprocal(tl.sum(gibbs * v, 2, keep_dims=True)), 0.0)
    return gibbs * u


@triton.jit(do_not_specialize=["texts", "classes"])
def _tiled(
    views: tl.tensor,
    prototypes: tl.tensor,
    extra: tl.tensor | None,
    scores: tl.tensor,
    texts: tl.tensor,
    classes: tl.tensor,
    inverse_reg: tl.tensor,
    P: tl.constexpr,
    Q: tl.constexpr,
    D: tl.constexpr,
    ROUNDS: tl.constexpr,
    BLOCK_B: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    ON_LOGARITHMS: tl.constexpr,
) -> None:
    """Large or relaxed plans, and small reg: one `[P, texts, Q, classes]` tile, padded to powers of two.

    Lanes take the low bits of a product's rows and columns. With p and q in the high bits, most of each
    sum stays inside a thread.
    """
    first_text, first_class = _block(classes, BLOCK_B, BLOCK_C)
    rows, columns = tl.arange(0, BLOCK_P * BLOCK_B), tl.arange(0, BLOCK_Q * BLOCK_C)
    p, text = rows // BLOCK_B, first_text + rows % BLOCK_B
    q, label = columns // BLOCK_C, first_class + columns % BLOCK_C

    dots = tl.zeros((BLOCK_P * BLOCK_B, BLOCK_Q * BLOCK_C), tl.float32)
    left_squares, right_squares = tl.zeros(rows.shape, tl.float32), tl.zeros(columns.shape, tl.float32)
    for start in range(0, D, BLOCK_D):
        dims = start + tl.arange(0, BLOCK_D)
        left = _load(views, text * P + p, (text < texts) & (p < P), dims, D)
        right = _load(prototypes, label * Q + q, (label < classes) & (q < Q), dims, D)
        left_squares += tl.sum(left * left, 1)
        right_squares += tl.sum(right * right, 1)
        dots = _dot(left, right, dots)
    cosines = dots * _inverse_norm(left_squares)[:, None] * _inverse_norm(right_squares)[None, :]
    cosines = tl.reshape(cosines, (BLOCK_P, BLOCK_B, BLOCK_Q, BLOCK_C))

    real_p = tl.arange(0, BLOCK_P)[:, None, None, None] < P
    real_q = tl.arange(0, BLOCK_Q)[None, None, :, None] < Q
    logits = cosines * inverse_reg
    # As above, the score is a mean of weighted means. Padding has cosines of 0, so it adds nothing.
    if ROUNDS == _RELAXED:
        logits = tl.where(real_q, logits, _NEVER)
        plan = tl.exp2(logits - tl.max(logits, 2, keep_dims=True))
        transport = tl.sum(tl.sum(plan * cosines, 2) / tl.sum(plan, 2), 0) / P
    else:
        if ON_LOGARITHMS:
            plan = _rounds_on_logarithms(logits, real_p, real_q, ROUNDS)
        else:
            plan = _rounds_on_scalings(logits, real_p, real_q, P / Q, ROUNDS)
        transport = tl.sum(tl.sum(plan * cosines, 0) / tl.sum(plan, 0), 1) / Q
    _store(scores, extra, transport, first_text, first_class, texts, classes)


@dataclass(frozen=True)
class Variant:
    """A kernel with its compile-time constants and its launch options."""

    kernel: Any
    constants: dict[str, Any]
    options: dict[str, int]


@cache
def choose_variant(p: int, q: int, width: int, on_logarithms: bool, rounds: int) -> Variant:
    """The kernel and blocks for one head. They come from register counts, not from timings."""
    if max(p, q) > MAX_SIDE:
        raise MPDError(
            f"The GPU kernel takes up to {MAX_SIDE} views a text and {MAX_SIDE} prototypes a class, "
            f"not {p} and {q}. For more, use sinkhorn_torch."
        )
    shape = {"P": p, "Q": q, "D": width, "ROUNDS": rounds}
    if p * q <= _MAX_UNROLLED and p <= _MAX_UNROLLED_VIEWS and not on_logarithms and rounds != RELAXED:
        blocks = {"BLOCK_B": 64, "BLOCK_C": 8, "BLOCK_D": 16}
        return Variant(_unrolled, shape | blocks, {"num_warps": 4, "num_stages": 2, "enable_fp_fusion": True})
    block_p, block_q = triton.next_power_of_2(p), triton.next_power_of_2(q)
    blocks = {"BLOCK_B": 32 // block_p, "BLOCK_C": 32 // block_q, "BLOCK_D": 16}
    blocks |= {"BLOCK_P": block_p, "BLOCK_Q": block_q, "ON_LOGARITHMS": on_logarithms}
    return Variant(_tiled, shape | blocks, {"num_warps": 1, "num_stages": 2, "enable_fp_fusion": True})


def transport_scores(
    views: Tensor, prototypes: Tensor, reg: float = 0.1, rounds: int = 20, extra: Tensor | None = None
) -> Tensor:
    """Float32 scores `[B, C]` of `views[B, P, D]` against `prototypes[C, Q, D]`, plus `extra[B, C]`.

    It matches `sinkhorn_torch`, but has no gradient. Inputs of any float type are read as float32.
    """
    (texts, p, width), (classes, q, _) = views.shape, prototypes.shape
    # The kernel trusts these shapes: a wrong one would read somebody else's memory.
    if prototypes.shape[2] != width or (extra is not None and extra.shape != (texts, classes)):
        raise MPDError(f"Views {tuple(views.shape)} need prototypes [C, Q, {width}] and extra [{texts}, C].")
    if any(tensor.device != views.device for tensor in (prototypes, extra) if tensor is not None):
        raise MPDError(f"The views are on {views.device}, so prototypes and extra must be there too.")
    variant = choose_variant(p, q, width, reg < LOG_DOMAIN_BELOW, rounds)
    blocks = -(-texts // variant.constants["BLOCK_B"]) * -(-classes // variant.constants["BLOCK_C"])
    scores = torch.empty((texts, classes), dtype=torch.float32, device=views.device)
    with torch.cuda.device_of(views):  # Triton launches on the current device, wherever the tensors are
        variant.kernel[(blocks,)](
            views.contiguous(),
            prototypes.contiguous(),
            None if extra is None else extra.contiguous(),
            scores,
            texts,
            classes,
            math.log2(math.e) / reg,
            **variant.constants,
            **variant.options,
        )
    return scores
