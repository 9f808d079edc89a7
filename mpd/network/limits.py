"""The cap on calls to hosted models, for all that are opened while a command or a method runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral

from mpd.errors import MPDError

default_max_calls: ContextVar[int | None] = ContextVar("max_calls", default=None)


@contextmanager
def call_limit(max_calls: int | None) -> Iterator[None]:
    """Each hosted model that is opened in the block keeps this cap for good. None changes nothing."""
    token = default_max_calls.set(default_max_calls.get() if max_calls is None else checked_cap(max_calls))
    try:
        yield
    finally:
        default_max_calls.reset(token)


def checked_cap(max_calls: object) -> int:
    if not (isinstance(max_calls, Integral) and int(max_calls) >= 0):
        raise MPDError(f"max_calls is a whole number from 0 up, not {max_calls!r}.")
    return int(max_calls)
