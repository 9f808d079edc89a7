"""int8 products whose result for a text never depends on the other texts in its batch.

The activations' scales are either fixed when the graph is built, or taken from each token by itself.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mpd.export.graph import Graph
from mpd.export.layers import Affine, Linear, array

# How much of a channel's size moves from the activations into the weights (SmoothQuant's alpha).
FIXED_ALPHA, TOKEN_ALPHA = 0.7, 0.5
MIDDLE = np.uint8(128)
GELU_ZERO, GELU_FLOOR = np.uint8(32), -0.17  # GELU is never below its floor, so most steps go above zero


@dataclass(frozen=True)
class Spread:
    """Of a layer's input over the calibration texts, channel by channel."""

    mean: np.ndarray
    reach: np.ndarray  # the furthest from the mean


def measure(model: torch.nn.Module, run: Callable[[], object]) -> dict[Any, Spread]:
    """The spread of every dense layer's input while `run` feeds the model batches with no padding."""
    seen: dict[Any, list[tuple[Any, ...]]] = {}

    def record(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        rows = inputs[0].flatten(0, -2)
        seen.setdefault(module, []).append(
            (len(rows), *map(array, (rows.sum(0), rows.amin(0), rows.amax(0))))
        )

    hooks = [m.register_forward_pre_hook(record) for m in model.modules() if isinstance(m, torch.nn.Linear)]
    try:
        run()
    finally:
        for hook in hooks:
            hook.remove()
    spreads = {}
    for module, batches in seen.items():
        counts, sums, lows, highs = zip(*batches, strict=True)
        mean = np.sum(sums, 0) / sum(counts)
        spreads[module] = Spread(mean, np.maximum(np.max(highs, 0) - mean, mean - np.min(lows, 0)))
    return spreads


def quantise_weights(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """int8 `[out, in]` and a scale for each output, such that no two neighbours add up past 128.

    An x86 CPU without VNNI adds two neighbouring uint8 × int8 products in 16 bits, which saturate.
    255 × 128 fits, so these weights give the same sums on every CPU, at a cost of about half a bit.
    """
    pairs = weight[:, 0:-1:2] + weight[:, 1::2]
    limit = np.maximum(np.abs(weight).max(axis=1), np.abs(pairs).max(axis=1))
    scale = np.maximum(limit, 1e-20) / 127
    return np.rint(weight / scale[:, None]).astype(np.int8), scale


class Int8Dense:
    """Dense layers in int8. `FloatDense` has the same methods."""

    def __init__(self, graph: Graph, spreads: dict[Any, Spread]) -> None:
        self.g, self.spreads = graph, spreads

    def entry(self, linear: Linear, alpha: float = FIXED_ALPHA) -> Affine:
        """What the layer before must apply for `bounded`: it centres, smooths, and fills -127 to 127."""
        spread = self.spreads[linear.module]
        reach = np.maximum(spread.reach, 0.01 * np.median(spread.reach) + 1e-12)
        smooth = np.maximum(np.abs(linear.weight).max(axis=0), 1e-8) ** (1 - alpha) / reach**alpha
        scale = smooth * (127 / (reach * smooth).max())
        return Affine(scale, -spread.mean * scale)

    def bounded(self, name: str, x: str, linear: Linear, entry: Affine) -> str:
        """For a norm's or attention's output, which has much the same size for every token."""
        weights, scales, bias = self._weights(name, linear, entry)
        steps = self.g("QuantizeLinear", x, 1.0, MIDDLE)
        return self._product(steps, weights, scales, MIDDLE, self.g.weight(f"{name}.bias", bias))

    def after_gelu(self, name: str, x: str, linear: Linear) -> tuple[str, np.ndarray]:
        """The product, and the bias that the caller has yet to add."""
        width = linear.weight.shape[1]
        weights, scales, bias = self._weights(name, linear, Affine(np.ones(width, "f"), np.zeros(width, "f")))
        top = self.g("Mul", self.g("ReduceMax", x, [1], keepdims=0), 1 / (255 - int(GELU_ZERO)))
        step = self.g("Max", top, -GELU_FLOOR / int(GELU_ZERO))
        return self._per_token(x, step, weights, scales, GELU_ZERO), bias

    def unbounded(self, name: str, x: str, linear: Linear) -> str:
        """For any input, at the price of more passes over memory.

        It is smoothed but not centred: an activation's output is mostly zeros, which then stay exact.
        """
        g, smooth = self.g, self.entry(linear, TOKEN_ALPHA).scale
        entry = Affine(smooth, np.zeros_like(smooth))
        weights, scales, bias = self._weights(name, linear, entry)
        x = g("Mul", x, g.weight(f"{name}.entry_scale", entry.scale))
        step = g("Max", g("Mul", g("ReduceMax", g("Abs", x), [1], keepdims=0), 1 / 127), 1e-12)
        return g("Add", self._per_token(x, step, weights, scales, MIDDLE), g.weight(f"{name}.bias", bias))

    def _weights(self, name: str, linear: Linear, entry: Affine) -> tuple[str, str, np.ndarray]:
        steps, scales = quantise_weights(linear.weight / entry.scale)
        # The bias makes the layer exact at the mean input, which takes out rounding's constant part.
        mean = self.spreads[linear.module].mean
        bias = linear.bias + linear.weight @ mean - scales * (steps @ (mean * entry.scale + entry.shift))
        return self.g.weight(f"{name}.weight", steps.T), self.g.weight(f"{name}.scale", scales), bias

    def _per_token(self, x: str, step: str, weights: str, scales: str, zero: np.uint8) -> str:
        g = self.g
        steps = g("QuantizeLinear", x, step, g("Expand", zero, g("Shape", step)), axis=0)
        return g("Mul", self._product(steps, weights, scales, zero), g("Unsqueeze", step, [1]))

    def _product(self, steps: str, weights: str, scales: str, zero: np.uint8, bias: str = "") -> str:
        return self.g("com.microsoft.MatMulIntegerToFloat", steps, weights, 1.0, scales, zero, "", bias)
