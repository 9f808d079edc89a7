"""Which hosts may be sent texts, and which key goes to each.

A classifier folder names a URL, and may have come from anybody. So the user must have named that URL too:
in this run, in MPD_API_URL, or for the same model in an earlier run, which the cache remembers.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from mpd.encoders.cached import cache_folder, create_private_file
from mpd.errors import MPDError
from mpd.manifest import value_hash
from mpd.network.calls import URL_VARIABLE, Address, check_key, key_in_environment

OPENAI_KEY, OPENAI_URL, OPENAI = "OPENAI_API_KEY", "OPENAI_BASE_URL", "https://api.openai.com/v1"
MOVED_VARIABLE = "MPD_API_MOVED"
_HASH_ROUNDS = 50_000


class FolderUrl(str):
    """A URL that was read from a folder. Passing it on, as in training again, does not count as naming it."""


def is_named(url: str) -> bool:
    return not isinstance(url, FolderUrl)


def remember(address: Address, model: str) -> None:
    """Note that the user named this host and model, with a fingerprint of the key that went with them."""
    with suppress(OSError):  # later runs then ask for MPD_API_URL
        create_private_file(note := _note(address, model))
        note.write_bytes(
            _fingerprint(address, None if os.environ.get(URL_VARIABLE) else key_in_environment())
        )


def moved(url: str) -> str:
    """Where a folder's host is now. MPD_API_MOVED lists pairs of an old and a new URL."""
    urls = [Address.of(one).url for one in os.environ.get(MOVED_VARIABLE, "").split()]
    if len(urls) % 2:
        raise MPDError(f"{MOVED_VARIABLE} is the folder's URL, a space, and the URL to call in its place.")
    return dict(zip(urls[::2], urls[1::2], strict=True)).get(url, url)


def key_for(address: Address, model: str, named: bool) -> str | None:
    """The key to send, if any. It is an error if the user has not allowed this host."""
    owner, note = os.environ.get(URL_VARIABLE), None
    is_owner = _is_at(owner or "", address)
    with suppress(OSError):
        note = _note(address, model).read_bytes()
    if not (named or is_owner or note is not None):
        raise MPDError(
            f"This classifier would send your texts to {model!r} at {address.url}. If you trust that host, "
            f"set {URL_VARIABLE} to that URL."
        )
    if _is_at(os.environ.get(OPENAI_URL) or OPENAI, address) and os.environ.get(OPENAI_KEY):
        return check_key(os.environ[OPENAI_KEY])
    if owner:
        return key_in_environment() if is_owner else None
    # MPD_API_KEY may by now be another host's key, or the one that `mpd serve` asks of its own clients.
    key = key_in_environment()
    return key if named or note == _fingerprint(address, key) else None


def _is_at(url: str, address: Address) -> bool:
    """Whether the address is `url` or lies below it. A gateway may give each of its customers a path."""
    try:
        other = Address.of(url)
    except MPDError:  # the variable may be set for another program
        return False
    return other.origin == address.origin and f"{address.path}/".startswith(f"{other.path}/")


def _note(address: Address, model: str) -> Path:
    return cache_folder() / "hosted" / f"{value_hash([address.url, model])[:32]}.allowed"


def _fingerprint(address: Address, key: str | None) -> bytes:
    return hashlib.pbkdf2_hmac("sha256", key.encode(), address.url.encode(), _HASH_ROUNDS) if key else b""
