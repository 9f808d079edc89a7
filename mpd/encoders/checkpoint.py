"""A pretrained model in torch, loaded with transformers: for tuning, and to check a build against."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from mpd.encoders import generic
from mpd.encoders.config import architecture_of, read_config
from mpd.encoders.families import family_of
from mpd.encoders.pretrained import TASK_HEADS, ClassifierLayer, Pretrained, loading, pooler_of, spec_of
from mpd.encoders.sentence import SentenceSettings, read_settings, write_settings
from mpd.encoders.source import ModelSource
from mpd.encoders.tokenizer import SENTINEL, FullTokenizer
from mpd.encoders.weights import LinearWeights, Weights, as_float32
from mpd.errors import MPDError

_FEWEST_TOKENS = 10  # besides special ones; if the files are missing, transformers invents one or two

log = logging.getLogger("mpd")


@dataclass(frozen=True, kw_only=True)
class Checkpoint(Pretrained):
    """Its `weights` are the model's own parameters, so they follow any tuning."""

    model: Any  # a transformers model in fp32; only its body, if it is a sentence model
    original_tokenizer: Any  # transformers' own

    def words(self) -> np.ndarray:
        return as_float32(self.model.get_input_embeddings().weight)

    def output_layer(self) -> tuple[np.ndarray, np.ndarray]:
        """A matrix that is narrower than the model, as ALBERT's is, is padded with zeros."""
        layer = _linear(self.model.get_output_embeddings())
        narrower = self.spec.width - layer.weight.shape[1]
        return np.pad(layer.weight, ((0, 0), (0, narrower))) if narrower else layer.weight, layer.bias

    def save(self, folder: Path) -> None:
        """Write a folder that `load_checkpoint` can read."""
        self.model.save_pretrained(folder)
        self.original_tokenizer.save_pretrained(folder)
        if self.sentence:
            settings = replace(self.sentence, max_length=self.spec.max_length)
            write_settings(settings, self.config.hidden_size, folder)


def load_checkpoint(source: ModelSource, pooled: bool = False) -> Checkpoint:
    """Load a model in fp32. It counts as a sentence model if it has pooling settings or no LM head.

    `pooled` loads any model as a sentence model, for fine-tuning. Its vector is then not
    normalised, and it reads as many tokens as it has positions.
    """
    with quietly(), loading(source):
        config = _config(source)
        family = family_of(architecture_of(config.to_dict()))
        original = source.from_pretrained(transformers.AutoTokenizer)
        _check_tokenizer(source.name, original)
        auto = _auto_class(config, source.with_head)
        # The other kinds of attention choose their masks by the batch, which a trace would fix.
        options = {} if family.graph else {"attn_implementation": "eager"}
        model, loaded = source.from_pretrained(auto, dtype="float32", output_loading_info=True, **options)
        missing = _check_weights(source, model.eval(), loaded["missing_keys"])
        if not family.graph:
            model.config.use_cache = False
        if source.with_head:
            return _with_head(model, original, source)

        has_lm_head = auto in (transformers.AutoModelForMaskedLM, transformers.AutoModelForSeq2SeqLM)
        if has_lm_head and not family.graph:
            has_lm_head = original.mask_token and generic.has_plain_lm_head(model, _probe(original))
        sentence = read_settings(source, has_lm_head and not missing)
        if family.encoder_decoder and (sentence or pooled):
            raise MPDError(f"{source.name} is a T5 model, which gives no sentence vector. Choose another.")
        if pooled:
            sentence = replace(sentence or SentenceSettings(), normalised=False, max_length=None)
        body = model.base_model if sentence else model
        checkpoint = describe(body, original, source.name, source.revision, sentence)
    dropped_head = any(key.partition(".")[0] in TASK_HEADS for key in loaded["unexpected_keys"])
    return replace(checkpoint, dropped_head=dropped_head, source=source)


def describe(
    model: Any, original: Any, name: str, revision: str, sentence: SentenceSettings | None
) -> Checkpoint:
    """Wrap a transformers model and its `original` tokenizer in a Checkpoint."""
    values = model.config.to_dict()
    family = family_of(architecture := architecture_of(values))
    config = read_config(values if family.graph else values | _shape(model, original))
    mask = original.convert_tokens_to_ids(SENTINEL) if family.encoder_decoder else original.mask_token_id
    tokenizer = FullTokenizer(original.backend_tokenizer, mask, original.unk_token_id)
    spec = spec_of(config, architecture, tokenizer, sentence, name, revision)
    if not family.graph:
        spec = replace(spec, reads_padding=generic.reads_padding(model.base_model, _probe(original)))
    return Checkpoint(
        config=config,
        weights=Weights(name, model.state_dict(keep_vars=True), family),
        spec=spec,
        tokenizer=tokenizer.plain(lower_case=bool(sentence and sentence.lower_case)),
        sentence=sentence,
        model=model,
        original_tokenizer=original,
    )


