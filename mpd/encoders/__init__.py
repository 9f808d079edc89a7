"""The `Encoder` protocol, for a language model that turns prompts into features, and what encoders share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Protocol

import numpy as np
from tokenizers import Tokenizer

from mpd.dataset import Features
from mpd.encoders.families import Family, family_of
from mpd.prompts import PADDING, Prompts
from mpd.prompts.layout import SpecialTokens

_BLOCK = 8192  # rows of the LM head that are converted to float32 at once


@dataclass(frozen=True)
class EncoderSpec:
    """The description of an encoder, which its folder stores."""

    model: str
    revision: str
    architecture: str  # transformers' model_type
    precision: str
    width: int  # of the features, which a sentence model's last dense layer may set
    heads: int
    depth: int
    layers: Sequence[int]  # the layers whose mask states are output, from 1; empty for a sentence model
    pooling: str | None  # "mean", "first" or "last" for a sentence model
    max_length: int
    shares_passes: bool  # several templates can run in one forward pass
    special: SpecialTokens
    hash: str = ""  # of the built files
    normalised: bool = False  # a sentence model's vector is scaled to unit length
    dense: Sequence[str] = ()  # the activation of each dense layer that follows the pooling
    text_prefix: str = ""  # what a sentence model expects before each text; the encoder doesn't add it
    prompts: Mapping[str, str] = field(default_factory=dict)  # a sentence model's other prefixes, by name
    with_head: bool = False  # `pooled` is the input of the last layer of the model's own classifier
    reads_padding: bool = False  # padding changes its features, so a batch holds texts of one length

    @property
    def masked(self) -> bool:
        """Whether it is a masked language model, rather than a sentence model."""
        return self.pooling is None

    @property
    def static(self) -> bool:
        """Whether it is a static student's table of token vectors."""
        return self.family.static

    @property
    def family(self) -> Family:
        return family_of(self.architecture)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "EncoderSpec":
        """Other keys are ignored, and a field with a default may be absent, as in older folders."""
        known = {one.name: values[one.name] for one in fields(cls) if one.name in values}
        return cls(**{**known, "special": SpecialTokens(**values["special"])})


class Encoder(Protocol):
    spec: EncoderSpec
    device: str  # "cpu", "cuda" or "remote"
    token_budget: int  # tokens in one batch
    url: str | None  # of a remote encoder
    queries: int  # sequences that have been sent to a remote encoder

    @property
    def tokenizer(self) -> Tokenizer:
        """Adds no special tokens, and treats those written in a text as ordinary characters."""
        ...

    def encode(self, prompts: Prompts) -> Features:
        """Return float32 features in the prompts' order, for any number of rows. Thread-safe."""
        ...

    def word_rows(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The LM head's rows `[N, H]` and biases `[N]` for these tokens."""
        ...

    def neighbours(self, ids: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Ids and cosines `[N, count]` of the nearest rows of the LM head, nearest first, itself included."""
        ...


class LMHead:
    """Implements `word_rows` and `neighbours` for an encoder that holds its own output matrix."""

    def output_layer(self) -> tuple[np.ndarray, np.ndarray]:
        """The LM head's weights `[V, H]` and biases `[V]`."""
        raise NotImplementedError

    def word_rows(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, biases = self.output_layer()
        return rows[ids].astype(np.float32), biases[ids].astype(np.float32)

    def neighbours(self, ids: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        rows, _ = self.output_layer()
        queries = _unit(rows[ids])
        nearest, cosines = np.empty((len(ids), 0), np.int64), np.empty((len(ids), 0), np.float32)
        for start in range(0, len(rows), _BLOCK):
            block = queries @ _unit(rows[start : start + _BLOCK]).T
            cosines = np.hstack([cosines, block])
            nearest = np.hstack([nearest, np.broadcast_to(start + np.arange(block.shape[1]), block.shape)])
            best = np.argsort(-cosines, axis=1, kind="stable")[:, :count]
            nearest, cosines = np.take_along_axis(nearest, best, 1), np.take_along_axis(cosines, best, 1)
        return nearest, cosines


def token_batches(lengths: np.ndarray, budget: int, unpadded: bool = False) -> list[np.ndarray]:
    """Split rows into batches, longest first. A batch fits `budget` tokens when padded, or has one row."""
    order = np.argsort(-lengths, kind="stable")
    batches, start = [], 0
    while start < len(order):
        size = max(1, budget // int(lengths[order[start]]))
        if unpadded:
            size = int((lengths[order[start : start + size]] == lengths[order[start]]).sum())
        batches.append(order[start : start + size])
        start += size
    return batches


def encode_in_batches(
    prompts: Prompts,
    run: Callable[[Prompts], Features],
    budget: int,
    unpadded: bool = False,
    map_batches: Callable[..., Iterable[Features]] = map,
) -> Features:
    """Apply `run` to each batch, and restore the rows' order. Prompts that fit one batch are not sorted."""
    if not unpadded and 0 < prompts.input_ids.size <= budget and (prompts.owners[:, -1] != PADDING).any():
        return {name: values.astype(np.float32, copy=False) for name, values in run(prompts).items()}
    features: dict[str, np.ndarray] = {}
    batches = token_batches(prompts.lengths, budget, unpadded)
    for rows, found in zip(batches, map_batches(lambda rows: run(prompts.take(rows)), batches), strict=True):
        for name, values in found.items():
            if name not in features:
                features[name] = np.empty((len(prompts), *values.shape[1:]), np.float32)
            features[name][rows] = values
    return features


def _unit(rows: np.ndarray) -> np.ndarray:
    rows = rows.astype(np.float32)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
