"""The torch engine's Triton kernels: attention over packed texts, and a residual sum with its norm."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from mpd.prompts import TEXT

# The columns of a table with a row for each token. The token's text fills the rows from FIRST up to END,
# and is read through TEMPLATES templates.
ID, POSITION, OWNER, FIRST, END, TEMPLATES = range(6)
COLUMNS = 6
_POSITION, _OWNER, _FIRST, _END, _TEMPLATES, _COLUMNS, _TEXT = map(
    tl.constexpr, (POSITION, OWNER, FIRST, END, TEMPLATES, COLUMNS, TEXT)
)
_LOG2_E = tl.constexpr(math.log2(math.e))
_MASKED = tl.constexpr(-1e30)  # finite, because a block of keys may hold none of a query's own text

OVERFLOW_BLOCK = 2048  # values for one program of `_confine_overflow`
ATTENTION_OPTIONS = {"num_warps": 4, "num_stages": 2, "enable_fp_fusion": True}


def attention_blocks(architecture: int) -> tuple[int, int]:
    """Queries and keys in a block, for a GPU such as sm_75. Before sm_80, larger blocks spill registers."""
    return (64, 64) if architecture >= 80 else (32, 16)


@triton.jit(do_not_specialize=["count"])
def _attend(
    qkv: tl.tensor,
    tokens: tl.tensor,
    relative: tl.tensor | None,
    context: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    REACH: tl.constexpr,
    BLOCK_D: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One head of a block of queries, against the keys of every text that the block touches."""
    head, block = tl.program_id(0), tl.program_id(1) * QUERIES + tl.arange(0, QUERIES)
    rows, dims = tl.minimum(block, count - 1), tl.arange(0, BLOCK_D)[None, :]
    query_tokens = tokens + rows * _COLUMNS
    first, end = tl.load(query_tokens + _FIRST), tl.load(query_tokens + _END)
    owner, templates = tl.load(query_tokens + _OWNER), tl.load(query_tokens + _TEMPLATES)
    # `Prompts.attention_bias` for another template's token: the text sees it at 1/P, and a template never.
    cross_bias = tl.where(owner == _TEXT, -tl.log2(templates.to(tl.float32)), _MASKED)
    qkv += head * D + dims
    query = tl.load(qkv + rows[:, None] * (3 * HEADS * D), dims < D, 0.0)

    running_max = tl.full((QUERIES,), _MASKED, tl.float32)
    denominator, total = tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, BLOCK_D), tl.float32)
    for start in range(tl.min(first), tl.max(end), KEYS):
        keys = start + tl.arange(0, KEYS)
        real = tl.minimum(keys, count - 1)
        key_tokens, vectors = tokens + real[None, :] * _COLUMNS, qkv + real[:, None] * (3 * HEADS * D)
        key = tl.load(vectors + HEADS * D, dims < D, 0.0)
        scores = tl.dot(query, tl.trans(key)) * (_LOG2_E * D**-0.5)
        if relative is not None:
            distance = tl.load(key_tokens + _POSITION) - tl.load(query_tokens + _POSITION)[:, None]
            distance = tl.minimum(tl.maximum(distance, -REACH), REACH)
            scores += tl.load(relative + (distance + REACH) * HEADS + head) * _LOG2_E
        key_owner = tl.load(key_tokens + _OWNER)
        scores += tl.where((key_owner == _TEXT) | (key_owner == owner[:, None]), 0.0, cross_bias[:, None])
        scores = tl.where((keys[None, :] >= first[:, None]) & (keys[None, :] < end[:, None]), scores, _MASKED)

        # Online softmax: the sums are kept relative to the highest score so far.
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(running_max - new_max)
        value = tl.load(vectors + 2 * HEADS * D, dims < D, 0.0)
        total = tl.dot(weights.to(value.dtype), value, total * rescale[:, None])
        running_max, denominator = new_max, denominator * rescale + tl.sum(weights, 1)
    target = context + block[:, None] * (HEADS * D) + head * D + dims
    tl.store(target, total * (1 / denominator)[:, None], (block < count)[:, None] & (dims < D))


@triton.jit(do_not_specialize=["count"])
def _confine_overflow(qkv: tl.tensor, count: tl.tensor, H: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Replace each value that is not finite with 0, and its key with NaN.

    `_attend` gives other texts' values a weight of 0, but 0 × inf is NaN, so one text's overflow would spread
    to its whole block. A NaN key reaches only its own text. Doing this inside `_attend` spills registers.
    """
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    keys = qkv + (index // H) * (3 * H) + H + index % H
    value = tl.load(keys + H, index < count * H, 0.0)
    finite = tl.abs(value) < float("inf")  # false for NaN too
    tl.store(keys, float("nan"), ~finite)
    tl.store(keys + H, 0.0, ~finite)


def attend(qkv: Tensor, tokens: Tensor, heads: int, relative: Tensor | None) -> Tensor:
    """`[T, H]` from `qkv[T, 3H]` and `tokens[T, COLUMNS]`. MPNet has a bias `relative[2R + 1, heads]`.

    Entries of `qkv` that have overflowed are changed in place.
    """
    count, width = len(qkv), qkv.shape[1] // 3
    _confine_overflow[(-(-count * width // OVERFLOW_BLOCK),)](
        qkv, count, width, OVERFLOW_BLOCK, enable_fp_fusion=True
    )
    context = qkv.new_empty((count, width))
    reach, block = 0 if relative is None else len(relative) // 2, triton.next_power_of_2(width // heads)
    major, minor = torch.cuda.get_device_capability(qkv.device) if qkv.is_cuda else (8, 0)
    queries, keys = attention_blocks(10 * major + minor)
    sizes = heads, width // heads, reach, max(16, block), queries, keys
    _attend[heads, -(-count // queries)](qkv, tokens, relative, context, count, *sizes, **ATTENTION_OPTIONS)
    return context


@triton.jit(do_not_specialize=["count"])
def _add_and_norm(
    x: tl.tensor,
    residual: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    normed: tl.tensor,
    count: tl.tensor,
    epsilon: tl.tensor,
    H: tl.constexpr,
    BLOCK_H: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, dims = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK_H)[None, :]
    at, inside = rows * H + dims, (rows < count) & (dims < H)
    total = tl.load(x + at, inside, 0.0).to(tl.float32) + tl.load(residual + at, inside, 0.0).to(tl.float32)
    centred = tl.where(dims < H, total - tl.sum(total, 1, keep_dims=True) / H, 0.0)
    unit = centred * tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / H + epsilon)
    tl.store(normed + at, unit * tl.load(gain + dims, dims < H) + tl.load(bias + dims, dims < H), inside)


def add_and_norm(x: Tensor, residual: Tensor, gain: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    """`layer_norm(x + residual)` for contiguous `[T, H]`, in one pass over memory and summed in float32."""
    (count, width), normed = x.shape, torch.empty_like(x)
    block = triton.next_power_of_2(width)
    rows = max(1, 2048 // block)
    _add_and_norm[(-(-count // rows),)](
        x, residual, gain, bias, normed, count, epsilon, width, block, rows, enable_fp_fusion=True
    )
    return normed
