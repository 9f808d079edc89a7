"""T5's graph for a CPU: the encoder, and the decoder's first two steps (its start token, then the mask)."""

from typing import Any

import numpy as np
import torch

from mpd.encoders import EncoderSpec
from mpd.encoders.checkpoint import Checkpoint
from mpd.errors import MPDError
from mpd.export import packed
from mpd.export.graph import Graph
from mpd.export.layers import LinearWeights, array
from mpd.prompts import HIDDEN, PADDING

_ACTIVATIONS: dict[str, tuple[str, dict[str, str]]] = {
    "relu": ("Relu", {}),
    "gelu": ("Gelu", {}),
    "gelu_new": ("Gelu", {"approximate": "tanh"}),
}


def build(g: Graph, dense: packed.Dense, checkpoint: Checkpoint, spec: EncoderSpec) -> None:
    model, config = checkpoint.model, checkpoint.model.config
    if config.dense_act_fn not in _ACTIVATIONS:
        raise MPDError(
            f"{spec.model} uses {config.dense_act_fn}. mpd runs T5 with {', '.join(_ACTIVATIONS)}."
        )
    packing = packed.Packing.of(g, spec, config.d_kv)
    encoded = _encode(packing, dense, model)
    exact = packed.FloatDense(g)  # the decoder sees two tokens a text, so int8 would gain little

    def heads(x: str) -> str:
        return g("Transpose", g("Reshape", x, [-1, 2, spec.heads, config.d_kv]), perm=[0, 2, 1, 3])

    def project(name: str, x: str, *modules: Any) -> list[str]:
        return [
            heads(exact.per_token_scale(f"{name}{index}", x, LinearWeights.of(m)))
            for index, m in enumerate(modules)
        ]

    def add_context(name: str, x: str, context: str, module: Any) -> str:
        rows = g("Reshape", g("Transpose", context, perm=[0, 2, 1, 3]), [-1, spec.heads * config.d_kv])
        return g("Add", x, exact.per_token_scale(name, rows, LinearWeights.of(module)))

    opening = g("Expand", [[config.decoder_start_token_id, spec.special.mask]], g("Shape", "mask_positions"))
    x = packed.look_up(g, "words", array(model.shared.weight), g("Reshape", opening, [-1]), spec)
    future_mask = np.array([[0, HIDDEN], [0, 0]], np.float32)
    causal = array(model.decoder.block[0].layer[0].SelfAttention.compute_bias(2, 2)) + future_mask
    present = g("Where", g("Equal", g("Unsqueeze", "owners", [1, 2]), PADDING), HIDDEN, 0.0)
    states = []
    for number, block in enumerate(model.decoder.block, 1):
        name, (own, cross, feed) = f"decoder{number}", block.layer
        a, normed = own.SelfAttention, _norm(g, f"{name}.own", x, own.layer_norm)
        query, key, value = project(f"{name}.own", normed, a.q, a.k, a.v)
        x = add_context(
            f"{name}.own.out", x, packed.attend(g, query, key, value, g("Identity", causal), 1.0), a.o
        )

        a, normed = cross.EncDecAttention, _norm(g, f"{name}.across", x, cross.layer_norm)
        (query,) = project(f"{name}.across", normed, a.q)
        both = g(
            "Gather",
            dense.per_token_scale(f"{name}.across.kv", encoded, LinearWeights.of(a.k, a.v)),
            packing.rows,
        )
        both = g("Transpose", g("Reshape", both, [0, 0, 2 * spec.heads, config.d_kv]), perm=[0, 2, 1, 3])
        key, value = g.several(2, "Split", both, axis=1, num_outputs=2)
        x = add_context(f"{name}.across.out", x, packed.attend(g, query, key, value, present, 1.0), a.o)

        x = _feed_forward(g, exact, name, x, feed, config)
        if number in spec.layers:
            second = g("Gather", g("Reshape", x, [-1, 2, spec.width]), 1, axis=1)
            states.append(_norm(g, "last", second, model.decoder.final_layer_norm))
    packed.mask_outputs(g, states, g("Mul", states[-1], float(checkpoint.output_scale)), spec)


def _encode(packing: packed.Packing, dense: packed.Dense, model: Any) -> str:
    g, config, first = packing.g, model.config, model.encoder.block[0].layer[0].SelfAttention
    reach = config.relative_attention_max_distance
    buckets = first._relative_position_bucket(
        torch.arange(-reach, reach + 1), num_buckets=config.relative_attention_num_buckets, max_distance=reach
    )
    bias = g(
        "Add",
        packed.attention_bias(g),
        packed.relative_bias(g, array(first.relative_attention_bias(buckets))),
    )
    x = packed.look_up(g, "words", array(model.shared.weight), packing.pack("input_ids"), packing.spec)
    for number, block in enumerate(model.encoder.block, 1):
        name, (own, feed) = f"layer{number}", block.layer
        a, normed = own.SelfAttention, _norm(g, f"{name}.input", x, own.layer_norm)
        query, key, value = packing.split(
            dense.per_token_scale(f"{name}.qkv", normed, LinearWeights.of(a.q, a.k, a.v))
        )
        context = packing.merge(packed.attend(g, query, key, value, bias, 1.0))
        x = g("Add", x, dense.per_token_scale(f"{name}.out", context, LinearWeights.of(a.o)))
        x = _feed_forward(g, dense, name, x, feed, config)
    return _norm(g, "read", x, model.encoder.final_layer_norm)


def _feed_forward(g: Graph, dense: packed.Dense, name: str, x: str, layer: Any, config: Any) -> str:
    inner, normed = layer.DenseReluDense, _norm(g, f"{name}.attended", x, layer.layer_norm)
    operator, attributes = _ACTIVATIONS[config.dense_act_fn]
    up = inner.wi_0 if config.is_gated_act else inner.wi
    wide = g(operator, dense.per_token_scale(f"{name}.up", normed, LinearWeights.of(up)), **attributes)
    if config.is_gated_act:
        wide = g("Mul", wide, dense.per_token_scale(f"{name}.gate", normed, LinearWeights.of(inner.wi_1)))
    return g("Add", x, dense.per_token_scale(f"{name}.down", wide, LinearWeights.of(inner.wo)))


def _norm(g: Graph, name: str, x: str, module: Any) -> str:
    size = g("Sqrt", g("Add", g("ReduceSumSquare", x, [1]), module.variance_epsilon * len(module.weight)))
    gain = array(module.weight) * np.float32(len(module.weight) ** 0.5)
    return g("Mul", g("Div", x, size), g.weight(f"{name}.gain", gain))
