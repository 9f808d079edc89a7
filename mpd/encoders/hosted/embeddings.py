"""An encoder behind an OpenAI-compatible `/embeddings` route.

A host gives no hash of its weights. So each call also carries one fixed text, the probe, whose vector shows
whether the model behind the name is still the one that the head was trained on.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from mpd.encoders.hosted import MAX_WIDTH, PROBE, consent, is_same
from mpd.encoders.hosted.paid import HostedEncoder, store_of
from mpd.encoders.sentence import known_prefix
from mpd.errors import MPDError
from mpd.manifest import value_hash
from mpd.network.calls import Address
from mpd.network.endpoint import Endpoint, RefusedError
from mpd.texts import Text

_PROBE_KEY = b"probe"
_MIN_CHARACTERS = 16  # a text is not shortened below this


class HostedEmbeddings(HostedEncoder):
    """A text is sent once under each instruction, and its vectors are put side by side."""

    architecture = "hosted-embeddings"
    batch_size = 31  # with the probe, the most that text-embeddings-inference takes by default

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.instructions: list[str] = self.settings["instructions"]
        self._probe, self._probes_apart = np.array(self.settings["probe"], np.float32), False

    @classmethod
    def at(cls, url: str, model: str) -> Self:
        """The model as it is now, which takes one call. Vectors from before it changed are not used again."""
        address, named = Address.of(url), consent.is_named(url)
        endpoint = Endpoint(address, lambda: consent.key_for(address, model, named))
        (probe,), store = _embed(endpoint, model, [PROBE]), store_of(address.url, model)
        if named:
            consent.remember(address, model)
        if (known := store.get([_PROBE_KEY]).get(_PROBE_KEY)) is not None and is_same(known, probe):
            probe = known
        store.put({_PROBE_KEY: probe})
        settings = {"url": address.url, "probe": probe, "instructions": [""]}
        encoder = cls.new(model, len(probe), settings, known_prefix(model))
        encoder.connect(url)
        encoder.endpoint = endpoint  # which has counted the call
        return encoder

    def with_instructions(self, instructions: Sequence[str]) -> Self:
        """The same model, cache and count of calls, with these texts put in front of each text."""
        settings = self.settings | {"instructions": list(instructions)}
        other = self.new(
            self.spec.model, len(self._probe) * len(instructions), settings, self.spec.text_prefix
        )
        other.url, other.endpoint = self.url, self.endpoint
        other.batch_size, other._store = self.batch_size, self._store
        return other

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"instructions": self.instructions if any(self.instructions) else []}

    @cached_property
    def identity(self) -> str:
        return value_hash(self.settings["probe"])

    def questions(self, texts: Sequence[Text]) -> list[Any]:
        return [f"{instruction}{text}" or " " for text in texts for instruction in self.instructions]

    def size(self, question: Any) -> int:
        return len(question.encode())

    def ask(self, questions: list[Any]) -> Iterator[np.ndarray]:
        """Hosts state their limits only by refusing, so a refused batch is halved, and a text shortened."""
        size, too_many = len(questions), False
        while part := questions[: min(size, self.batch_size)]:
            apart = self._probes_apart
            try:
                vectors = self._checked(part, apart)
            except RefusedError as error:
                if len(part) > 1:
                    size, too_many = len(part) // 2, not error.too_long
                elif error.too_long and len(part[0]) > _MIN_CHARACTERS:
                    questions = [part[0][: len(part[0]) * 3 // 4], *questions[1:]]
                    self.warn_of_length()
                elif not apart:  # the host may take only one text a call
                    self._probes_apart = True
                else:
                    raise
                continue
            if too_many:
                self.batch_size = min(self.batch_size, size)
            questions = questions[len(part) :]
            yield vectors

    def _checked(self, texts: list[str], apart: bool) -> np.ndarray:
        model = self.spec.model
        vectors = _embed(self.endpoint, model, texts if apart else [*texts, PROBE])
        # A real host's vectors are now and then off by themselves, so one mismatch is asked about again.
        if apart or not is_same(vectors[-1], self._probe):
            if not is_same(_embed(self.endpoint, model, [PROBE])[0], self._probe):
                error = MPDError(
                    f"The model {model!r} at {self.url} is no longer the one that this classifier was "
                    "trained on: it gives other vectors. Restore that model, or train again."
                )
                self.endpoint.pause(error)
                raise error
            if vectors.shape[1] != len(self._probe):
                raise MPDError(f"{self.url} gives vectors of different sizes under the name {model!r}.")
        return vectors[: len(texts)]


def _embed(endpoint: Endpoint, model: str, texts: list[str]) -> np.ndarray:
    reply = endpoint.post("/embeddings", {"model": model, "input": texts})
    try:  # some hosts, such as Gemini, leave out the index
        rows = {row.get("index", place): row["embedding"] for place, row in enumerate(reply["data"])}
        vectors = np.array([rows[index] for index in range(len(texts))], np.float32)
        valid = len(reply["data"]) == len(texts) and vectors.ndim == 2 and 0 < vectors.shape[1] <= MAX_WIDTH
    except (LookupError, TypeError, ValueError, AttributeError):
        valid = False
    if not (valid and np.isfinite(vectors).all()):
        raise MPDError(f"{endpoint.url} did not answer with a vector of finite numbers for each text.")
    return vectors
