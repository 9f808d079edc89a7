"""A model's config.json, as transformers reads it, for the families that mpd builds by hand."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from mpd.encoders.families import FAMILIES

T5_ACTIVATIONS = "relu", "gelu", "gelu_new"

_ALIASES = {
    "hidden_size": ("dim", "d_model"),
    "num_attention_heads": ("n_heads", "num_heads"),
    "num_hidden_layers": ("n_layers", "num_layers"),
    "layer_norm_eps": ("norm_eps", "layer_norm_epsilon"),
}
_SIZES = {"hidden_size", "num_attention_heads", "num_hidden_layers", "max_position_embeddings"}
# The only values that the hand-written graphs compute.
_FIXED = {
    **dict.fromkeys(("hidden_act", "activation", "hidden_activation", "classifier_activation"), "gelu"),
    "position_embedding_type": "absolute",
    "is_decoder": False,
    "rope_scaling": None,
    "quantization_config": None,
}


def architecture_of(values: Mapping[str, Any]) -> str:
    """The `model_type`, marked as a variant if the family's graph would not compute this model."""
    kind = values["model_type"]
    if kind not in FAMILIES:
        return kind
    usual = all(values.get(key, value) == value for key, value in _FIXED.items())
    rotary = (values.get("rope_parameters") or {}).values()
    usual &= all(one.get("rope_type", "default") == "default" for one in rotary)
    if kind == "t5":
        usual &= (values.get("dense_act_fn") or _t5(values)["dense_act_fn"]) in T5_ACTIVATIONS
        usual &= "T5EncoderModel" not in (values.get("architectures") or ())
    return kind if usual else f"{kind} variant"


def read_config(values: Mapping[str, Any]) -> SimpleNamespace:
    """The settings under BERT's names, with transformers' defaults for those that older files lack."""
    given = {key: value for key, value in values.items() if value is not None}
    given |= {name: given[alias] for name, others in _ALIASES.items() for alias in others if alias in given}
    for name in _SIZES & given.keys():
        if not isinstance(given[name], int) or given[name] < 1:
            raise ValueError(f"in its config.json, {name} is {given[name]!r}, not a positive whole number.")
    defaults = {"layer_norm_eps": 1e-12, "pad_token_id": 1, "tie_word_embeddings": True}
    if values["model_type"] == "t5":
        defaults |= _t5(given)
    elif values["model_type"] == "modernbert":
        defaults |= _modernbert(given)
    return SimpleNamespace(**defaults | given)


def _t5(given: Mapping[str, Any]) -> dict[str, Any]:
    feed_forward = given.get("feed_forward_proj", "relu")
    return {
        "layer_norm_eps": 1e-6,
        "max_position_embeddings": 512,
        "num_decoder_layers": given.get("num_layers"),
        "decoder_start_token_id": 0,
        "relative_attention_max_distance": 128,
        "dense_act_fn": "gelu_new" if feed_forward == "gated-gelu" else feed_forward.removeprefix("gated-"),
        "is_gated_act": feed_forward.startswith("gated-"),
        "scale_decoder_outputs": given.get("tie_word_embeddings", True),
    }


def _modernbert(given: Mapping[str, Any]) -> dict[str, Any]:
    period, rotary = given.get("global_attn_every_n_layers", 3), given.get("rope_parameters", {})
    older = {
        "full_attention": given.get("global_rope_theta", 160_000.0),
        "sliding_attention": given.get("local_rope_theta", 10_000.0),
    }
    return {
        "layer_norm_eps": 1e-5,
        "sliding_window": given.get("local_attention", 128) // 2,
        "layer_types": [
            "sliding_attention" if index % period else "full_attention"
            for index in range(given["num_hidden_layers"])
        ],
        "rope_thetas": {kind: rotary.get(kind, {}).get("rope_theta", theta) for kind, theta in older.items()},
    }
