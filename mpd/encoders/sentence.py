"""Reads and writes the settings files of sentence-transformers. An unsupported setting is an error."""

import functools
import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.numpy import save_file

from mpd.encoders.families import Family
from mpd.encoders.source import FetchError, ModelSource
from mpd.encoders.weights import LinearWeights, NormWeights, Weights, read_tensors
from mpd.errors import MPDError, require

_MODULES, _TRANSFORMER, _MODEL = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
_ORDER = re.compile("Transformer Pooling( Dense)*( Normalize)?")  # of the modules that mpd runs
_POOLING_FOLDER, _FLAG = "1_Pooling", "pooling_mode_"
_FLAGS = {"mean": "mean_tokens", "first": "cls_token", "last": "lasttoken"}
_POOLINGS = {"mean": "mean", "cls": "first"} | {flag: pooling for pooling, flag in _FLAGS.items()}
_ACTIVATIONS = {
    "identity": "torch.nn.modules.linear.Identity",
    "tanh": "torch.nn.modules.activation.Tanh",
    "relu": "torch.nn.modules.activation.ReLU",
    "gelu": "torch.nn.modules.activation.GELU",
}
_DENSE_DEFAULTS = {
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
    "use_residual": False,
}
# What a model's card asks for before a text that is to be classified, where its files don't say so.
_KNOWN_PREFIXES = {
    r"(?<![a-z0-9])e5-(small|base|large)(?!.*instruct)": "query: ",
    r"nomic-embed-text|modernbert-embed": "classification: ",
}

log = logging.getLogger("mpd")


@dataclass(frozen=True)
class DenseLayer:
    linear: LinearWeights
    activation: str  # "identity", "tanh", "relu" or "gelu"
    norm: NormWeights | None = None  # only in a ModernBERT classifier


@dataclass(frozen=True)
class SentenceSettings:
    pooling: str = "mean"  # or "first" or "last"
    normalised: bool = False  # the vector is scaled to unit length
    lower_case: bool = False
    max_length: int | None = None
    text_prefix: str = ""  # goes before every text, unless the user sets another
    prompts: Mapping[str, str] = field(default_factory=dict)  # prefixes by name
    dense: tuple[DenseLayer, ...] = ()  # between the pooling and the normalisation


def refusal(name: str, setting: str) -> MPDError:
    return MPDError(
        f"{name} is a sentence model with {setting}, which mpd can't follow. "
        "Choose another, such as sentence-transformers/all-mpnet-base-v2."
    )


def read_settings(source: ModelSource, has_lm_head: bool) -> SentenceSettings | None:
    """Return the model's settings, or None for a masked model, which has an LM head and no settings files."""
    try:
        modules = source.read_json(_MODULES)
    except FetchError:
        if has_lm_head:
            return None  # so a masked model that was downloaded works offline
        raise
    kinds = [module["type"].rpartition(".")[2] for module in modules or []]
    if others := [kind for kind in kinds if kind not in ("Transformer", "Pooling", "Dense", "Normalize")]:
        raise refusal(source.name, f"a {others[0]} module")
    if kinds and not _ORDER.fullmatch(" ".join(kinds)):
        raise refusal(source.name, f"the modules {', '.join(kinds)}")
    folders = [module["path"] for module in modules or []]
    pooling_file = f"{folders[1] if folders else _POOLING_FOLDER}/config.json"
    pooling = source.read_json(pooling_file)
    if pooling is None:
        if modules:
            raise MPDError(f"{source.name} lacks {pooling_file}, which says how it pools. Copy it again.")
        if has_lm_head:
            return None
        _warn_of_averaging(source.name)
        return SentenceSettings(text_prefix=known_prefix(source.name))

    transformer, model = source.read_json(_TRANSFORMER) or {}, source.read_json(_MODEL) or {}
    prompts = {name: prompt for name, prompt in (model.get("prompts") or {}).items() if prompt}
    named = [model.get("default_prompt_name"), "classification", "Classification"]
    prefix = next((prompts[name] for name in named if name in prompts), known_prefix(source.name))
    mode = _pooling(source.name, pooling)
    if prefix and mode != "last" and not pooling.get("include_prompt", True):
        raise refusal(source.name, "include_prompt = false")
    if model.get("truncate_dim"):
        raise refusal(source.name, f"truncate_dim = {model['truncate_dim']}")
    tokenizer = source.read_json("tokenizer_config.json") or {}  # where newer versions keep the length
    return SentenceSettings(
        pooling=mode,
        normalised="Normalize" in kinds,
        lower_case=bool(transformer.get("do_lower_case")),
        max_length=transformer.get("max_seq_length") or tokenizer.get("model_max_length"),
        text_prefix=prefix,
        prompts=prompts,
        dense=tuple(_dense(source, folder) for folder in folders[2 : 2 + kinds.count("Dense")]),
    )


