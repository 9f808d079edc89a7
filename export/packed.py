"""The parts of a CPU graph. Tokens are packed into rows `[T, H]`, so dense layers see no padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpd.encoders import EncoderSpec
from mpd.encoders.sentence import DenseLayer
from mpd.encoders.weights import Affine, LinearWeights, NormWeights
from mpd.export.graph import FLOAT, INT64, Graph
from mpd.export.int8 import Int8Dense
from mpd.prompts import HIDDEN, PADDING, TEXT


class FloatDense:
    """Dense layers in fp32, with the methods of `Int8Dense`."""

    def __init__(self, graph: Graph) -> None:
        self.g = graph
        self.inputs: dict[str, str] = {}  # for calibration: each layer's input, by the layer's path

    def input_scaling(self, linear: LinearWeights) -> Affine:
        return Affine(np.ones_like(linear.weight[0]), np.zeros_like(linear.weight[0]))

    def fixed_scale(self, name: str, x: str, linear: LinearWeights, scaling: Affine) -> str:
        return self.per_token_scale(name, x, linear)

    def per_token_scale(self, name: str, x: str, linear: LinearWeights) -> str:
        g, self.inputs[linear.path] = self.g, x
        return g(
            "Gemm",
            x,
            g.weight(f"{name}.weight", linear.weight),
            g.weight(f"{name}.bias", linear.bias),
            transB=1,
        )

    def after_gelu(self, name: str, x: str, linear: LinearWeights) -> tuple[str, np.ndarray]:
        self.inputs[linear.path] = x
        return self.g("Gemm", x, self.g.weight(f"{name}.weight", linear.weight), transB=1), linear.bias


Dense = FloatDense | Int8Dense


def add_inputs(g: Graph, spec: EncoderSpec) -> None:
    for name in ("input_ids", "position_ids", "owners"):
        g.input(name, INT64, ["texts", "tokens"])
    if spec.masked:
        g.input("mask_positions", INT64, ["texts", "templates"])


def attention_bias(g: Graph) -> str:
    """`Prompts.attention_bias`, computed in the graph."""
    query, key = g("Unsqueeze", "owners", [1, 3]), g("Unsqueeze", "owners", [1, 2])
    templates = g("Max", g("ReduceMax", g("Cast", key, to=FLOAT), [3]), 1.0)
    shared = g("And", g("Equal", query, TEXT), g("Greater", key, TEXT))
    others = g("Where", shared, g("Neg", g("Log", templates)), HIDDEN)
    return g("Where", g("Or", g("Equal", key, TEXT), g("Equal", key, query)), 0.0, others)


def distances(g: Graph) -> str:
    """Each key's position minus its query's: `[B, L, L]`."""
    return g("Sub", g("Unsqueeze", "position_ids", [1]), g("Unsqueeze", "position_ids", [2]))


def relative_bias(g: Graph, table: np.ndarray) -> str:
    """`[B, heads, L, L]` from a `table` with a row for each distance from -R to R, the ends repeating."""
    reach = len(table) // 2
    rows = g("Add", g("Clip", distances(g), -reach, reach), reach)
    return g("Transpose", g("Gather", g.weight("relative_bias", table), rows), perm=[0, 3, 1, 2])


def bucketed_bias(table: np.ndarray, reach: int) -> np.ndarray:
    """T5's and MPNet's bias for each distance from -`reach` to `reach`, given a row for each bucket.

    Half of the buckets look ahead. In each half, short distances have one each, and the rest share by logs.
    """
    distances, half = np.arange(-reach, reach + 1), len(table) // 2
    size, exact = np.abs(distances), half // 2
    logs = np.log(np.maximum(size, 1) / exact) / np.log(reach / exact) * (half - exact)
    shared = np.minimum(exact + (logs + 1e-9).astype(int), half - 1)  # a whole number mustn't round down
    return table[(distances > 0) * half + np.where(size < exact, size, shared)]


def layer_norm(g: Graph, name: str, x: str, norm: NormWeights) -> str:
    gain, bias = g.weight(f"{name}.gain", norm.gain), g.weight(f"{name}.bias", norm.bias)
    return g("LayerNormalization", x, gain, bias, epsilon=norm.epsilon)


def look_up(g: Graph, name: str, table: np.ndarray, rows: str, spec: EncoderSpec) -> str:
    """Rows of an embedding table, which an int8 model keeps in fp16."""
    stored = g.weight(name, table if spec.precision == "fp32" else table.astype(np.float16))
    return g("Cast", g("Gather", stored, rows), to=FLOAT)


@dataclass(frozen=True)
class Packing:
    """Index tensors, computed once a batch, that move between packed rows and padded heads."""

    g: Graph
    spec: EncoderSpec
    head_width: int
    tokens: str  # [T]: each packed row's place in the flattened [B, L]
    rows: str  # [B, L]: each token's packed row; padding points at a row of its own text
    parts: list[str]  # [B, heads, L] for query, key and value: rows of the packed [T * 3 * heads, d]
    heads: str  # [B * L, heads]: rows of the padded [B * heads * L, d]

    @classmethod
    def of(cls, g: Graph, spec: EncoderSpec, head_width: int) -> "Packing":
        add_inputs(g, spec)
        shape, count = g("Shape", "owners"), spec.heads
        present = g("Reshape", g("Greater", "owners", PADDING), [-1])
        rows = g("Reshape", g("Sub", g("CumSum", g("Cast", present, to=INT64), 0), 1), shape)
        first = g("Mul", g("Unsqueeze", rows, [1]), 3 * count)
        parts = [g("Add", first, part[:, None]) for part in np.arange(3 * count).reshape(3, count)]
        everything = g("Range", 0, g("Size", parts[0]), 1)
        heads = g("Transpose", g("Reshape", everything, g("Shape", parts[0])), perm=[0, 2, 1])
        tokens = g("Reshape", g("NonZero", present), [-1])
        return cls(g, spec, head_width, tokens, rows, parts, g("Reshape", heads, [-1, count]))

    def pack(self, padded: str) -> str:
        """`[B, L]` to `[T]`."""
        return self.g("Gather", self.g("Reshape", padded, [-1]), self.tokens)

    def mask_rows(self) -> str:
        """`[B * P]`: the packed rows of the masks."""
        return self.g("Reshape", self.g("GatherElements", self.rows, "mask_positions", axis=1), [-1])

    def split(self, qkv: str) -> list[str]:
        """Packed `[T, 3H]` to query, key and value, each `[B, heads, L, d]`."""
        vectors = self.g("Reshape", qkv, [-1, self.head_width])
        return [self.g("Gather", vectors, part) for part in self.parts]

    def merge(self, context: str, rows: str | None = None) -> str:
        """`[B, heads, L, d]` to packed `[T, H]`, or only its `rows`."""
        g = self.g
        tokens = g("Gather", self.tokens, rows) if rows else self.tokens
        picked = g("Gather", g("Reshape", context, [-1, self.head_width]), g("Gather", self.heads, tokens))
        return g("Reshape", picked, [-1, self.spec.heads * self.head_width])

    def pooled_output(self, x: str, dense: Sequence[DenseLayer]) -> None:
        pooled_output(self.g, self.g("Gather", x, self.rows), self.spec, dense)


def attend(g: Graph, query: str, key: str, value: str, bias: str, scale: float) -> str:
    """Attention from four plain nodes, which on a CPU take under half the time of `MultiHeadAttention`."""
    scores = g("com.microsoft.FusedMatMul", query, key, transB=1, alpha=scale)
    return g("MatMul", g("Softmax", g("Add", scores, bias)), value)


def pooled_output(g: Graph, padded: str, spec: EncoderSpec, dense: Sequence[DenseLayer]) -> None:
    """Add a sentence model's output, from its last states `[B, L, H]`."""
    if spec.pooling == "first":
        pooled = g("Gather", padded, 0, axis=1)
    elif spec.pooling == "last":
        lengths = g("ReduceSum", g("Cast", g("Greater", "owners", PADDING), to=FLOAT), [1])
        pooled = g("GatherND", padded, g("Cast", g("Sub", lengths, 1.0), to=INT64), batch_dims=1)
    else:
        present = g("Cast", g("Greater", "owners", PADDING), to=FLOAT)
        if spec.precision == "fp16":
            total = g("Squeeze", g("MatMul", g("Unsqueeze", present, [1]), padded), [1])
        else:  # CumSum adds in a fixed order, so padding can't change the result
            total = g("Gather", g("CumSum", g("Mul", padded, g("Unsqueeze", present, [2])), 1), -1, axis=1)
        pooled = g("Div", total, g("ReduceSum", present, [1]))
    for number, layer in enumerate(dense, 1):
        pooled = _dense_layer(g, f"dense{number}", pooled, layer, spec)
    if spec.normalised:
        squares = g("Mul", pooled, pooled)
        if spec.precision == "fp16":  # CUDA's running sum is quadratic in the width
            total = g("ReduceSum", squares, [1])
        else:
            total = g("Gather", g("CumSum", squares, 1), [-1], axis=1)
        pooled = g("Div", pooled, g("Sqrt", total))
    g.output("pooled", pooled, ["texts", spec.width])


