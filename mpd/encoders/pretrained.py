"""A pretrained model as arrays, read straight from its safetensors. This needs no torch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from mpd.encoders import EncoderSpec
from mpd.encoders.config import architecture_of, read_config
from mpd.encoders.families import FAMILIES, Family, family_of
from mpd.encoders.sentence import DenseLayer, SentenceSettings, read_settings
from mpd.encoders.source import ModelSource
from mpd.encoders.tokenizer import FullTokenizer, read_tokenizer
from mpd.encoders.weights import LinearWeights, NormWeights, Weights, read_tensors
from mpd.errors import MPDError

MAX_LENGTH = 2048  # attention holds every pair of tokens, so longer texts are read in windows
# What transformers calls the head of a model that was fine-tuned to classify, tag or answer questions.
TASK_HEADS = "classifier", "classification_head", "qa_outputs", "score"


class NeedsTransformersError(MPDError):
    """Only transformers can read this model. The message says why."""


@dataclass(frozen=True)
class ClassifierLayer:
    """The last layer of a `...ForSequenceClassification` model. Its input is the encoder's `pooled`."""

    weight: np.ndarray  # [C, H]
    bias: np.ndarray  # [C]
    labels: list[str]  # in the order of the rows
    problem_type: str | None  # as the config has it

    @classmethod
    def of(cls, linear: LinearWeights, config: SimpleNamespace) -> "ClassifierLayer":
        names = {int(index): str(name) for index, name in getattr(config, "id2label", {}).items()}
        labels = [names.get(index, f"LABEL_{index}") for index in range(len(linear.bias))]
        return cls(np.array(linear.weight), linear.bias, labels, getattr(config, "problem_type", None))


@dataclass(frozen=True, kw_only=True)
class Pretrained:
    config: SimpleNamespace
    weights: Weights
    tokenizer: Tokenizer
    spec: EncoderSpec
    sentence: SentenceSettings | None = None
    classifier: ClassifierLayer | None = None  # if the source was asked for `with_head`
    dropped_head: bool = False  # its files hold a trained head for some task, which is not used
    source: ModelSource | None = None

    @property
    def first_position(self) -> int:
        return self.spec.family.first_position(self.config)

    @property
    def output_scale(self) -> float:
        """The factor by which T5 scales its last state when its input and output embeddings are tied."""
        return self.config.hidden_size**-0.5 if self.config.scale_decoder_outputs else 1

    @property
    def dense_layers(self) -> tuple[DenseLayer, ...]:
        """The layers that follow the pooling."""
        return self.sentence.dense if self.sentence else ()

    def words(self) -> np.ndarray:
        """The embedding table, `[V, H]`."""
        family = self.spec.family
        return self.weights.first(*family.words, family.output)

    def transform(self) -> tuple[LinearWeights, NormWeights]:
        """The LM head's dense layer and norm."""
        assert self.spec.family.transform
        dense, norm = self.spec.family.transform
        return self.weights.linear(dense), self.weights.norm(norm, self.config.layer_norm_eps)

    def output_layer(self) -> tuple[np.ndarray, np.ndarray]:
        """The LM head's weights `[V, H]` and biases `[V]`."""
        family, weights = self.spec.family, self.weights
        rows = weights.first(family.output, *family.words)
        has_bias = any(path in weights.paths for path in family.output_biases)
        return rows, weights.first(*family.output_biases) if has_bias else np.zeros(len(rows), np.float32)


