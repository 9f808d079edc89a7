"""int8 quantisation of dense layers, such that a text's result never depends on the rest of its batch.

Activation scales are either fixed when the graph is built, or computed for each token separately.

A build must give the same bytes on every CPU. Matrix products, `exp` and `pow` differ in their last bits
between instruction sets, so they run in float64, and their results are rounded to far fewer bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpd.encoders.weights import Affine, LinearWeights
from mpd.export.graph import Graph

# How much of a channel's size moves from the activations into the weights (SmoothQuant's alpha).
FIXED_ALPHA, TOKEN_ALPHA = 0.7, 0.5
MIDDLE = np.uint8(128)
GELU_ZERO, GELU_FLOOR = np.uint8(32), -0.17  # GELU is never below its floor, so most steps go above zero
KEPT_BITS = 12  # significant bits of a calibration statistic
_FINEST_STEP = 2.0**-24  # of a statistic: a unit that never fires has only rounding noise below this

Summary = tuple[
    int, np.ndarray, np.ndarray, np.ndarray
]  # of some rows: their count, sum, minimum and maximum


@dataclass(frozen=True)
class InputRange:
    """Statistics of a dense layer's input over the calibration texts, for each channel."""

    mean: np.ndarray
    radius: np.ndarray  # the largest distance from the mean

    @classmethod
    def of(cls, batches: Sequence[Summary]) -> "InputRange":
        counts, sums, lows, highs = zip(*batches, strict=True)
        mean = np.sum(sums, 0) / sum(counts)
        radius = np.maximum(np.max(highs, 0) - mean, mean - np.min(lows, 0))
        return cls(round_bits(mean, _FINEST_STEP), round_bits(radius, _FINEST_STEP))


def summarise(rows: np.ndarray) -> Summary:
    return len(rows), rows.sum(0, np.float64), rows.min(0), rows.max(0)


def round_bits(values: np.ndarray, finest_step: float = 0.0) -> np.ndarray:
    """Round to `KEPT_BITS` significant bits, or to a multiple of `finest_step` where that is coarser."""
    step = np.maximum(np.ldexp(1.0, np.frexp(values)[1] - KEPT_BITS), finest_step)
    return np.rint(values / step) * step + 0.0  # adding 0.0 turns -0.0 into 0.0


def _dot(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """`matrix @ vector` in float64, summed in a fixed order. The order of BLAS depends on the CPU."""
    return np.multiply(matrix, vector, dtype=np.float64).sum(axis=1)


def quantise_weights(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """int8 `[out, in]` and a scale for each output, such that no two adjacent weights sum past 128.

    An x86 CPU without VNNI adds two neighbouring uint8 × int8 products in 16 bits, which saturate.
    255 × 128 fits, so these weights give the same sums on every CPU, at a cost of about half a bit.
    """
    pairs = weight[:, 0:-1:2] + weight[:, 1::2]
    limit = np.maximum(np.abs(weight).max(axis=1), np.abs(pairs).max(axis=1))
    scale = np.maximum(limit, 1e-20) / 127
    return np.rint(weight / scale[:, None]).astype(np.int8), scale


class Int8Dense:
    """Dense layers in int8. `FloatDense` has the same methods."""

    def __init__(self, graph: Graph, ranges: dict[str, InputRange]) -> None:
        self.g, self.ranges = graph, ranges

    def input_scaling(self, linear: LinearWeights, alpha: float = FIXED_ALPHA) -> Affine:
        """The map that the previous layer must apply for `fixed_scale`: centre, smooth, and scale to ±127."""
        inputs = self.ranges[linear.path]
        radius = np.maximum(inputs.radius, 0.01 * np.median(inputs.radius) + 1e-12)
        largest_weight = np.maximum(np.abs(linear.weight).max(axis=0).astype(np.float64), 1e-8)
        smooth = round_bits(largest_weight ** (1 - alpha) / radius**alpha)
        scale = smooth * (127 / (radius * smooth).max())
        return Affine(scale.astype(np.float32), (-inputs.mean * scale).astype(np.float32))

    def fixed_scale(self, name: str, x: str, linear: LinearWeights, scaling: Affine) -> str:
        """A layer with a fixed input scale, for the output of a norm or of attention, which varies little."""
        weights, scales, bias = self._weights(name, linear, scaling)
        steps = self.g("QuantizeLinear", x, 1.0, MIDDLE)
        return self._product(steps, weights, scales, MIDDLE, self.g.weight(f"{name}.bias", bias))

    def after_gelu(self, name: str, x: str, linear: LinearWeights) -> tuple[str, np.ndarray]:
        """A layer after GELU, with a scale for each token. Returns the product, and the bias to add."""
        width = linear.weight.shape[1]
        weights, scales, bias = self._weights(name, linear, Affine(np.ones(width, "f"), np.zeros(width, "f")))
        top = self.g("Mul", self.g("ReduceMax", x, [1], keepdims=0), 1 / (255 - int(GELU_ZERO)))
        step = self.g("Max", top, -GELU_FLOOR / int(GELU_ZERO))
        return self._per_token(x, step, weights, scales, GELU_ZERO), bias

    def per_token_scale(self, name: str, x: str, linear: LinearWeights) -> str:
        """A layer with a scale for each token. It suits any input, but takes more passes over memory.

        The input is smoothed but not centred: an activation's output is mostly zeros, which then stay exact.
        """
        g, smooth = self.g, self.input_scaling(linear, TOKEN_ALPHA).scale
        scaling = Affine(smooth, np.zeros_like(smooth))
        weights, scales, bias = self._weights(name, linear, scaling)
        x = g("Mul", x, g.weight(f"{name}.entry_scale", scaling.scale))
        step = g("Max", g("Mul", g("ReduceMax", g("Abs", x), [1], keepdims=0), 1 / 127), 1e-12)
        return g("Add", self._per_token(x, step, weights, scales, MIDDLE), g.weight(f"{name}.bias", bias))

    def _weights(self, name: str, linear: LinearWeights, scaling: Affine) -> tuple[str, str, np.ndarray]:
        steps, scales = quantise_weights(linear.weight / scaling.scale)
        # The bias makes the layer exact at the mean input, which removes the rounding error's mean.
        mean = self.ranges[linear.path].mean
        error = _dot(linear.weight, mean) - scales * _dot(steps, mean * scaling.scale + scaling.shift)
        bias = (linear.bias + error).astype(np.float32)
        return self.g.weight(f"{name}.weight", steps.T), self.g.weight(f"{name}.scale", scales), bias

    def _per_token(self, x: str, step: str, weights: str, scales: str, zero: np.uint8) -> str:
        g = self.g
        steps = g("QuantizeLinear", x, step, g("Expand", zero, g("Shape", step)), axis=0)
        return g("Mul", self._product(steps, weights, scales, zero), g("Unsqueeze", step, [1]))

    def _product(self, steps: str, weights: str, scales: str, zero: np.uint8, bias: str = "") -> str:
        return self.g("com.microsoft.MatMulIntegerToFloat", steps, weights, 1.0, scales, zero, "", bias)
