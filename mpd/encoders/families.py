"""The registry of model families: what mpd can do with each, and where it keeps its layers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Family:
    """A family can do only what its entry says. Paths are those of its weights, without the `body`."""

    graph: str | None = None  # the module in `mpd.export` whose `build` makes its graph from a checkpoint
    gpu: bool = False  # that module has a `build_cuda` too, and both CUDA engines can run it
    shares_passes: bool = False  # it takes position ids and an attention bias, so templates can share a pass
    transform: tuple[str, str] | None = None  # the paths of its LM head's dense layer and norm
    first_position: Callable[[Any], int] = lambda config: 0  # the position id of a text's first token
    static: bool = False  # it is a table of token vectors, with no transformer
    encoder_decoder: bool = False  # its mask is a sentinel token, which a decoder fills in
    sliding_window: bool = False  # some layers attend only to nearby tokens
    final_norm: str | None = None  # the path of a norm that is applied after the last layer

    body: str = ""  # the prefix of the body's weights in a checkpoint that has a head
    has_biases: bool = False  # every dense layer and norm has one, so its absence is an error
    words: tuple[str, ...] = ("embeddings.word_embeddings.weight",)  # the paths that the embeddings may have
    output: str = ""  # the LM head's matrix, which a file lacks if it is tied to the embeddings
    output_biases: tuple[str, ...] = ()  # the paths that the LM head's bias may have
    # In a `...ForSequenceClassification` model: the dense layer, activation and norm after the pooling.
    pooler: tuple[str, str, str | None] | None = None
    classifier: str = "classifier"  # its last layer

    # For `mpd.export.bert`. The path of the layer stack; and in each layer, the paths of the
    # query, key and value, the attention's output and norm, and the feed-forward's two layers and norm.
    stack: str = ""
    layer_modules: str = ""


_FEED_FORWARD = "intermediate.dense output.dense output.LayerNorm"
_BERT = Family(
    graph="bert",
    gpu=True,
    shares_passes=True,
    transform=("cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm"),
    body="bert",
    has_biases=True,
    output="cls.predictions.decoder.weight",
    output_biases=("cls.predictions.decoder.bias", "cls.predictions.bias"),
    pooler=("pooler.dense", "tanh", None),
    stack="encoder",
    layer_modules="attention.self.query attention.self.key attention.self.value attention.output.dense "
    f"attention.output.LayerNorm {_FEED_FORWARD}",
)
_ROBERTA = replace(
    _BERT,
    transform=("lm_head.dense", "lm_head.layer_norm"),
    first_position=lambda config: config.pad_token_id + 1,
    body="roberta",
    output="lm_head.decoder.weight",
    output_biases=("lm_head.decoder.bias", "lm_head.bias"),
    pooler=("classifier.dense", "tanh", None),
    classifier="classifier.out_proj",
)

FAMILIES = {  # by transformers' model_type, which an encoder folder records as its architecture
    "bert": _BERT,
    "distilbert": replace(
        _BERT,
        transform=("vocab_transform", "vocab_layer_norm"),
        body="distilbert",
        output="vocab_projector.weight",
        output_biases=("vocab_projector.bias",),
        pooler=("pre_classifier", "relu", None),
        stack="transformer",
        layer_modules="attention.q_lin attention.k_lin attention.v_lin attention.out_lin sa_layer_norm "
        "ffn.lin1 ffn.lin2 output_layer_norm",
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "mpnet": replace(
        _ROBERTA,
        shares_passes=False,  # its relative attention bias ignores position ids
        first_position=lambda config: 2,
        body="mpnet",
        layer_modules="attention.attn.q attention.attn.k attention.attn.v attention.attn.o "
        f"attention.LayerNorm {_FEED_FORWARD}",
    ),
    "modernbert": Family(
        graph="modernbert",
        shares_passes=True,
        transform=("head.dense", "head.norm"),
        sliding_window=True,
        final_norm="final_norm",
        body="model",
        words=("embeddings.tok_embeddings.weight",),
        output="decoder.weight",
        output_biases=("decoder.bias",),
        pooler=("head.dense", "gelu", "head.norm"),
    ),
    "t5": Family(
        graph="t5",
        encoder_decoder=True,
        words=("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight"),
        output="lm_head.weight",
    ),
    "static": Family(static=True),  # `mpd.static` builds its graph, from no checkpoint
}


def family_of(architecture: str) -> Family:
    """An unknown architecture gets no abilities. torch's exporter makes its graph, which runs on a CPU."""
    return FAMILIES.get(architecture, Family())
