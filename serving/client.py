"""A client for a classifier on `mpd serve` or on NVIDIA Triton."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mpd.errors import MPDError, UnavailableError
from mpd.inference.hosted import NO_ANSWER
from mpd.inference.scores import (
    UNREADABLE,
    Limits,
    Scores,
    check_limits,
    check_top_k,
    flat_probability,
    needs_novelty,
)
from mpd.network.calls import Address, ServerError, key_headers
from mpd.network.kserve import GrpcModel, HttpModel
from mpd.network.tensors import Tensors
from mpd.records import join_records
from mpd.serving import contract
from mpd.tasks.label_space import LabelSpace
from mpd.texts import Text, as_texts

CHARACTERS_PER_TEXT = 256  # a request of long texts holds fewer, so that it takes about as long
_ATTEMPTS = 3  # of one call, if the server reloads the classifier during it

__all__ = ["Client", "ServerError"]


@dataclass(frozen=True)
class _ModelConfig:
    """A served model's configuration. Answers can be combined only while it stays equal."""

    space: LabelSpace
    pairs: bool
    outputs: list[str]
    limits: Limits
    text_columns: list[str]
    reason: str  # why a text with flat probabilities has no label
    fingerprint: str = field(compare=False)
    max_batch_size: int = field(compare=False)


