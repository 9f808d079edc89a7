"""ModernBERT's graph for a CPU: rotary positions, a gated feed-forward, and sliding windows."""

import numpy as np

from mpd.encoders import EncoderSpec
from mpd.encoders.pretrained import Pretrained
from mpd.export import packed
from mpd.export.graph import Graph
from mpd.prompts import HIDDEN


def build(g: Graph, dense: packed.Dense, model: Pretrained, spec: EncoderSpec) -> None:
    weights, config = model.weights, model.config

    def norm(name: str, x: str, path: str) -> str:
        return packed.layer_norm(g, name, x, weights.norm(path, config.layer_norm_eps))

    def product(name: str, x: str, path: str) -> str:
        return dense.per_token_scale(name, x, weights.linear(path))

    packing = packed.Packing.of(g, spec, head_width := config.hidden_size // spec.heads)
    masks = packing.mask_rows() if spec.masked else None
    everywhere = packed.attention_bias(g)
    far = g("Greater", g("Abs", g("Unsqueeze", packed.distances(g), [1])), config.sliding_window)
    biases = {"full_attention": everywhere, "sliding_attention": g("Where", far, HIDDEN, everywhere)}
    rotary = {
        kind: _rotary_tables(g, kind, config.rope_thetas[kind], head_width, spec)
        for kind in sorted(set(config.layer_types))
    }

    words = packed.look_up(g, "words", model.words(), packing.pack("input_ids"), spec)
    x, states = norm("embedding", words, "embeddings.norm"), []
    for number, kind in enumerate(config.layer_types, 1):
        name, layer = f"layer{number}", f"layers.{number - 1}"
        normed = x if number == 1 else norm(f"{name}.input", x, f"{layer}.attn_norm")
        query, key, value = packing.split(product(f"{name}.qkv", normed, f"{layer}.attn.Wqkv"))
        query, key = _rotate(g, query, *rotary[kind]), _rotate(g, key, *rotary[kind])
        context = packing.merge(packed.attend(g, query, key, value, biases[kind], head_width**-0.5))
        x = g("Add", x, product(f"{name}.out", context, f"{layer}.attn.Wo"))

        up = product(f"{name}.up", norm(f"{name}.attended", x, f"{layer}.mlp_norm"), f"{layer}.mlp.Wi")
        wide, gate = g.several(2, "Split", up, axis=1, num_outputs=2)
        x = g("Add", x, product(f"{name}.down", g("Mul", g("Gelu", wide), gate), f"{layer}.mlp.Wo"))
        if number in spec.layers:
            states.append(norm("last", g("Gather", x, masks), "final_norm"))

    if spec.masked:
        packed.mask_outputs(g, states, packed.transform(g, states[-1], *model.transform()), spec)
    else:
        packing.pooled_output(norm("last", x, "final_norm"), model.dense_layers)


def _rotary_tables(g: Graph, kind: str, theta: float, head_width: int, spec: EncoderSpec) -> tuple[str, str]:
    """The rotary embedding's cosines and signed sines `[B, 1, L, d]` at each token's position."""
    periods = (theta ** (np.arange(0, head_width, 2) / head_width)).astype(np.float32)
    angles = np.arange(spec.max_length, dtype=np.float32)[:, None] * (1 / periods)
    # In float64, because the last bit of a float32 cosine depends on the CPU.
    cos, sin = (function(angles.astype(np.float64)).astype(np.float32) for function in (np.cos, np.sin))
    positions = g("Unsqueeze", "position_ids", [1])
    cosines = g.weight(f"{kind}.cosines", np.hstack([cos, cos]))
    sines = g.weight(f"{kind}.sines", np.hstack([-sin, sin]))
    return g("Gather", cosines, positions), g("Gather", sines, positions)


def _rotate(g: Graph, x: str, cosines: str, sines: str) -> str:
    first, second = g.several(2, "Split", x, axis=3, num_outputs=2)
    return g("Add", g("Mul", x, cosines), g("Mul", g("Concat", second, first, axis=3), sines))
