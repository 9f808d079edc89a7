"""The registry of model families: what mpd can do with each, and where it keeps its layers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Family:
    """A family can do only what its entry says. Paths are those of attributes of the transformers model."""

    graph: str | None = None  # the module in `mpd.export` whose `build` makes its graph from a checkpoint
    gpu: bool = False  # that module has a `build_cuda` too, and both CUDA engines can run it
    shares_passes: bool = False  # it takes position ids and an attention bias, so templates can share a pass
    transform: tuple[str, str] | None = None  # the paths of its LM head's dense layer and norm
    first_position: Callable[[Any], int] = lambda config: 0  # the position id of a text's first token
    static: bool = False  # it is a table of token vectors, with no transformer
    encoder_decoder: bool = False  # its mask is a sentinel token, which a decoder fills in
    sliding_window: bool = False  # some layers attend only to nearby tokens
    final_norm: str | None = None  # the path, in the body, of a norm that is applied after the last layer

    # For `mpd.export.bert`. The path, in the body, of the layer stack; and in each layer, the paths of the
    # query, key and value, the attention's output and norm, and the feed-forward's two layers and norm.
    stack: str = ""
    layer_modules: str = ""


_FEED_FORWARD = "intermediate.dense output.dense output.LayerNorm"
_BERT = Family(
    graph="bert",
    gpu=True,
    shares_passes=True,
    transform=("cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm"),
    stack="encoder",
    layer_modules="attention.self.query attention.self.key attention.self.value attention.output.dense "
    f"attention.output.LayerNorm {_FEED_FORWARD}",
)
_ROBERTA = replace(
    _BERT,
    transform=("lm_head.dense", "lm_head.layer_norm"),
    first_position=lambda config: config.pad_token_id + 1,
)

FAMILIES = {  # by transformers' model_type, which an encoder folder records as its architecture
    "bert": _BERT,
    "distilbert": replace(
        _BERT,
        transform=("vocab_transform", "vocab_layer_norm"),
        stack="transformer",
        layer_modules="attention.q_lin attention.k_lin attention.v_lin attention.out_lin sa_layer_norm "
        "ffn.lin1 ffn.lin2 output_layer_norm",
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "mpnet": replace(
        _ROBERTA,
        shares_passes=False,  # its relative attention bias ignores position ids
        first_position=lambda config: 2,
        layer_modules="attention.attn.q attention.attn.k attention.attn.v attention.attn.o "
        f"attention.LayerNorm {_FEED_FORWARD}",
    ),
    "modernbert": Family(
        graph="modernbert",
        shares_passes=True,
        transform=("head.dense", "head.norm"),
        sliding_window=True,
        final_norm="final_norm",
    ),
    "t5": Family(graph="t5", encoder_decoder=True),
    "static": Family(static=True),  # `mpd.static` builds its graph, from no checkpoint
}


def family_of(architecture: str) -> Family:
    """An unknown architecture gets no abilities. An encoder folder's graph still runs on the CPU."""
    return FAMILIES.get(architecture, Family())