def _dense_layer(g: Graph, name: str, x: str, layer: DenseLayer, spec: EncoderSpec) -> str:
    """It sees one vector a text, so it stays in fp32."""
    if spec.precision == "fp16":  # not a Gemm, which CUDA graphs can't replay; and their opset has no Gelu
        product = g("MatMul", x, g.weight(f"{name}.weight", layer.linear.weight.T))
        x, gelu = g("Add", product, g.weight(f"{name}.bias", layer.linear.bias)), "com.microsoft.Gelu"
    else:
        x, gelu = FloatDense(g).per_token_scale(name, x, layer.linear), "Gelu"
    x = g(gelu if layer.activation == "gelu" else layer.activation.capitalize(), x)
    return layer_norm(g, f"{name}.norm", x, layer.norm) if layer.norm else x


def mask_outputs(g: Graph, states: list[str], transformed: str, spec: EncoderSpec) -> None:
    """Add the graph's outputs, from each kept layer's states and the transformed ones, all `[B * P, H]`."""
    lead = g("Shape", "mask_positions")
    for name, rows, shape in (
        ("states", g("Concat", *states, axis=1), [len(states), spec.width]),
        ("transformed", transformed, [spec.width]),
    ):
        g.output(name, g("Reshape", rows, g("Concat", lead, shape, axis=0)), ["texts", "templates", *shape])


def transform(g: Graph, x: str, dense: LinearWeights, norm: NormWeights) -> str:
    """The LM head's transform. It sees only the masks, so it stays in fp32."""
    return layer_norm(
        g, "transform.norm", g("Gelu", FloatDense(g).per_token_scale("transform", x, dense)), norm
    )