def read_pretrained(source: ModelSource) -> Pretrained:
    """Read a model of a hand-written family. With pooling settings, or no LM head, it is a sentence model."""
    with loading(source):
        values = source.read_json("config.json")
        if "model_type" not in values:
            raise MPDError(f"{source.name} is no transformers model: its config.json has no model_type.")
        architecture = architecture_of(values)
        if architecture not in FAMILIES or not (family := FAMILIES[architecture]).graph:
            raise NeedsTransformersError(f"{source.name} is a {architecture} model, which torch must export.")
        config, tokenizer = read_config(values), read_tokenizer(source, architecture)
        if tokenizer is None:
            raise NeedsTransformersError(f"{source.name} has no complete tokenizer.json.")
        weights = Weights(source.name, _tensors(source), family)
        classifier = None
        if source.with_head:
            sentence: SentenceSettings | None = pooler_of(source.name, config, weights, family)
            classifier = ClassifierLayer.of(weights.linear(family.classifier), config)
        else:
            sentence = read_settings(source, _has_lm_head(config, weights, family))
        if sentence and family.encoder_decoder:
            raise MPDError(f"{source.name} has pooling settings, but its config is not a T5EncoderModel's.")
        spec = spec_of(config, architecture, tokenizer, sentence, source.name, source.revision)
        model = Pretrained(
            config=config,
            weights=weights,
            tokenizer=tokenizer.plain(lower_case=bool(sentence and sentence.lower_case)),
            spec=replace(spec, with_head=source.with_head),
            sentence=sentence,
            classifier=classifier,
            dropped_head=not classifier and any(p.partition(".")[0] in TASK_HEADS for p in weights.paths),
            source=source,
        )
        if model.words().shape[1] != config.hidden_size:
            raise MPDError(f"The weights of {source.name} are not as wide as its config.json says.")
        if not family.encoder_decoder and config.hidden_size % spec.heads:
            raise MPDError(f"The width of {source.name} can't be split among {spec.heads} attention heads.")
    return model


def pooler_of(name: str, config: SimpleNamespace, weights: Weights, family: Family) -> SentenceSettings:
    """What a `...ForSequenceClassification` model does between its body and its last layer."""
    if not family.pooler:
        raise MPDError(f"{name} is a {config.model_type} classifier, whose head mpd can't read.")
    path, activation, norm = family.pooler
    dense = DenseLayer(
        weights.linear(path), activation, weights.norm(norm, config.layer_norm_eps) if norm else None
    )
    averaged = norm and getattr(config, "classifier_pooling", "cls") == "mean"  # an option of ModernBERT's
    return SentenceSettings("mean" if averaged else "first", dense=(dense,))


def spec_of(
    config: SimpleNamespace,
    architecture: str,
    tokenizer: FullTokenizer,
    sentence: SentenceSettings | None,
    name: str,
    revision: str,
) -> EncoderSpec:
    family, special = family_of(architecture), tokenizer.special_tokens()
    depth = config.num_decoder_layers if family.encoder_decoder else config.num_hidden_layers
    spec = EncoderSpec(
        model=name,
        revision=revision,
        architecture=architecture,
        precision="fp32",
        width=config.hidden_size,
        heads=config.num_attention_heads,
        depth=depth,
        layers=sorted({max(1, round(depth * share / 6)) for share in (4, 5, 6)}),
        pooling=None,
        max_length=min(config.max_position_embeddings - family.first_position(config), MAX_LENGTH),
        shares_passes=family.shares_passes,
        special=special,
    )
    if not sentence:
        if special.mask is None:
            raise MPDError(f"The tokenizer of {name} has no mask token. Name it in tokenizer_config.json.")
        return spec
    width = spec.width
    for layer in sentence.dense:
        if layer.linear.weight.shape != (len(layer.linear.bias), width):
            raise MPDError(f"A Dense module of {name} does not fit the {width} values that it is given.")
        width = len(layer.linear.bias)
    return replace(
        spec,
        width=width,
        layers=[],
        pooling=sentence.pooling,
        max_length=min(spec.max_length, sentence.max_length or MAX_LENGTH),
        special=replace(special, mask=None),
        normalised=sentence.normalised,
        dense=[layer.activation for layer in sentence.dense],
        text_prefix=sentence.text_prefix,
        prompts=dict(sentence.prompts),
    )


@contextmanager
def loading(source: ModelSource) -> Iterator[None]:
    """Turn a failure to load into a one-line error."""
    try:
        yield
    except NeedsTransformersError:
        raise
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


def _tensors(source: ModelSource) -> Mapping[str, Any]:
    if path := source.file("model.safetensors", optional=True):
        return read_tensors(path)
    if not (index := source.read_json("model.safetensors.index.json", optional=True)):
        raise NeedsTransformersError(f"{source.name} has no model.safetensors.")
    tensors: dict[str, Any] = {}
    for shard in sorted(set(index["weight_map"].values())):
        if Path(shard).name != shard or not (path := source.file(shard)):
            raise MPDError(f"{source.name} lacks {shard!r}, a part of its weights. Copy it again.")
        tensors |= read_tensors(path)
    return tensors


def _has_lm_head(config: SimpleNamespace, weights: Weights, family: Family) -> bool:
    if not family.transform:
        return True
    has_output = config.tie_word_embeddings or family.output in weights.paths
    return has_output and all(f"{path}.weight" in weights.paths for path in family.transform)