def known_prefix(model: str) -> str:
    """The prefix that a model of this name was trained with. Of a path, only the last part counts."""
    # A snapshot in the hub's cache is named after its commit, two folders below the model's name.
    name = Path(re.sub(r"[/\\]snapshots[/\\]\w+[/\\]?$", "", model)).name.lower().replace("_", "-")
    return next((prefix for pattern, prefix in _KNOWN_PREFIXES.items() if re.search(pattern, name)), "")


@functools.cache
def _warn_of_averaging(name: str) -> None:
    log.warning("%s is neither a masked model nor a sentence model, so its states are averaged.", name)


def _dense(source: ModelSource, folder: str) -> DenseLayer:
    if (config := source.read_json(f"{folder}/config.json")) is None:
        raise MPDError(f"{source.name} lacks {folder}/config.json. Copy it again.")
    for key, usual in _DENSE_DEFAULTS.items():
        if config.get(key) not in (usual, None):
            raise refusal(source.name, f"{key} = {config[key]} in a Dense module")
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if activation.lower() not in _ACTIVATIONS:
        raise refusal(source.name, f"the activation {activation} in a Dense module")
    if path := source.file(f"{folder}/model.safetensors", optional=True):
        tensors = read_tensors(path)
    elif path := source.file(f"{folder}/pytorch_model.bin"):
        require("train", "torch")
        import torch

        tensors = torch.load(path, "cpu", weights_only=True)
    else:
        raise MPDError(f"{source.name} lacks {folder}/model.safetensors. Copy it again.")
    weights = Weights(f"{source.name}/{folder}", tensors, Family(has_biases=config.get("bias", True)))
    return DenseLayer(weights.linear("linear"), activation.lower())


def _pooling(name: str, config: dict[str, Any]) -> str:
    flagged = [key.removeprefix(_FLAG) for key, value in config.items() if key.startswith(_FLAG) and value]
    modes = config.get("pooling_mode") or flagged or "mean"
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in _POOLINGS:
        raise refusal(name, f"{mode} pooling")
    return _POOLINGS[mode]


def write_settings(settings: SentenceSettings, width: int, folder: Path) -> None:
    """Write the settings in the older format, which every version of sentence-transformers reads."""
    kinds = ["Transformer", "Pooling", *["Dense"] * len(settings.dense), *["Normalize"] * settings.normalised]
    paths = ["", *(f"{index}_{kind}" for index, kind in enumerate(kinds) if index)]
    files: dict[str, Any] = {
        _MODULES: [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(zip(kinds, paths, strict=True))
        ],
        f"{_POOLING_FOLDER}/config.json": {
            "word_embedding_dimension": width,
            **{_FLAG + flag: settings.pooling == pooling for pooling, flag in _FLAGS.items()},
        },
        _TRANSFORMER: {"max_seq_length": settings.max_length, "do_lower_case": settings.lower_case},
        _MODEL: {
            "prompts": {**settings.prompts, "text": settings.text_prefix},
            "default_prompt_name": "text" if settings.text_prefix else None,
        },
    }
    (folder / _POOLING_FOLDER).mkdir()
    for path, layer in zip(paths[2:], settings.dense, strict=False):
        weight, bias = layer.linear.weight, layer.linear.bias
        (folder / path).mkdir()
        save_file({"linear.weight": weight, "linear.bias": bias}, folder / path / "model.safetensors")
        files[f"{path}/config.json"] = {
            "in_features": weight.shape[1],
            "out_features": weight.shape[0],
            "bias": True,
            "activation_function": _ACTIVATIONS[layer.activation],
        }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")
