"""Runs an fp32 `Graph` in numpy, with its weights where they lie, so that nothing is written or copied.

ONNX Runtime can't take its place. Calibration needs float64 to be the same on every CPU, and the self-check
needs a second opinion.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
from onnx import helper

from mpd.export.graph import FLOAT, Graph


def evaluate(
    g: Graph, inputs: Mapping[str, np.ndarray], wanted: Collection[str], floats: type = np.float32
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each of the `wanted` tensors when it is computed. Activations have the type `floats`."""
    values = g.values() | dict(inputs)
    last_use = {name: index for index, node in enumerate(g.nodes) for name in node.input}
    for index, node in enumerate(g.nodes):
        attributes = {one.name: helper.get_attribute_value(one) for one in node.attribute}
        if node.op_type == "Cast":
            to = attributes["to"]
            attributes["to"] = floats if to == FLOAT else helper.tensor_dtype_to_np_dtype(to)
        result = _OPERATORS[node.op_type](*(values[name] for name in node.input), **attributes)
        values |= zip(node.output, result if isinstance(result, list) else [result], strict=True)
        yield from ((name, values[name]) for name in node.output if name in wanted)
        for name in node.input:
            if last_use[name] == index:
                values.pop(name, None)


def _reshape(x: np.ndarray, shape: np.ndarray) -> np.ndarray:
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)])


def _gemm(x: np.ndarray, weight: np.ndarray, bias: np.ndarray | float = 0, transB: int = 0) -> np.ndarray:
    weight = np.require(weight, x.dtype, "A")  # left to matmul, it would be transposed in memory as well
    return x @ (weight.T if transB else weight) + bias


def _layer_norm(x: np.ndarray, gain: np.ndarray, bias: np.ndarray, epsilon: float) -> np.ndarray:
    x = x - x.mean(-1, keepdims=True)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * gain + bias


def _gelu(x: np.ndarray, approximate: bytes = b"none") -> np.ndarray:
    if approximate == b"tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    # Abramowitz and Stegun's formula 7.1.26 for erf, which numpy lacks. Its error is below 1.5e-7.
    size = np.abs(x)
    t = 1 / (1 + 0.3275911 / math.sqrt(2) * size)
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return np.maximum(x, 0) - size / 2 * series * np.exp(x * x / -2)


def _softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(np.maximum(x - x.max(-1, keepdims=True), -60))  # exp is slow where it underflows
    return powers / powers.sum(-1, keepdims=True)


def _reduction(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    return lambda x, axes: function(x, tuple(axes), keepdims=True)


# Only the attributes that the builders use, so that any other is an error.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Cast": lambda x, to: x.astype(to),
    "Clip": np.clip,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "CumSum": lambda x, axis: x.cumsum(int(axis)),
    "Div": np.divide,
    "Equal": np.equal,
    "Expand": lambda x, shape: x + np.zeros(shape, x.dtype),
    "FusedMatMul": lambda a, b, transB, alpha: a @ (b.swapaxes(-1, -2) if transB else b) * alpha,
    "Gather": lambda x, indices, axis=0: x[(slice(None),) * axis + (indices,)],
    "GatherElements": np.take_along_axis,
    "GatherND": lambda x, indices, batch_dims: x[np.arange(len(x)), indices[:, 0]],
    "Gelu": _gelu,
    "Gemm": _gemm,
    "Greater": np.greater,
    "Identity": lambda x: x,
    "LayerNormalization": _layer_norm,
    "Log": np.log,
    "MatMul": np.matmul,
    "Max": np.maximum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "NonZero": lambda x: np.array(x.nonzero()),
    "Or": np.logical_or,
    "Range": np.arange,
    "ReduceMax": _reduction(np.max),
    "ReduceSum": _reduction(np.sum),
    "ReduceSumSquare": lambda x, axes: np.square(x).sum(tuple(axes), keepdims=True),
    "Relu": lambda x: np.maximum(x, 0),
    "Reshape": _reshape,
    "Shape": lambda x: np.array(x.shape),
    "Size": np.size,
    "Softmax": _softmax,
    "Split": lambda x, axis, num_outputs: np.split(x, num_outputs, axis),
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tanh": np.tanh,
    "Transpose": lambda x, perm: x.transpose(perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
    "Where": np.where,
}
