"""Shared by the client and the remote and hosted encoders: a server's address, its API key, and retries."""

import os
import random
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic, sleep
from typing import TypeVar
from urllib.parse import urlsplit

from mpd.errors import MPDError

KEY_VARIABLE, URL_VARIABLE = "MPD_API_KEY", "MPD_API_URL"
BUSY = (429, 502, 503, 504)  # statuses that are worth another try
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 5.0
RECONNECTS = 6  # about two seconds: enough for a dropped connection, and quick for a wrong address
_PORTS = {"http": 80, "https": 443, "grpc": 8001, "grpcs": 443}

T = TypeVar("T")


class ServerError(MPDError):
    """The server refused, with an HTTP `status`, or could not be reached, with None."""

    def __init__(
        self, message: str, status: int | None = None, reason: str = "", retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.reason, self.retry_after = reason, retry_after  # the server's own words, and seconds to wait


@dataclass(frozen=True)
class Address:
    scheme: str
    host: str
    port: int
    path: str

    @classmethod
    def of(cls, url: str) -> "Address":
        """Parse a URL. Errors never quote it, because it may hold a password."""
        try:
            parts = urlsplit(url)
            address = cls(
                parts.scheme, parts.hostname or "", parts.port or _PORTS[parts.scheme], parts.path.rstrip("/")
            )
        except (ValueError, KeyError):
            address = None
        if address is None or not address.host:
            raise MPDError("A server's URL looks like http://localhost:8000.")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise MPDError(f"A server's URL can't hold a password or a query. Put a key in {KEY_VARIABLE}.")
        return address

    @property
    def netloc(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.netloc}"

    @property
    def url(self) -> str:
        """With no port, if it is the scheme's own."""
        return self.origin.removesuffix(f":{_PORTS.get(self.scheme)}") + self.path


def key_in_environment() -> str | None:
    return check_key(os.environ.get(KEY_VARIABLE))


def check_key(key: str | None) -> str | None:
    key = (key or "").strip()
    if not (key.isascii() and key.isprintable()):  # an HTTP library's own error would quote it
        raise MPDError("An API key can hold only printable ASCII characters.")
    return key or None


def key_headers(address: Address, named: bool, key: str | None = None) -> dict[str, str]:
    """The authorization header, if any.

    MPD_API_KEY is sent only to the server at MPD_API_URL or, if that is unset, to one that the user `named`.
    """
    owner = os.environ.get(URL_VARIABLE)
    if key is None and (Address.of(owner).origin == address.origin if owner else named):
        key = key_in_environment()
    key = check_key(key)
    return {"authorization": f"Bearer {key}"} if key else {}


def with_retries(call: Callable[[float], T], timeout: float) -> T:
    """Retry with exponential backoff while the server is busy, for `timeout` seconds in all.

    `call` is given the seconds that are left, and raises TimeoutError when they run out.
    """
    deadline, pause, reconnects = monotonic() + timeout, FIRST_PAUSE, 0
    refusal: ServerError | None = None
    while (left := deadline - monotonic()) > 0:
        try:
            return call(left)
        except TimeoutError as error:
            refusal = refusal or ServerError(str(error))  # an earlier refusal says more
            break
        except ServerError as error:
            reconnects += error.status is None
            if error.status not in (None, *BUSY) or reconnects > RECONNECTS:
                raise
            refusal = error
        if monotonic() + pause > deadline:
            break
        sleep(pause * random.uniform(0.5, 1))  # jitter, so that refused callers don't all return at once
        pause = min(2 * pause, LONGEST_PAUSE)
    refusal = refusal or ServerError("No request was sent.")
    raise ServerError(f"{refusal} Gave up within {timeout:g} s.", refusal.status)