class Client:
    """`url` starts with http://, https:// or, for Triton, grpc:// or grpcs://. Safe from several threads.

    Any number of texts is sent in requests of up to `batch_size`. Each request has `timeout` seconds for an
    answer, and is tried again within them if the server is busy. `api_key` defaults to MPD_API_KEY.
    A classifier that was trained on several text columns also takes records: dicts, or a table.
    """

    def __init__(
        self, url: str, model: str, *, api_key: str | None = None, timeout: float = 60, batch_size: int = 64
    ) -> None:
        if batch_size < 1 or timeout <= 0:
            raise MPDError("batch_size and timeout must be above 0.")
        address = Address.of(url)
        protocol = GrpcModel if address.scheme.startswith("grpc") else HttpModel
        self._server = protocol(address, model, key_headers(address, named=True, key=api_key), timeout)
        self._name, self._batch_size = f"{model!r} on {address.origin}", batch_size
        self._config = self._describe()

    @property
    def classes(self) -> list[Any]:
        """The columns of `predict_proba`, as of the last call: a reloaded model may have others."""
        return list(self._config.space.classes)

    def predict(
        self, texts: Iterable[Any], threshold: float | None = None, max_novelty: float | None = None
    ) -> list[Any]:
        """The labels; None where the confidence is below `threshold`, or the novelty above `max_novelty`.

        Both default to what the served folder stores. A text that the model cannot read gets None too.
        If a cascade's hosted stage gives no answer, it raises `UnavailableError`, as a label has no mark.
        """
        return _without_fallback(self._score(texts, threshold, max_novelty)).labels(threshold, max_novelty)

    def predict_proba(self, texts: Iterable[Any]) -> np.ndarray:
        """`[texts, classes]`."""
        return _without_fallback(self._score(texts, None, None)).probabilities

    def classify(
        self,
        texts: Iterable[Any],
        threshold: float | None = None,
        top_k: int | None = None,
        max_novelty: float | None = None,
    ) -> list[dict[str, Any]]:
        """For each text: `label`, `confidence`, `probabilities` (the `top_k` highest) and `cut`.

        Where a `max_novelty` applies there is also `novelty`, from a cascade `stage`, and for a text that
        the model cannot read, `reason`. `fallback` marks an answer that stands in for a hosted stage's.
        """
        check_top_k(top_k)
        return self._score(texts, threshold, max_novelty).records(threshold, top_k, max_novelty)

    def _score(self, rows: Iterable[Any], threshold: float | None, max_novelty: float | None) -> Scores:
        texts = as_texts(join_records(rows, self._config.text_columns), self._config.pairs)
        check_limits(self._config.space, threshold, max_novelty)
        for _ in range(_ATTEMPTS):
            if scores := self._score_with(self._config, texts, max_novelty):
                return scores
        raise MPDError(f"The classes of {self._name} keep changing. Do all its servers have the same folder?")

    def _score_with(
        self, config: _ModelConfig, texts: list[Text], max_novelty: float | None
    ) -> Scores | None:
        """None if a reload changed the classes or the stored limits meanwhile."""
        found: dict[str, Any] = {
            "probabilities": np.empty((len(texts), len(config.space.classes)), np.float32),
            "cut": np.empty(len(texts), bool),
        }
        if novelty := needs_novelty(max_novelty) or needs_novelty(config.limits.max_novelty):
            if "novelty" not in config.outputs:
                raise MPDError(f"{self._name} gives no novelty. Leave out max_novelty, or train it again.")
            found["novelty"] = np.empty(len(texts), np.float32)
        if "stage" in config.outputs:
            found["stage"] = np.empty(len(texts), np.int64)
        found |= {name: np.empty(len(texts), bool) for name in contract.MARKS if name in config.outputs}

        unlabelled = np.empty(len(texts), bool)
        for rows in _split(texts, min(self._batch_size, config.max_batch_size)):
            try:
                outputs = self._infer(texts[rows], {"novelty": True} if novelty else {})
            except ServerError as error:
                where = f" (In the request that starts at index {rows.start}.)" if rows.start else ""
                raise ServerError(f"{error}{where}", error.status) from None
            if (outputs["fingerprint"] != config.fingerprint.encode()).any():
                self._config = new = self._describe()
                same_width = outputs["probabilities"].shape[1] == len(config.space.classes)
                if new != config or not same_width or not set(found) <= set(outputs):
                    return None
                config = new
            for name, values in found.items():
                values[rows] = outputs[name].reshape(values[rows].shape)
            unlabelled[rows] = outputs["label"].ravel() == b""
        # No output marks an unreadable text, but no other has an empty label and exactly flat probabilities.
        flat = (found["probabilities"] == flat_probability(config.space)).all(axis=1)
        return Scores(
            config.space,
            fused=np.full_like(found["probabilities"], np.nan),  # a server does not send them
            limits=config.limits,
            unreadable=unlabelled & flat,
            reason=config.reason,
            **found,
        )

    def _infer(self, texts: Sequence[Any], parameters: dict[str, Any]) -> Tensors:
        """A server does not say how large a body it takes, so one that is too large is halved."""
        columns = [texts] if isinstance(texts[0], str) else list(zip(*texts, strict=True))
        inputs = dict(zip(contract.inputs(len(columns) == 2), map(contract.strings, columns), strict=True))
        try:
            return self._server.infer(inputs, parameters)
        except ServerError as error:
            if error.status != 413 or len(texts) == 1:
                raise
        half = len(texts) // 2
        first, second = self._infer(texts[:half], parameters), self._infer(texts[half:], parameters)
        return {name: np.concatenate([first[name], second[name]]) for name in first}

    def _describe(self) -> _ModelConfig:
        config = self._server.config()
        try:
            values = {name: value.get("string_value") for name, value in config["parameters"].items()}
            names = "threshold", "max_novelty", "class_thresholds", "grades", "hierarchy", "text_columns"
            stored = {name: json.loads(values[name]) for name in names if name in values}
            return _ModelConfig(
                space=LabelSpace.of(
                    values["kind"],
                    json.loads(values["classes"]),
                    grades=stored.get("grades", ()),
                    hierarchy=stored.get("hierarchy", False),
                ),
                pairs=len(config["input"]) == 2,
                outputs=[output["name"] for output in config["output"]],
                limits=Limits.of(stored),
                text_columns=stored.get("text_columns", []),
                reason=NO_ANSWER if "llm" in values else UNREADABLE,
                fingerprint=values["fingerprint"],
                max_batch_size=config["max_batch_size"],
            )
        except (AttributeError, KeyError, TypeError, ValueError):
            raise MPDError(f"{self._name} is not an mpd classifier.") from None


def _without_fallback(scores: Scores) -> Scores:
    if scores.fallback is not None and scores.fallback.any():
        raise UnavailableError(
            f"The server's hosted model gave no answer for {scores.fallback.sum():,} of the texts. "
            "Try again, or use classify, which gives an earlier stage's answers and marks them."
        )
    return scores


def _split(texts: Sequence[Text], size: int) -> Iterator[slice]:
    start = used = 0
    for index, text in enumerate(texts):
        used += contract.characters(text)
        if index > start and (index - start == size or used > size * CHARACTERS_PER_TEXT):
            yield slice(start, index)
            start, used = index, contract.characters(text)
    if texts:
        yield slice(start, len(texts))
