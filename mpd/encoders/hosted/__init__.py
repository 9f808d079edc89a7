"""Encoders that take whole texts: hosted embeddings, an LLM, or a user's function.

Their tokens are a text's UTF-8 bytes, from which they get the text back. So truncation, windows, batching
and storage work for them as for any other encoder, and their lengths count bytes. Their folder holds only a
manifest.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import numpy as np
from tokenizers import Tokenizer, models

from mpd.dataset import Features
from mpd.encoders import EncoderSpec, stored
from mpd.errors import MPDError
from mpd.files import Scratch
from mpd.manifest import read_manifest, write_manifest
from mpd.prompts import Prompts
from mpd.prompts.layout import SpecialTokens
from mpd.texts import Text

PRECISION = "hosted"  # in place of a precision, since mpd neither builds nor knows the weights
LOCATION = "memory"  # of an encoder that has not been saved yet
MAX_BYTES = 1 << 15  # of a text
MAX_WIDTH = 16_384  # of a vector
PROBE = "Rain delayed my order again."  # its vector tells one model from another
MIN_COSINE = 0.99  # between two vectors of the probe. Other hardware or int8 weights stay above it.
_START, _SEPARATOR = 256, 257  # the second is the mask token, which a template can put between two texts


class TextEncoder(ABC):
    """`settings` are what a subclass keeps in the folder."""

    architecture: str
    device = "cpu"
    url: str | None = None
    queries = 0
    token_budget = 1 << 16
    step = 496  # texts between two moves of a progress bar: enough for many full calls side by side

    def __init__(self, folder: Path) -> None:
        self.spec = stored.check_encoder(folder)
        self.settings: dict[str, Any] = read_manifest(folder / stored.MANIFEST, stored.FORMAT)["settings"]
        self._manifest = (folder / stored.MANIFEST).read_bytes()

    @classmethod
    def new(cls, model: str, width: int, settings: Mapping[str, Any], text_prefix: str = "") -> Self:
        special = SpecialTokens([_START], [], _SEPARATOR, None)
        spec = EncoderSpec(
            model, "", cls.architecture, PRECISION, width, 0, 0, [], "mean", MAX_BYTES, False, special
        )
        values = asdict(replace(spec, text_prefix=text_prefix))
        del values["hash"]
        scratch = Scratch()
        write_manifest(scratch.path / stored.MANIFEST, stored.FORMAT, values | {"settings": settings}, [])
        return cls(scratch.path)

    @property
    def tokenizer(self) -> Tokenizer:
        return _byte_tokenizer()

    @abstractmethod
    def vectors(self, texts: list[Text]) -> np.ndarray:
        """`[N, width]`."""

    def encode(self, prompts: Prompts) -> Features:
        return {"pooled": self.vectors(texts_of(prompts)).astype(np.float32, copy=False)}

    def connect(self, source: Any) -> None:
        """Get the vectors from here: a URL or a function, which the user has given."""
        raise MPDError("This classifier reads precomputed vectors, so it takes no encoder.")

    def copy(self, target: Path) -> None:
        target.mkdir(exist_ok=True)
        (target / stored.MANIFEST).write_bytes(self._manifest)

    def word_rows(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        raise MPDError(f"{self.spec.model} has no vocabulary that mpd can read.")

    def neighbours(self, ids: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        return self.word_rows(ids)


def texts_of(prompts: Prompts) -> list[Text]:
    """Each row's text, or its pair if the template keeps the two apart. A cut character is dropped."""
    texts: list[Any] = []
    for ids, length in zip(prompts.input_ids, prompts.lengths.tolist(), strict=True):
        parts = np.split(ids[:length], np.flatnonzero(ids[:length] == _SEPARATOR))
        decoded = [part[1:].astype(np.uint8).tobytes().decode(errors="ignore") for part in parts]
        texts.append(decoded[0] if len(decoded) == 1 else tuple(decoded))
    return texts


def is_same(vector: np.ndarray, probe: np.ndarray) -> bool:
    """Whether two vectors of the probe come from one model. For unit vectors, it compares their cosine."""
    limit = 2 * (1 - MIN_COSINE) * (probe @ probe)
    return vector.shape == probe.shape and bool(((vector - probe) ** 2).sum() <= limit)


@cache
def _byte_tokenizer() -> Tokenizer:
    return Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
