"""A pretrained model in torch, loaded with transformers: for tuning, and to check a build against."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers

from mpd.encoders.config import architecture_of, read_config
from mpd.encoders.families import FAMILIES, family_of
from mpd.encoders.pretrained import TASK_HEADS, ClassifierLayer, Pretrained, loading, pooler_of, spec_of
from mpd.encoders.sentence import SentenceSettings, read_settings, refusal, write_settings
from mpd.encoders.source import ModelSource
from mpd.encoders.tokenizer import SENTINEL, FullTokenizer
from mpd.encoders.weights import Weights
from mpd.errors import MPDError

_FEWEST_TOKENS = 10  # besides special ones; if the files are missing, transformers invents one or two


@dataclass(frozen=True, kw_only=True)
class Checkpoint(Pretrained):
    """Its `weights` are the model's own parameters, so they follow any tuning."""

    model: Any  # a transformers model in fp32; only its body, if it is a sentence model
    original_tokenizer: Any  # transformers' own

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
    with _quietly(), loading(source):
        config = source.from_pretrained(transformers.AutoConfig)
        family = family_of(architecture := architecture_of(config.to_dict()))
        if not family.graph:
            known = ", ".join(name for name, family in FAMILIES.items() if family.graph)
            raise MPDError(f"{source.name} is a {architecture} model. mpd runs these: {known}.")
        original = source.from_pretrained(transformers.AutoTokenizer)
        _check_tokenizer(source.name, original)
        seq2seq = family.encoder_decoder
        auto = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForMaskedLM
        auto = transformers.AutoModelForSequenceClassification if source.with_head else auto
        model, loaded = source.from_pretrained(auto, dtype="float32", output_loading_info=True)
        missing = sorted(loaded["missing_keys"])
        sentence = None if source.with_head else read_settings(source, has_lm_head=not missing)
    if sentence and seq2seq:
        raise refusal(source.name, "a T5 encoder")
    whole = seq2seq or source.with_head
    if lost := [key for key in missing if whole or key.startswith(f"{model.base_model_prefix}.")]:
        raise MPDError(f"{source.name} has no weights for {lost[0]}. Choose a complete checkpoint.")
    if source.with_head:
        return _with_head(model.eval(), original, source)
    if pooled:
        if seq2seq:
            raise MPDError(f"{source.name} is a T5 model, which gives no sentence vector. Choose another.")
        sentence = replace(sentence or SentenceSettings(), normalised=False, max_length=None)
    checkpoint = describe(
        (model.base_model if sentence else model).eval(), original, source.name, source.revision, sentence
    )
    dropped_head = any(key.partition(".")[0] in TASK_HEADS for key in loaded["unexpected_keys"])
    return replace(checkpoint, dropped_head=dropped_head, source=source)


def describe(
    model: Any, original: Any, name: str, revision: str, sentence: SentenceSettings | None
) -> Checkpoint:
    """Wrap a transformers model and its `original` tokenizer in a Checkpoint."""
    values = model.config.to_dict()
    config, family = read_config(values), family_of(architecture := architecture_of(values))
    mask = original.convert_tokens_to_ids(SENTINEL) if family.encoder_decoder else original.mask_token_id
    tokenizer = FullTokenizer(original.backend_tokenizer, mask, original.unk_token_id)
    return Checkpoint(
        config=config,
        weights=Weights(name, model.state_dict(keep_vars=True), family),
        spec=spec_of(config, architecture, tokenizer, sentence, name, revision),
        tokenizer=tokenizer.plain(lower_case=bool(sentence and sentence.lower_case)),
        sentence=sentence,
        model=model,
        original_tokenizer=original,
    )


def _with_head(model: Any, original: Any, source: ModelSource) -> Checkpoint:
    body = describe(model, original, source.name, source.revision, SentenceSettings())
    family = body.spec.family
    pooler = pooler_of(source.name, body.config, body.weights, family)
    whole = describe(model, original, source.name, source.revision, pooler)
    classifier = ClassifierLayer.of(body.weights.linear(family.classifier), body.config)
    return replace(whole, spec=replace(whole.spec, with_head=True), classifier=classifier, source=source)


@contextmanager
def _quietly() -> Iterator[None]:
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
