"""ModernBERT's graph for a CPU: rotary positions, a gated feed-forward, and sliding windows."""

import numpy as np

from mpd.encoders import EncoderSpec
from mpd.encoders.checkpoint import Checkpoint
from mpd.export import packed
from mpd.export.graph import Graph
from mpd.export.layers import LinearWeights, NormWeights, array
from mpd.prompts import HIDDEN


def build(g: Graph, dense: packed.Dense, checkpoint: Checkpoint, spec: EncoderSpec) -> None:
    body, config, head_width = checkpoint.model.base_model, checkpoint.model.config, spec.width // spec.heads
    packing = packed.Packing.of(g, spec, head_width)
    masks = packing.mask_rows() if spec.masked else None
    everywhere = packed.attention_bias(g)
    far = g("Greater", g("Abs", g("Unsqueeze", packed.distances(g), [1])), config.sliding_window)
    biases = {"full_attention": everywhere, "sliding_attention": g("Where", far, HIDDEN, everywhere)}
    rotary = {
        kind: _rotary_tables(g, kind, array(getattr(body.rotary_emb, f"{kind}_inv_freq")), spec)
        for kind in sorted(set(config.layer_types))
    }

    words = packed.look_up(
        g, "words", array(body.embeddings.tok_embeddings.weight), packing.pack("input_ids"), spec
    )
    x = packed.layer_norm(g, "embedding", words, NormWeights.of(body.embeddings.norm))
    final, states = NormWeights.of(body.final_norm), []
    for number, (layer, kind) in enumerate(zip(body.layers, config.layer_types, strict=True), 1):
        name = f"layer{number}"
        normed = (
            x if number == 1 else packed.layer_norm(g, f"{name}.input", x, NormWeights.of(layer.attn_norm))
        )
        query, key, value = packing.split(
            dense.per_token_scale(f"{name}.qkv", normed, LinearWeights.of(layer.attn.Wqkv))
        )
        query, key = _rotate(g, query, *rotary[kind]), _rotate(g, key, *rotary[kind])
        context = packing.merge(packed.attend(g, query, key, value, biases[kind], head_width**-0.5))
        x = g("Add", x, dense.per_token_scale(f"{name}.out", context, LinearWeights.of(layer.attn.Wo)))

        normed = packed.layer_norm(g, f"{name}.attended", x, NormWeights.of(layer.mlp_norm))
        up = dense.per_token_scale(f"{name}.up", normed, LinearWeights.of(layer.mlp.Wi))
        wide, gate = g.several(2, "Split", up, axis=1, num_outputs=2)
        x = g(
            "Add",
            x,
            dense.per_token_scale(
                f"{name}.down", g("Mul", g("Gelu", wide), gate), LinearWeights.of(layer.mlp.Wo)
            ),
        )
        if number in spec.layers:
            states.append(packed.layer_norm(g, "last", g("Gather", x, masks), final))

    if spec.masked:
        head, head_norm = checkpoint.transform
        packed.mask_outputs(
            g,
            states,
            packed.transform(g, states[-1], LinearWeights.of(head), NormWeights.of(head_norm)),
            spec,
        )
    else:
        packing.pooled_output(packed.layer_norm(g, "last", x, final))


def _rotary_tables(g: Graph, kind: str, frequencies: np.ndarray, spec: EncoderSpec) -> tuple[str, str]:
    """The rotary embedding's cosines and signed sines `[B, 1, L, d]` at each token's position."""
    angles = np.arange(spec.max_length, dtype=np.float32)[:, None] * frequencies
    # In float64, because the last bit of a float32 cosine depends on the CPU.
    cos, sin = (function(angles.astype(np.float64)).astype(np.float32) for function in (np.cos, np.sin))
    positions = g("Unsqueeze", "position_ids", [1])
    cosines = g.weight(f"{kind}.cosines", np.hstack([cos, cos]))
    sines = g.weight(f"{kind}.sines", np.hstack([-sin, sin]))
    return g("Gather", cosines, positions), g("Gather", sines, positions)


def _rotate(g: Graph, x: str, cosines: str, sines: str) -> str:
    first, second = g.several(2, "Split", x, axis=3, num_outputs=2)
    return g("Add", g("Mul", x, cosines), g("Mul", g("Concat", second, first, axis=3), sines))
