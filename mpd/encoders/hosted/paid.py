"""`HostedEncoder`: asks a host about each text once, side by side, and keeps each answer as it arrives."""

import hashlib
import json
import logging
import math
import os
import threading
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np

from mpd.dataset import Dataset
from mpd.encoders.cached import cache_folder
from mpd.encoders.hosted import TextEncoder, consent
from mpd.encoders.hosted.store import Store
from mpd.errors import MPDError, UnavailableError
from mpd.manifest import value_hash
from mpd.network.calls import Address
from mpd.network.endpoint import Endpoint
from mpd.network.limits import checked_cap
from mpd.texts import Text

PARALLEL_VARIABLE, PARALLEL_CALLS, MAX_PARALLEL_CALLS = "MPD_PARALLEL_CALLS", 8, 256
BYTES_PER_TOKEN = 4  # in English

log = logging.getLogger("mpd")

Answer = Future[np.ndarray]


@dataclass(frozen=True)
class Estimate:
    """What it will take to answer some texts."""

    calls: int
    tokens: int

    def __str__(self) -> str:
        return f"{self.calls:,} call{'s' * (self.calls != 1)} and about {self.tokens:,} tokens"


class HostedEncoder(TextEncoder):
    """A subclass turns texts into questions, which are what is cached and paid for, and asks them.

    Nothing is opened before the first call, so a process can fork once it has loaded one.
    """

    device = "remote"
    batch_size = 1  # questions in one call

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.connect(consent.FolderUrl(consent.moved(url := Address.of(self.settings["url"]).url)))
        self._store = store_of(url, self.spec.model)
        self._pending: dict[bytes, Answer] = {}
        self._pools: dict[int, ThreadPoolExecutor] = {}  # by process
        self._lock, self._warned_of_length = threading.Lock(), False

    @property
    def calls(self) -> int:
        """The calls that have been answered, or are under way."""
        return self.endpoint.calls.count

    def connect(self, source: Any) -> None:
        if not isinstance(source, str):
            raise MPDError(f"This classifier's encoder is at a URL, such as {self.url}, not {source!r}.")
        address, model, named = Address.of(source), self.spec.model, consent.is_named(source)
        self.url = address.url if named else consent.FolderUrl(address.url)
        self.endpoint = Endpoint(address, lambda: consent.key_for(address, model, named))

    def limit_calls(self, max_calls: int | None = None, timeout: float | None = None) -> None:
        """Cap all its calls, including those made so far, and the seconds of each. None changes nothing."""
        if max_calls is not None:
            self.endpoint.max_calls = checked_cap(max_calls)
        if timeout is not None:
            self.endpoint.timeout = timeout

    def summary(self) -> dict[str, Any]:
        return {"api": str(self.url)}

    def show(self, rows: Dataset) -> None:
        """Give it its stage's labelled rows, which only an LLM needs."""

    def check(self) -> None:
        """Raise an error for what would stop every call, without making one."""
        self.endpoint.connect()

    def vectors(self, texts: list[Text]) -> np.ndarray:
        answers = self.submit(texts)
        try:
            wait(answers)  # for all, so that every call has been kept by the time an error is raised
        except KeyboardInterrupt:
            self.endpoint.pause(UnavailableError("The run was interrupted."))
            raise
        errors = [error for answer in answers if (error := answer.exception())]
        if errors:
            raise min(errors, key=lambda error: isinstance(error, UnavailableError))
        return np.array([answer.result() for answer in answers]).reshape(len(texts), self.spec.width)

    def submit(self, texts: Sequence[Text], within: float = math.inf) -> list[Answer]:
        """Start on the texts, and return an answer for each question. Calls must start `within` seconds."""
        questions = self.questions(texts)
        keys, start_by = list(map(self._key, questions)), monotonic() + within
        with self._lock:  # an answer enters the store before it leaves `_pending`, so it is never missed
            answers = {key: self._pending[key] for key in keys if key in self._pending}
            answers |= {key: _done(vector) for key, vector in self._store.get(keys).items()}
            if new := [
                item for item in dict(zip(keys, questions, strict=True)).items() if item[0] not in answers
            ]:
                self.check()
                pool = self._pool()
            for start in range(0, len(new), size := self.batch_size):
                batch = dict(new[start : start + size])
                for key in batch:
                    answers[key] = self._pending[key] = Future()
                    answers[key].set_running_or_notify_cancel()  # callers share it, so none may cancel it
                pool.submit(self._work, batch, start_by)
        return [answers[key] for key in keys]

    def answered(self, texts: Sequence[Text]) -> np.ndarray:
        """`[N]`: whether the cache has all that the text needs."""
        keys = list(map(self._key, self.questions(texts)))
        found = self._store.get(keys)
        return np.asarray(np.reshape([key in found for key in keys], (len(texts), -1)).all(axis=1))

    def estimate(self, texts: Sequence[Text], use_cache: bool = True) -> Estimate:
        questions = {self._key(question): question for question in self.questions(texts)}
        found = self._store.get(list(questions)) if use_cache else {}
        new = [question for key, question in questions.items() if key not in found]
        sample = new[:: len(new) // 50 + 1]
        size = sum(map(self.size, sample)) * len(new) / max(len(sample), 1)
        return Estimate(math.ceil(len(new) / self.batch_size), math.ceil(size / BYTES_PER_TOKEN))

    def questions(self, texts: Sequence[Text]) -> list[Any]:
        """The same number for each text, whose answers side by side are its vector."""
        return list(texts)

    @abstractmethod
    def ask(self, questions: list[Any]) -> Iterator[np.ndarray]:
        """Yield the answers in order, a call's `[n, size]` at a time."""

    @abstractmethod
    def size(self, question: Any) -> int:
        """The bytes that are sent for a question."""

    @property
    def identity(self) -> str:
        """Encoders with the same identity give a question the same answer."""
        return self.spec.hash

    def warn_of_length(self) -> None:
        if not self._warned_of_length:
            self._warned_of_length = True
            log.warning("Some texts are too long for %s, which reads only their start.", self.spec.model)

    def _work(self, batch: dict[bytes, Any], start_by: float) -> None:
        keys = list(batch)
        try:
            self.endpoint.check_open()  # before any prompt is built, so that a long queue ends quickly
            if monotonic() > start_by:
                raise UnavailableError(f"{self.spec.model} is too slow to keep up.")
            for rows in self.ask(list(batch.values())):
                self._store.put(found := dict(zip(keys, rows.astype(np.float32), strict=False)))
                keys = keys[len(found) :]
                for key, vector in found.items():
                    self._take(key).set_result(vector)
        except Exception as error:
            for key in keys:
                self._take(key).set_exception(error)

    def _take(self, key: bytes) -> Answer:
        with self._lock:
            return self._pending.pop(key)

    def _key(self, question: Any) -> bytes:
        return hashlib.sha256(json.dumps([self.identity, question]).encode()).digest()

    def _pool(self) -> ThreadPoolExecutor:
        if (process := os.getpid()) not in self._pools:
            self._pools[process] = ThreadPoolExecutor(_parallel_calls(), "mpd-hosted")
        return self._pools[process]


def store_of(url: str, model: str) -> Store:
    return Store(cache_folder() / "hosted" / f"{value_hash([url, model])[:32]}.sqlite")


def _parallel_calls() -> int:
    given = os.environ.get(PARALLEL_VARIABLE) or str(PARALLEL_CALLS)
    if not (given.isdecimal() and 1 <= int(given) <= MAX_PARALLEL_CALLS):
        raise MPDError(f"{PARALLEL_VARIABLE} is a number from 1 to {MAX_PARALLEL_CALLS}, not {given!r}.")
    return int(given)


def _done(vector: np.ndarray) -> Answer:
    answer: Answer = Future()
    answer.set_result(vector)
    return answer
