"""T5's graph for a CPU: the encoder, and the decoder's first two steps (its start token, then the mask)."""

import numpy as np

from mpd.encoders import EncoderSpec
from mpd.encoders.pretrained import Pretrained
from mpd.export import packed
from mpd.export.graph import Graph
from mpd.prompts import HIDDEN, PADDING

_BIAS = "block.0.layer.0.SelfAttention.relative_attention_bias.weight"
_ACTIVATIONS: dict[str, tuple[str, dict[str, str]]] = {
    "relu": ("Relu", {}),
    "gelu": ("Gelu", {}),
    "gelu_new": ("Gelu", {"approximate": "tanh"}),
}


def build(g: Graph, dense: packed.Dense, model: Pretrained, spec: EncoderSpec) -> None:
    weights, config = model.weights, model.config
    packing = packed.Packing.of(g, spec, config.d_kv)
    encoded = _encode(packing, dense, model)
    exact = packed.FloatDense(g)  # the decoder sees two tokens a text, so int8 would gain little

    def project(name: str, x: str, path: str) -> str:
        rows = exact.per_token_scale(name, x, weights.linear(path))
        return g("Transpose", g("Reshape", rows, [-1, 2, spec.heads, config.d_kv]), perm=[0, 2, 1, 3])

    def add_context(name: str, x: str, context: str, path: str) -> str:
        rows = g("Reshape", g("Transpose", context, perm=[0, 2, 1, 3]), [-1, spec.heads * config.d_kv])
        return g("Add", x, exact.per_token_scale(name, rows, weights.linear(path)))

    opening = g("Expand", [[config.decoder_start_token_id, spec.special.mask]], g("Shape", "mask_positions"))
    x = packed.look_up(g, "words", model.words(), g("Reshape", opening, [-1]), spec)
    # The decoder's buckets 0 and 1 are for a token itself and for the one before it.
    causal = weights[f"decoder.{_BIAS}"].T[None, :, [[0, 0], [1, 0]]] + np.array([[0, HIDDEN], [0, 0]], "f")
    present = g("Where", g("Equal", g("Unsqueeze", "owners", [1, 2]), PADDING), HIDDEN, 0.0)
    states = []
    for number in range(1, spec.depth + 1):
        name, layer = f"decoder{number}", f"decoder.block.{number - 1}.layer"
        own, normed = f"{layer}.0.SelfAttention", _norm(g, f"{name}.own", x, model, f"{layer}.0.layer_norm")
        query, key, value = (project(f"{name}.own.{part}", normed, f"{own}.{part}") for part in "qkv")
        context = packed.attend(g, query, key, value, g("Identity", causal), 1.0)
        x = add_context(f"{name}.own.out", x, context, f"{own}.o")

        across = f"{layer}.1.EncDecAttention"
        normed = _norm(g, f"{name}.across", x, model, f"{layer}.1.layer_norm")
        query = project(f"{name}.across.q", normed, f"{across}.q")
        both = dense.per_token_scale(
            f"{name}.across.kv", encoded, weights.linear(f"{across}.k", f"{across}.v")
        )
        both = g("Reshape", g("Gather", both, packing.rows), [0, 0, 2 * spec.heads, config.d_kv])
        key, value = g.several(2, "Split", g("Transpose", both, perm=[0, 2, 1, 3]), axis=1, num_outputs=2)
        context = packed.attend(g, query, key, value, present, 1.0)
        x = add_context(f"{name}.across.out", x, context, f"{across}.o")

        x = _feed_forward(g, exact, name, x, model, f"{layer}.2")
        if number in spec.layers:
            second = g("Gather", g("Reshape", x, [-1, 2, spec.width]), 1, axis=1)
            states.append(_norm(g, "last", second, model, "decoder.final_layer_norm"))
    packed.mask_outputs(g, states, g("Mul", states[-1], float(model.output_scale)), spec)


def _encode(packing: packed.Packing, dense: packed.Dense, model: Pretrained) -> str:
    g, weights, config = packing.g, model.weights, model.config
    table = packed.bucketed_bias(weights[f"encoder.{_BIAS}"], config.relative_attention_max_distance)
    bias = g("Add", packed.attention_bias(g), packed.relative_bias(g, table))
    x = packed.look_up(g, "words", model.words(), packing.pack("input_ids"), packing.spec)
    for number in range(1, config.num_hidden_layers + 1):
        name, layer = f"layer{number}", f"encoder.block.{number - 1}.layer"
        own, normed = f"{layer}.0.SelfAttention", _norm(g, f"{name}.input", x, model, f"{layer}.0.layer_norm")
        qkv = weights.linear(f"{own}.q", f"{own}.k", f"{own}.v")
        query, key, value = packing.split(dense.per_token_scale(f"{name}.qkv", normed, qkv))
        context = packing.merge(packed.attend(g, query, key, value, bias, 1.0))
        x = g("Add", x, dense.per_token_scale(f"{name}.out", context, weights.linear(f"{own}.o")))
        x = _feed_forward(g, dense, name, x, model, f"{layer}.1")
    return _norm(g, "read", x, model, "encoder.final_layer_norm")


def _feed_forward(g: Graph, dense: packed.Dense, name: str, x: str, model: Pretrained, layer: str) -> str:
    def product(part: str, x: str, path: str) -> str:
        linear = model.weights.linear(f"{layer}.DenseReluDense.{path}")
        return dense.per_token_scale(f"{name}.{part}", x, linear)

    normed, gated = _norm(g, f"{name}.attended", x, model, f"{layer}.layer_norm"), model.config.is_gated_act
    operator, attributes = _ACTIVATIONS[model.config.dense_act_fn]
    wide = g(operator, product("up", normed, "wi_0" if gated else "wi"), **attributes)
    if gated:
        wide = g("Mul", wide, product("gate", normed, "wi_1"))
    return g("Add", x, product("down", wide, "wo"))


def _norm(g: Graph, name: str, x: str, model: Pretrained, path: str) -> str:
    gain = model.weights[f"{path}.weight"]
    size = g("Sqrt", g("Add", g("ReduceSumSquare", x, [1]), model.config.layer_norm_eps * len(gain)))
    return g("Mul", g("Div", x, size), g.weight(f"{name}.gain", gain * np.float32(len(gain) ** 0.5)))
