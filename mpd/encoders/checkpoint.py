"""A pretrained model from the Hugging Face hub or a folder, loaded with transformers."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer

from mpd.encoders import EncoderSpec
from mpd.encoders.families import FAMILIES, family_of
from mpd.encoders.sentence import SentenceSettings, read_settings, refusal, write_settings
from mpd.encoders.source import ModelSource
from mpd.errors import MPDError
from mpd.prompts.layout import SpecialTokens

# What transformers calls the head of a model that was fine-tuned to classify, tag or answer questions.
_TASK_HEADS = "classifier", "classification_head", "qa_outputs"
MAX_LENGTH = 2048  # attention holds every pair of tokens, so longer texts are read in windows
_FEWEST_TOKENS = 10  # besides special ones; if the files are missing, transformers invents one or two


@dataclass(frozen=True)
class Checkpoint:
    model: Any  # a transformers model in fp32, with its LM head unless it is a sentence model
    tokenizer: Tokenizer
    spec: EncoderSpec
    original_tokenizer: Any  # transformers' own
    sentence: SentenceSettings | None = None
    dropped_head: bool = False  # its files held a trained classification head, which `model` lacks

    def save(self, folder: Path) -> None:
        """Write a folder that `load_checkpoint` can read."""
        self.model.save_pretrained(folder)
        self.original_tokenizer.save_pretrained(folder)
        if self.sentence:
            write_settings(replace(self.sentence, max_length=self.spec.max_length), self.spec.width, folder)

    @property
    def first_position(self) -> int:
        return self.spec.family.first_position(self.model.config)

    @property
    def transform(self) -> tuple[Any, Any]:
        """The LM head's dense layer and norm."""
        assert self.spec.family.transform
        dense, norm = attrgetter(*self.spec.family.transform)(self.model)
        return dense, norm

    @property
    def output_scale(self) -> float:
        """The factor by which T5 scales its last state when its input and output embeddings are tied."""
        config = self.model.config
        return (
            config.d_model**-0.5
            if getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)
            else 1
        )


def load_checkpoint(source: ModelSource, pooled: bool = False) -> Checkpoint:
    """Load a model in fp32. It counts as a sentence model if it has pooling settings or no LM head.

    `pooled` loads any model as a sentence model, for fine-tuning. Its vector is then not
    normalised, and it reads as many tokens as it has positions.
    """
    with _loading(source):
        config = source.from_pretrained(transformers.AutoConfig)
        _check_architecture(source.name, config)
        original = source.from_pretrained(transformers.AutoTokenizer)
        _check_tokenizer(source.name, original)
        seq2seq = family_of(config.model_type).encoder_decoder
        auto = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForMaskedLM
        model, loaded = source.from_pretrained(auto, dtype="float32", output_loading_info=True)
        missing = sorted(loaded["missing_keys"])
        sentence = read_settings(source, has_lm_head=not missing)
    if sentence and seq2seq:
        raise refusal(source.name, "a T5 encoder")
    if body := [key for key in missing if seq2seq or key.startswith(f"{model.base_model_prefix}.")]:
        raise MPDError(f"{source.name} has no weights for {body[0]}. Choose a complete checkpoint.")
    if pooled:
        if seq2seq:
            raise MPDError(f"{source.name} is a T5 model, which gives no sentence vector. Choose another.")
        sentence = replace(sentence or SentenceSettings(), normalised=False, max_length=None)
    checkpoint = describe(
        (model.base_model if sentence else model).eval(), original, source.name, source.revision, sentence
    )
    dropped_head = any(key.partition(".")[0] in _TASK_HEADS for key in loaded["unexpected_keys"])
    return replace(checkpoint, dropped_head=dropped_head)


