"""The BERT family (BERT, DistilBERT, RoBERTa, XLM-R, MPNet): its weights, and its graphs for CPU and CUDA."""

from dataclasses import dataclass, replace

import numpy as np

from mpd.encoders import EncoderSpec
from mpd.encoders.pretrained import Pretrained
from mpd.encoders.weights import LinearWeights, NormWeights
from mpd.export import packed
from mpd.export.graph import FLOAT, HALF, Graph

# ONNX Runtime's CUDA kernels trail new opsets by years. Without one a node runs on the CPU, which rules
# out CUDA graphs.
CUDA_OPSET = 18
_MPNET_BUCKETS, _MPNET_MAX_DISTANCE = 32, 128  # all distances past this share a bias


@dataclass(frozen=True)
class LayerWeights:
    qkv: LinearWeights
    out: LinearWeights
    attention_norm: NormWeights
    up: LinearWeights
    down: LinearWeights
    norm: NormWeights


@dataclass(frozen=True)
class BertWeights:
    words: np.ndarray
    positions: np.ndarray  # from position 0, with the first segment's embedding added
    norm: NormWeights
    layers: list[LayerWeights]
    relative_bias: np.ndarray | None

    @classmethod
    def of(cls, model: Pretrained) -> "BertWeights":
        weights, family = model.weights, model.spec.family
        positions = weights["embeddings.position_embeddings.weight"][model.first_position :]
        if (segments := "embeddings.token_type_embeddings.weight") in weights.paths:
            positions = positions + weights[segments][0]
        relative = None
        if (buckets := f"{family.stack}.relative_attention_bias.weight") in weights.paths:  # as MPNet has
            relative = packed.bucketed_bias(weights[buckets][:_MPNET_BUCKETS], _MPNET_MAX_DISTANCE)
        norm = weights.norm("embeddings.LayerNorm", model.config.layer_norm_eps)
        layers = [_layer(model, index) for index in range(model.spec.depth)]
        return cls(model.words(), positions, norm, layers, relative)

    def attention_bias(self, g: Graph) -> str:
        bias = packed.attention_bias(g)
        return (
            bias
            if self.relative_bias is None
            else g("Add", bias, packed.relative_bias(g, self.relative_bias))
        )


def _layer(model: Pretrained, index: int) -> LayerWeights:
    weights, family, epsilon = model.weights, model.spec.family, model.config.layer_norm_eps
    *qkv, out, first, up, down, last = (
        f"{family.stack}.layer.{index}.{path}" for path in family.layer_modules.split()
    )
    return LayerWeights(
        weights.linear(*qkv),
        weights.linear(out),
        weights.norm(first, epsilon),
        weights.linear(up),
        weights.linear(down),
        weights.norm(last, epsilon),
    )


