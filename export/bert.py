"""The BERT family (BERT, DistilBERT, RoBERTa, XLM-R, MPNet): its weights, and its graph for a CPU."""

from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from mpd.encoders import EncoderSpec
from mpd.encoders.checkpoint import Checkpoint
from mpd.export import packed
from mpd.export.graph import Graph
from mpd.export.layers import Linear, Norm, array

# Query, key, value, attention's output, its norm, up, down, and the last norm.
_FEED = "intermediate.dense output.dense output.LayerNorm"
_NAMES = {
    "distilbert": "attention.q_lin attention.k_lin attention.v_lin attention.out_lin sa_layer_norm "
    "ffn.lin1 ffn.lin2 output_layer_norm",
    "mpnet": "attention.attn.q attention.attn.k attention.attn.v attention.attn.o "
    f"attention.LayerNorm {_FEED}",
    "bert": "attention.self.query attention.self.key attention.self.value attention.output.dense "
    f"attention.output.LayerNorm {_FEED}",
}
_MPNET_MAX_DISTANCE = 128  # all distances past this share a bias


@dataclass(frozen=True)
class Layer:
    qkv: Linear
    out: Linear
    attention_norm: Norm
    up: Linear
    down: Linear
    norm: Norm


@dataclass(frozen=True)
class Bert:
    words: np.ndarray
    positions: np.ndarray  # from position 0, with the first segment's embedding added
    norm: Norm
    layers: list[Layer]
    relative_bias: np.ndarray | None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Bert":
        body, kind = checkpoint.model.base_model, checkpoint.spec.architecture
        embeddings, stack = body.embeddings, body.transformer if kind == "distilbert" else body.encoder
        positions = array(embeddings.position_embeddings.weight)[checkpoint.first_position :]
        if hasattr(embeddings, "token_type_embeddings"):
            positions = positions + array(embeddings.token_type_embeddings.weight)[0]
        relative = None
        if kind == "mpnet":
            buckets = stack.relative_position_bucket(
                torch.arange(-_MPNET_MAX_DISTANCE, _MPNET_MAX_DISTANCE + 1)
            )
            relative = array(stack.relative_attention_bias(buckets))
        modules = attrgetter(*_NAMES.get(kind, _NAMES["bert"]).split())
        layers = [_layer(*modules(layer)) for layer in stack.layer]
        return cls(
            array(embeddings.word_embeddings.weight),
            positions,
            Norm.of(embeddings.LayerNorm),
            layers,
            relative,
        )

    def attention_bias(self, g: Graph) -> str:
        bias = packed.attention_bias(g)
        return (
            bias
            if self.relative_bias is None
            else g("Add", bias, packed.relative_bias(g, self.relative_bias))
        )


def _layer(query: Any, key: Any, value: Any, out: Any, first: Any, up: Any, down: Any, last: Any) -> Layer:
    qkv = Linear.of(query, key, value)
    return Layer(qkv, Linear.of(out), Norm.of(first), Linear.of(up), Linear.of(down), Norm.of(last))


def build(g: Graph, dense: packed.Dense, checkpoint: Checkpoint, spec: EncoderSpec) -> None:
    """Add the model to `g`. Each norm runs twice, for the residual and scaled for int8, which is fastest."""
    bert, head_width = Bert.of(checkpoint), spec.width // spec.heads
    packing = packed.Packing.of(g, spec, head_width)
    bias, masks = bert.attention_bias(g), packing.mask_rows() if spec.masked else None
    words = packed.look_up(g, "words", bert.words, packing.pack("input_ids"), spec)
    x = g("Add", words, g("Gather", g.weight("positions", bert.positions), packing.pack("position_ids")))
    norm, states = bert.norm, []  # `x` is always before its norm

    for number, layer in enumerate(bert.layers, 1):
        name, last = f"layer{number}", number == spec.depth
        to_qkv, to_out, to_up = dense.entry(layer.qkv), dense.entry(layer.out), dense.entry(layer.up)
        entering = packed.layer_norm(g, f"{name}.qkv.entry", x, norm.then(to_qkv))
        # Attention averages the values, so scaling them scales its output.
        qkv = layer.qkv.then(to_out, start=2 * spec.width)
        query, key, value = packing.split(dense.bounded(f"{name}.qkv", entering, qkv, to_qkv))
        context = packing.merge(
            packed.attend(g, query, key, value, bias, head_width**-0.5), masks if last else None
        )
        if last and masks:
            x = g("Gather", x, masks)
        residual = packed.layer_norm(g, f"{name}.input", x, norm)
        x, norm = (
            g("Add", dense.bounded(f"{name}.out", context, layer.out, to_out), residual),
            layer.attention_norm,
        )

        entering = packed.layer_norm(g, f"{name}.up.entry", x, norm.then(to_up))
        wide = g("Gelu", dense.bounded(f"{name}.up", entering, layer.up, to_up))
        down, down_bias = dense.after_gelu(f"{name}.down", wide, layer.down)
        residual = packed.layer_norm(g, f"{name}.attended", x, replace(norm, bias=norm.bias + down_bias))
        x, norm = g("Add", down, residual), layer.norm
        if number in spec.layers:
            states.append(packed.layer_norm(g, f"{name}.state", x if last else g("Gather", x, masks), norm))

    if spec.masked:
        head, head_norm = checkpoint.transform
        packed.mask_outputs(
            g, states, packed.transform(g, states[-1], Linear.of(head), Norm.of(head_norm)), spec
        )
    else:
        packing.pooled_output(packed.layer_norm(g, "last", x, norm))