def describe(
    model: Any, original: Any, name: str, revision: str, sentence: SentenceSettings | None
) -> Checkpoint:
    """Wrap a transformers model and its `original` tokenizer in a Checkpoint."""
    config, family = model.config, family_of(model.config.model_type)
    seq2seq = family.encoder_decoder
    depth = config.num_decoder_layers if seq2seq else config.num_hidden_layers
    positions = 512 if seq2seq else config.max_position_embeddings - family.first_position(config)
    tokenizer = _plain_tokenizer(original, lower_case=bool(sentence and sentence.lower_case))
    special = _special_tokens(original, seq2seq)
    if sentence:
        special = replace(
            special, start=[*special.start, *_prompt_ids(name, sentence.prompt, tokenizer)], mask=None
        )
        positions = min(positions, sentence.max_length or positions)
    spec = EncoderSpec(
        model=name,
        revision=revision,
        architecture=config.model_type,
        precision="fp32",
        width=config.hidden_size,
        heads=config.num_attention_heads,
        depth=depth,
        layers=[] if sentence else sorted({max(1, round(depth * share / 6)) for share in (4, 5, 6)}),
        pooling=sentence.pooling if sentence else None,
        max_length=min(positions, MAX_LENGTH),
        shares_passes=family.shares_passes,
        special=special,
        normalised=bool(sentence and sentence.normalised),
    )
    return Checkpoint(model, tokenizer, spec, original, sentence)


def _prompt_ids(name: str, prompt: str, tokenizer: Tokenizer) -> list[int]:
    """Tokenise a sentence model's default prompt. One that changes how the text is tokenised is refused."""
    opening, word, both = (tokenizer.encode(text).ids for text in (prompt, "a", f"{prompt}a"))
    if opening + word != both:
        raise refusal(name, f"the default prompt {prompt!r}")
    return opening


def _check_architecture(name: str, config: Any) -> None:
    if not family_of(config.model_type).graph:
        known = ", ".join(architecture for architecture, family in FAMILIES.items() if family.graph)
        raise MPDError(f"{name} is a {config.model_type} model. mpd runs these: {known}.")
    for key in ("hidden_act", "activation", "hidden_activation", "classifier_activation"):
        if getattr(config, key, "gelu") != "gelu":
            raise MPDError(f"{name} has {key} = {getattr(config, key)}, and mpd runs only gelu there.")


@contextmanager
def _loading(source: ModelSource) -> Iterator[None]:
    """Silence transformers' logging, and turn a failure to load into a one-line error."""
    reports = transformers.utils.logging
    verbosity = reports.get_verbosity()
    reports.set_verbosity_error()
    reports.disable_progress_bar()
    try:
        yield
    except Exception as error:  # the readers of weights and tokenizers raise many types, and bare Exception
        if pointers := source.lfs_pointers():
            raise MPDError(
                f"{source.name} has Git LFS pointers in place of {', '.join(pointers)}. "
                "There, run: git lfs pull"
            ) from error
        if isinstance(error, MPDError):
            raise
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        copy = "the cached copy of " if source.snapshot else ""
        raise MPDError(f"Can't load {copy}the model {source.name}: {reason}") from error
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


def _special_tokens(original: Any, seq2seq: bool) -> SpecialTokens:
    original.backend_tokenizer.no_padding()  # sentence models' tokenizers are saved with padding on
    framed = original.backend_tokenizer.encode("a")
    inside = [index for index, added in enumerate(framed.special_tokens_mask) if not added]
    return SpecialTokens(
        start=framed.ids[: inside[0]],
        end=framed.ids[inside[-1] + 1 :],
        mask=original.convert_tokens_to_ids("<extra_id_0>") if seq2seq else original.mask_token_id,
        unknown=original.unk_token_id,
    )


def _plain_tokenizer(original: Any, lower_case: bool) -> Tokenizer:
    """The same tokenizer with no special tokens, so that `<mask>` in a user's text is ordinary characters."""
    content = json.loads(original.backend_tokenizer.to_str())
    special = {token["id"] for token in content["added_tokens"] if token["special"]}
    content.update(post_processor=None, truncation=None, padding=None)
    if lower_case:
        steps = [{"type": "Lowercase"}, *filter(None, [content["normalizer"]])]
        content["normalizer"] = {"type": "Sequence", "normalizers": steps}
    if content["model"]["type"] == "Unigram":  # Unigram would still match them in its vocabulary
        for index, piece in enumerate(content["model"]["vocab"]):
            if index in special:
                piece[0] = f" unused {index}"
    # Added tokens are numbered in order, so the special ones stay, under names that no text contains.
    known = content["model"]["vocab"]
    content["added_tokens"] = [
        {**token, "content": f"\0unused {token['id']}\0"} if token["special"] else token
        for token in content["added_tokens"]
        if not (token["special"] and token["id"] < len(known))
    ]
    return Tokenizer.from_str(json.dumps(content))