def build(g: Graph, dense: packed.Dense, model: Pretrained, spec: EncoderSpec) -> None:
    """Add the model to `g` for a CPU.

    Each norm runs twice: once for the residual, and once with int8's scaling folded in. That is faster than
    scaling the norm's output.
    """
    bert, width = BertWeights.of(model), model.config.hidden_size
    packing = packed.Packing.of(g, spec, head_width := width // spec.heads)
    bias, masks = bert.attention_bias(g), packing.mask_rows() if spec.masked else None
    words = packed.look_up(g, "words", bert.words, packing.pack("input_ids"), spec)
    x = g("Add", words, g("Gather", g.weight("positions", bert.positions), packing.pack("position_ids")))
    norm, states = bert.norm, []  # `x` is always before its norm

    for number, layer in enumerate(bert.layers, 1):
        name, last = f"layer{number}", number == spec.depth
        to_qkv, to_out, to_up = (
            dense.input_scaling(layer.qkv),
            dense.input_scaling(layer.out),
            dense.input_scaling(layer.up),
        )
        scaled = packed.layer_norm(g, f"{name}.qkv.entry", x, norm.then(to_qkv))
        # Attention averages the values, so scaling them scales its output.
        qkv = layer.qkv.then(to_out, start=2 * width)
        query, key, value = packing.split(dense.fixed_scale(f"{name}.qkv", scaled, qkv, to_qkv))
        context = packing.merge(
            packed.attend(g, query, key, value, bias, head_width**-0.5), masks if last else None
        )
        if last and masks:
            x = g("Gather", x, masks)
        residual = packed.layer_norm(g, f"{name}.input", x, norm)
        x, norm = (
            g("Add", dense.fixed_scale(f"{name}.out", context, layer.out, to_out), residual),
            layer.attention_norm,
        )

        scaled = packed.layer_norm(g, f"{name}.up.entry", x, norm.then(to_up))
        wide = g("Gelu", dense.fixed_scale(f"{name}.up", scaled, layer.up, to_up))
        down, down_bias = dense.after_gelu(f"{name}.down", wide, layer.down)
        residual = packed.layer_norm(g, f"{name}.attended", x, replace(norm, bias=norm.bias + down_bias))
        x, norm = g("Add", down, residual), layer.norm
        if number in spec.layers:
            states.append(packed.layer_norm(g, f"{name}.state", x if last else g("Gather", x, masks), norm))

    if spec.masked:
        packed.mask_outputs(g, states, packed.transform(g, states[-1], *model.transform()), spec)
    else:
        packing.pooled_output(packed.layer_norm(g, "last", x, norm), model.dense_layers)


def build_cuda(g: Graph, model: Pretrained, spec: EncoderSpec) -> None:
    """Add the model to `g` for CUDA: in fp16 with fp32 outputs, fixed shapes and fused operators.

    It shares no layers with `build`, which packs tokens with NonZero. That shape depends on the data, so a
    CUDA graph can't capture it. The fused operators, in turn, are slower on a CPU.

    `mpd.encoders.cuda.bert` reads the same weights by their names. Dense ones are stored `[in, out]`.
    """

    def half(name: str, values: np.ndarray) -> str:
        return g.weight(name, values.astype(np.float16))

    def product(name: str, x: str, linear: LinearWeights) -> tuple[str, str]:
        return g("MatMul", x, half(f"{name}.weight", linear.weight.T)), half(f"{name}.bias", linear.bias)

    def add_and_norm(name: str, norm: NormWeights, x: str, residual: str, *bias: str) -> str:
        gain, shift = half(f"{name}.gain", norm.gain), half(f"{name}.bias", norm.bias)
        return g(
            "com.microsoft.SkipLayerNormalization", x, residual, gain, shift, *bias, epsilon=norm.epsilon
        )

    def at_masks(x: str) -> str:
        return g("GatherElements", x, mask_columns, axis=1)

    bert, g.opset = BertWeights.of(model), CUDA_OPSET
    g.weight("epsilon", np.array([bert.norm.epsilon], np.float32))  # for torch, which doesn't read the graph
    packed.add_inputs(g, spec)
    if spec.masked:
        mask_columns = g("Expand", g("Unsqueeze", "mask_positions", [2]), [1, 1, spec.width])
    bias = g("Cast", bert.attention_bias(g), to=HALF)
    words = g("Gather", half("words", bert.words), "input_ids")
    x = add_and_norm(
        "embedding", bert.norm, words, g("Gather", half("positions", bert.positions), "position_ids")
    )
    states = []

    for number, layer in enumerate(bert.layers, 1):
        name, last = f"layer{number}", number == spec.depth
        qkv, qkv_bias = product(f"{name}.qkv", x, layer.qkv)
        heads = g.several(3, "Split", qkv, axis=2, num_outputs=3)
        context = g("com.microsoft.MultiHeadAttention", *heads, qkv_bias, "", bias, num_heads=spec.heads)
        if last and spec.masked:
            context, x = at_masks(context), at_masks(x)
        out, out_bias = product(f"{name}.out", context, layer.out)
        x = add_and_norm(f"{name}.attention_norm", layer.attention_norm, out, x, out_bias)
        wide = g("com.microsoft.BiasGelu", *product(f"{name}.up", x, layer.up))
        down, down_bias = product(f"{name}.down", wide, layer.down)
        x = add_and_norm(f"{name}.norm", layer.norm, down, x, down_bias)
        if number in spec.layers:
            states.append(g("Reshape", g("Cast", x if last else at_masks(x), to=FLOAT), [-1, spec.width]))

    if spec.masked:
        packed.mask_outputs(g, states, _cuda_transform(g, states[-1], model), spec)
    else:
        packed.pooled_output(g, g("Cast", x, to=FLOAT), spec, model.dense_layers)


def _cuda_transform(g: Graph, x: str, model: Pretrained) -> str:
    """The LM head's transform, in fp32.

    Not a Gemm: on CUDA it adds its bias through a buffer of ones that moves when a larger batch comes, and
    CUDA graphs captured before that would go on reading the old address.
    """
    dense, norm = model.transform()
    product = g("MatMul", x, g.weight("transform.weight", dense.weight.T))
    wide = g("com.microsoft.BiasGelu", product, g.weight("transform.bias", dense.bias))
    return packed.layer_norm(g, "transform.norm", wide, norm)
