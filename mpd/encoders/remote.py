"""The client for an encoder that `mpd serve` runs elsewhere. It needs no weights and no extra."""

import threading
from dataclasses import replace
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
from tokenizers import Tokenizer

from mpd.dataset import Features
from mpd.encoders import EncoderSpec, token_batches
from mpd.errors import MPDError
from mpd.network.calls import KEY_VARIABLE, URL_VARIABLE, Address, ServerError, key_headers
from mpd.network.kserve import NOT_OURS, HttpSession
from mpd.prompts import Prompts

FORMAT = 1  # of the description that a server gives of its encoder
MODELS = "/v1/models"
TIMEOUT = 120.0  # for one request, with its retries


class RemoteEncoder:
    """`url` is the server's, if it has one encoder, or else ends in `/v1/models/NAME`.

    `queries` counts the sequences that have been sent to it.
    """

    device = "remote"
    url: str | None
    token_budget = 4096  # in one request

    def __init__(self, url: str) -> None:
        address = Address.of(url)
        base, _, name = address.path.partition(f"{MODELS}/")
        self._address = replace(address, path=base)
        # The URL may have come from a classifier folder that somebody else wrote.
        self._server = HttpSession(self._address, key_headers(address, named=False), TIMEOUT)
        self.url, self.queries, self._counting = url, 0, threading.Lock()
        try:
            found = self._find(unquote(name))
            self.spec = EncoderSpec.from_json(found["spec"])
            self._name = quote(found["name"], safe="")
            self._max_rows, self._max_words = int(found["max_rows"]), int(found["max_words"])
        except (KeyError, TypeError):
            raise MPDError(f"{url} {NOT_OURS}") from None
        # The server refuses a request if its encoder has been replaced since.
        self._server.headers["if-match"] = f'"{self.spec.hash}"'

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_buffer(self._server.get(f"{MODELS}/{self._name}/tokenizer"))

    def encode(self, prompts: Prompts) -> Features:
        features: dict[str, np.ndarray] = {}
        for batch in token_batches(prompts.lengths, self.token_budget):
            for rows in _slices(batch, self._max_rows):
                outputs = self._server.exchange(f"/v2/models/{self._name}/infer", vars(prompts.take(rows)))
                with self._counting:
                    self.queries += len(rows)
                for name, values in outputs.items():
                    if name not in features:
                        features[name] = np.empty((len(prompts), *values.shape[1:]), np.float32)
                    features[name][rows] = values
        return features

    def word_rows(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._look_up("word-rows", ids)

    def neighbours(self, ids: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        return self._look_up(f"neighbours?count={count}", ids)

    def _look_up(self, route: str, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        parts = [
            self._server.exchange(f"{MODELS}/{self._name}/{route}", {"ids": part}).values()
            for part in _slices(ids.astype(np.int64), self._max_words)
        ]
        first, second = map(np.concatenate, zip(*parts, strict=True))
        return first, second

    def _find(self, name: str) -> dict[str, Any]:
        encoders = {model["name"]: model for model in self._models() if model["encoder"]}
        if not encoders:
            raise MPDError(f"{self.url} serves no encoder. Serve a folder from: mpd export MODEL --out DIR")
        if not name and len(encoders) == 1:
            (name,) = encoders
        if name not in encoders:
            raise MPDError(
                f"Name one of the server's encoders, {', '.join(map(repr, encoders))}: "
                f"{self._address.origin}{self._address.path}{MODELS}/NAME"
            )
        if encoders[name]["encoder"]["format"] > FORMAT:
            raise MPDError(f"{self.url} is served by a newer mpd. Upgrade mpd.")
        return {"name": name, **encoders[name]["encoder"]}

    def _models(self) -> list[dict[str, Any]]:
        try:
            return self._server.get_json(MODELS)["models"]
        except ServerError as error:
            if error.status == 401:
                raise ServerError(
                    f"{self.url} wants its API key. To send it there, set {KEY_VARIABLE} to the key "
                    f"and {URL_VARIABLE} to {self._address.origin}",
                    error.status,
                ) from None
            if error.status is None:
                raise ServerError(f"Can't reach the encoder at {self.url}. {error}") from None
            raise


def _slices(values: np.ndarray, size: int) -> list[np.ndarray]:
    return [values[start : start + size] for start in range(0, len(values), size)]
