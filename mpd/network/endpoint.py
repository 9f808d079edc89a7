"""Calls to an OpenAI-compatible host: within its rate limit and the user's cap, and patient with faults."""

import random
import re
import threading
from collections.abc import Callable
from time import monotonic, sleep
from typing import Any

import orjson

from mpd.errors import CallLimitError, MPDError, UnavailableError
from mpd.network.calls import (
    FIRST_PAUSE,
    KEY_VARIABLE,
    LONGEST_PAUSE,
    RECONNECTS,
    URL_VARIABLE,
    Address,
    ServerError,
)
from mpd.network.kserve import HttpSession
from mpd.network.limits import CallCount, default_max_calls

TIMEOUT = 120.0  # seconds for one call, with its retries
OUTAGE = 2.0  # seconds for which calls fail at once, after the host has been found down
_BUSY = 429, 503, 529  # the host is there, and asks for patience
_REFUSED = 400, 413, 422
_NOT_THE_KEY = re.compile("logprobs|flagged")  # in a 403 that is about the request
# Servers that are written in Go report a timeout as "context deadline exceeded" or "context canceled".
_TOO_LONG = re.compile(r"\btokens\b|context(?! deadline| cancel)|too long", re.IGNORECASE)


class RefusedError(MPDError):
    """The host will not take this request, but may take a smaller or plainer one."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason, self.too_long = reason, bool(_TOO_LONG.search(reason))


class Endpoint:
    """Thread-safe. `key` is called before the first request, and may refuse the host."""

    def __init__(self, address: Address, key: Callable[[], str | None]) -> None:
        self.url, self.timeout = address.url, TIMEOUT
        self.calls = CallCount()  # answered or under way; hosts don't charge for one that they refuse
        self.max_calls = default_max_calls.get()
        self._address, self._find_key, self._lock = address, key, threading.Lock()
        self._session: HttpSession | None = None
        self._key: str | None = None
        self._answered_at = self._busy_until = self._paused_until = -float("inf")
        self._paused_by: MPDError | None = None

    def connect(self) -> HttpSession:
        """It sends nothing."""
        with self._lock:
            if not self._session:
                self._key = self._find_key()
                headers = {"authorization": f"Bearer {self._key}"} if self._key else {}
                # Through a proxy, only TLS keeps the key and the texts for the host alone.
                proxies = self._address.scheme == "https"
                self._session = HttpSession(self._address, headers, self.timeout, proxies)
            return self._session

    def pause(self, error: MPDError) -> None:
        """Fail all calls with this error for a while, so that those that are queued end quickly."""
        self._paused_by, self._paused_until = error, monotonic() + OUTAGE

    def check_open(self) -> None:
        """Raise the error with which a call would now fail at once."""
        self._check_pause()
        if self.max_calls is not None and self.calls.count >= self.max_calls:
            raise CallLimitError(
                f"The cap of {self.max_calls:,} on calls to {self.url} is reached. The answers so far are "
                "kept, so another run goes on from here."
            )

    def post(self, route: str, request: Any) -> Any:
        session = self.connect()
        with self.calls.lock:
            self.check_open()
            self.calls.count += 1
        try:
            reply = self._with_retries(session, route, orjson.dumps(request))
        except MPDError as error:
            with self.calls.lock:
                self.calls.count -= not isinstance(error.__cause__, TimeoutError)  # it may be charged for
            raise
        try:
            return orjson.loads(reply)
        except orjson.JSONDecodeError:
            raise MPDError(f"{self.url} does not answer in JSON. Check the URL, which ends in /v1.") from None

    def _with_retries(self, session: HttpSession, route: str, body: bytes) -> bytes:
        """A call that the rate limit holds back goes on waiting for as long as others are being answered."""
        start, pause, faults = monotonic(), FIRST_PAUSE, 0
        while True:
            self._wait_turn()
            try:
                reply = session.post_json(route, body, self.timeout)
            except TimeoutError as error:
                raise self._outage(f"{self.url} gave no answer in {self.timeout:g} s.", start) from error
            except ServerError as error:
                self._raise_if_lasting(error)
                wait = error.retry_after or pause * random.uniform(0.5, 1)
                faults += error.status not in _BUSY
                if faults > RECONNECTS or monotonic() + wait > max(start, self._answered_at) + self.timeout:
                    raise self._outage(self._without_key(str(error)), start) from None
                if error.status in _BUSY:
                    self._busy_until = max(self._busy_until, monotonic() + wait)
                else:
                    sleep(wait)
                pause = min(2 * pause, LONGEST_PAUSE)
            else:
                self._answered_at = monotonic()
                return reply

    def _wait_turn(self) -> None:
        """A rate limit is the account's, so when one call is told to wait, all do."""
        while True:
            self._check_pause()
            if (left := self._busy_until - monotonic()) <= 0:
                return
            sleep(min(left, OUTAGE / 2))

    def _check_pause(self) -> None:
        if self._paused_by and monotonic() < self._paused_until:
            raise type(self._paused_by)(str(self._paused_by))

    def _raise_if_lasting(self, error: ServerError) -> None:
        """Raise the error, in plainer words, if the same request would fail again."""
        status, message = error.status, self._without_key(str(error))
        refusal = RefusedError(message, self._without_key(error.reason))
        # llama.cpp answers 500 to a text that is too long.
        if (
            status in _REFUSED
            or (status == 500 and refusal.too_long)
            or (status == 403 and _NOT_THE_KEY.search(message))
        ):
            raise refusal from None
        if status is None or (status >= 500 and status != 501) or status in (408, 409, 429):
            return
        if status in (401, 403):
            hint = f"To send it a key, set {KEY_VARIABLE} to the key and {URL_VARIABLE} to {self.url}"
            hint = "Check the key." if self._key else hint
        else:
            hint = "Check the model's name, and the URL, which ends in /v1."
        self.pause(lasting := MPDError(f"{message.rstrip('.')}. {hint}"))
        raise lasting from None

    def _outage(self, message: str, start: float) -> UnavailableError:
        """If other calls have been answered meanwhile, only this one fails."""
        error = UnavailableError(message)
        if self._answered_at < (start + monotonic()) / 2:
            self.pause(error)
        return error

    def _without_key(self, message: str) -> str:
        """Some hosts quote a wrong key back."""
        return message.replace(self._key, "***") if self._key else message