def _config(source: ModelSource) -> Any:
    values = source.read_json("config.json")
    if "auto_map" in values and values.get("model_type") not in transformers.CONFIG_MAPPING:
        raise MPDError(f"{source.name} needs code from its repository, which mpd never runs. Choose another.")
    if "auto_map" in values:
        log.warning(
            "%s comes with code, which mpd never runs. It is read as transformers' own %s.",
            source.name,
            values["model_type"],
        )
    return source.from_pretrained(transformers.AutoConfig)


def _auto_class(config: Any, with_head: bool) -> Any:
    if with_head:
        return transformers.AutoModelForSequenceClassification
    if family_of(architecture_of(config.to_dict())).encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder:
        return transformers.AutoModelForMaskedLM
    is_encoder = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING  # such as T5's half
    return transformers.AutoModelForTextEncoding if is_encoder else transformers.AutoModel


def _check_weights(source: ModelSource, model: Any, missing: Iterable[str]) -> list[str]:
    """Return the weights that its LM head lacks. Any other that is needed would be random, so is an error."""
    if model.main_input_name != "input_ids":
        raise MPDError(f"{source.name} is a {model.config.model_type} model, which does not read text.")
    has_head = model.base_model is not model and not source.with_head
    needed = [key for key in missing if source.with_head or "pooler" not in key.split(".")]
    if lost := [key for key in needed if not has_head or key.startswith(f"{model.base_model_prefix}.")]:
        raise MPDError(f"{source.name} has no weights for {min(lost)}. Choose a complete checkpoint.")
    return needed


def _probe(original: Any) -> torch.Tensor:
    """A short text's ids, `[1, L]`."""
    return torch.tensor([original("A short text.").input_ids])


def _shape(model: Any, original: Any) -> dict[str, int]:
    """The sizes of a model of no known family, whose config may name them in any way."""
    config, ids = model.config.get_text_config(), _probe(original)
    with torch.no_grad():
        width = generic.last_states(model.base_model, ids, torch.ones_like(ids)).shape[-1]
    positions = getattr(config, "max_position_embeddings", None) or 0
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if getattr(table, "padding_idx", None) is not None:  # as in RoBERTa, positions start after it
        positions -= table.padding_idx + 1  # type: ignore[union-attr]
    return {
        "hidden_size": width,
        "num_attention_heads": getattr(config, "num_attention_heads", 1),
        "num_hidden_layers": config.num_hidden_layers,
        "max_position_embeddings": positions if positions > 0 else 512,
    }


def _with_head(model: Any, original: Any, source: ModelSource) -> Checkpoint:
    body = describe(model, original, source.name, source.revision, SentenceSettings("first"))
    layer = generic.last_layer(model)
    if body.spec.family.graph:
        pooler = pooler_of(source.name, body.config, body.weights, body.spec.family)
        body = describe(model, original, source.name, source.revision, pooler)
    elif getattr(model.config, "pad_token_id", None) is None:  # a decoder then refuses batches
        model.config.pad_token_id = -1
    with torch.no_grad():
        pooled, logits = generic.classify(model, ids := _probe(original), torch.ones_like(ids))
        if not torch.allclose(layer(pooled), logits, atol=1e-4):
            raise MPDError(
                f"{source.name} is a {body.spec.architecture} classifier, whose head mpd can't read."
            )
    spec = replace(body.spec, width=layer.in_features, with_head=True)
    return replace(body, spec=spec, classifier=ClassifierLayer.of(_linear(layer), body.config), source=source)


def _linear(layer: Any) -> LinearWeights:
    weight = as_float32(layer.weight)
    return LinearWeights(
        weight, np.zeros(len(weight), "f") if layer.bias is None else as_float32(layer.bias), ""
    )


@contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers' logging."""
    reports = transformers.utils.logging
    verbosity = reports.get_verbosity()
    reports.set_verbosity_error()
    reports.disable_progress_bar()
    try:
        yield
    finally:
        reports.set_verbosity(verbosity)


def _check_tokenizer(name: str, original: Any) -> None:
    if not hasattr(original, "backend_tokenizer"):
        raise MPDError(
            f"{name} has a slow tokenizer, {type(original).__name__}, which only transformers can run. "
            "Choose a model that has a tokenizer.json."
        )
    if len(original) - len(original.all_special_ids) < _FEWEST_TOKENS:
        raise MPDError(
            f"{name} has no tokenizer. Save one beside the model: tokenizer.save_pretrained(FOLDER)"
        )
