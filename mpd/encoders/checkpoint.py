"""A pretrained model from the Hugging Face hub or a folder, loaded with transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer

from mpd.encoders import EncoderSpec
from mpd.encoders.sentence import SentenceSettings, read_settings, refusal, write_settings
from mpd.encoders.source import ModelSource
from mpd.encoders.tokenizer import check_tokenizer, plain_tokenizer, special_tokens
from mpd.errors import MPDError

_ROBERTA_HEAD = "lm_head.dense", "lm_head.layer_norm"
# The architectures that mpd knows, and where each keeps the LM head's dense layer and norm.
TRANSFORMS = {
    "bert": ("cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm"),
    "distilbert": ("vocab_transform", "vocab_layer_norm"),
    "roberta": _ROBERTA_HEAD,
    "xlm-roberta": _ROBERTA_HEAD,
    "mpnet": _ROBERTA_HEAD,
    "modernbert": ("head.dense", "head.norm"),
    "t5": (),
}
# What transformers calls the head of a model that was fine-tuned to classify, tag or answer questions.
_TASK_HEADS = "classifier", "classification_head", "qa_outputs"
MAX_LENGTH = 2048  # attention holds every pair of tokens, so longer texts are read in windows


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
        return _first_position(self.model.config)

    @property
    def transform(self) -> tuple[Any, Any]:
        dense, norm = attrgetter(*TRANSFORMS[self.spec.architecture])(self.model)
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
        check_tokenizer(source.name, original)
        t5 = config.model_type == "t5"
        auto = transformers.AutoModelForSeq2SeqLM if t5 else transformers.AutoModelForMaskedLM
        model, loaded = source.from_pretrained(auto, dtype="float32", output_loading_info=True)
        missing = sorted(loaded["missing_keys"])
        sentence = read_settings(source, has_lm_head=not missing)
    if sentence and t5:
        raise refusal(source.name, "a T5 encoder")
    if body := [key for key in missing if t5 or key.startswith(f"{model.base_model_prefix}.")]:
        raise MPDError(f"{source.name} has no weights for {body[0]}. Choose a complete checkpoint.")
    if pooled:
        if t5:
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
    config = model.config
    t5 = config.model_type == "t5"
    depth = config.num_decoder_layers if t5 else config.num_hidden_layers
    positions = 512 if t5 else config.max_position_embeddings - _first_position(config)
    tokenizer = plain_tokenizer(original, lower_case=bool(sentence and sentence.lower_case))
    special = special_tokens(original, t5)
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
        shares_passes=config.model_type not in ("t5", "mpnet"),  # these two take no position ids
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


def _first_position(config: Any) -> int:
    if config.model_type == "mpnet":
        return 2
    return config.pad_token_id + 1 if config.model_type in ("roberta", "xlm-roberta") else 0


def _check_architecture(name: str, config: Any) -> None:
    if config.model_type not in TRANSFORMS:
        raise MPDError(f"{name} is a {config.model_type} model. mpd runs these: {', '.join(TRANSFORMS)}.")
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
