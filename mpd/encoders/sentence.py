"""Reads and writes the settings files of sentence-transformers. An unsupported setting is an error."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpd.encoders.source import FetchError, ModelSource
from mpd.errors import MPDError

_MODULES, _TRANSFORMER, _MODEL = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
_FOLDERS = {
    "Transformer": "",
    "Pooling": "1_Pooling",
    "Normalize": "2_Normalize",
}  # the modules that mpd runs
_POOLINGS = {"mean": "mean", "mean_tokens": "mean", "cls": "first", "cls_token": "first"}  # new names and old
_FLAG = "pooling_mode_"

log = logging.getLogger("mpd")


@dataclass(frozen=True)
class SentenceSettings:
    pooling: str = "mean"  # or "first"
    normalised: bool = False  # the vector is scaled to unit length
    lower_case: bool = False
    max_length: int | None = None
    prompt: str = ""  # is prepended to every text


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
    folders = {module["type"].rpartition(".")[2]: module["path"] for module in modules or []}
    if others := [kind for kind in folders if kind not in _FOLDERS]:
        raise refusal(source.name, f"a {others[0]} module")
    pooling_file = f"{folders.get('Pooling', _FOLDERS['Pooling'])}/config.json"
    pooling = source.read_json(pooling_file)
    if pooling is None:
        if modules:
            raise MPDError(f"{source.name} lacks {pooling_file}, which says how it pools. Copy it again.")
        if has_lm_head:
            return None
        log.warning("%s has no LM head and is no sentence model, so its states are averaged.", source.name)
        return SentenceSettings()

    transformer, model = source.read_json(_TRANSFORMER) or {}, source.read_json(_MODEL) or {}
    prompt = (model.get("prompts") or {}).get(model.get("default_prompt_name")) or ""
    if prompt and not pooling.get("include_prompt", True):
        raise refusal(source.name, "include_prompt = false")
    if model.get("truncate_dim"):
        raise refusal(source.name, f"truncate_dim = {model['truncate_dim']}")
    tokenizer = source.read_json("tokenizer_config.json") or {}  # where newer versions keep the length
    return SentenceSettings(
        pooling=_pooling(source.name, pooling),
        normalised="Normalize" in folders,
        lower_case=bool(transformer.get("do_lower_case")),
        max_length=transformer.get("max_seq_length") or tokenizer.get("model_max_length"),
        prompt=prompt,
    )


def _pooling(name: str, config: dict[str, Any]) -> str:
    flagged = [key.removeprefix(_FLAG) for key, value in config.items() if key.startswith(_FLAG) and value]
    modes = config.get("pooling_mode") or flagged or "mean"
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in _POOLINGS:
        raise refusal(name, f"{mode} pooling")
    return _POOLINGS[mode]


def write_settings(settings: SentenceSettings, width: int, folder: Path) -> None:
    """Write the settings in the older format, which every version of sentence-transformers reads."""
    modules = list(_FOLDERS.items())[: 2 + settings.normalised]
    files: dict[str, Any] = {
        _MODULES: [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(modules)
        ],
        f"{_FOLDERS['Pooling']}/config.json": {
            "word_embedding_dimension": width,
            f"{_FLAG}cls_token": settings.pooling == "first",
            f"{_FLAG}mean_tokens": settings.pooling == "mean",
        },
        _TRANSFORMER: {"max_seq_length": settings.max_length, "do_lower_case": settings.lower_case},
        _MODEL: {
            "prompts": {"text": settings.prompt},
            "default_prompt_name": "text" if settings.prompt else None,
        },
    }
    (folder / _FOLDERS["Pooling"]).mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")
