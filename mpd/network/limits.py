"""The cap on calls to hosted models, for all that are opened while a command or a method runs."""

import mmap
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from numbers import Integral
from pathlib import Path
from typing import Any

from mpd.errors import MPDError

default_max_calls: ContextVar[int | None] = ContextVar("max_calls", default=None)


class CallCount:
    """A count of calls, which is changed under its `lock`. Processes that give one `path` share it."""

    def __init__(self, path: Path | None = None) -> None:
        self.lock: AbstractContextManager[Any] = threading.Lock()
        self._memory: bytearray | mmap.mmap = bytearray(8)
        if path:
            self.lock, self._memory = shared_memory(path, len(self._memory))

    @property
    def count(self) -> int:
        return int.from_bytes(self._memory[:])

    @count.setter
    def count(self, value: int) -> None:
        self._memory[:] = value.to_bytes(len(self._memory))


def shared_memory(path: Path, size: int) -> tuple[AbstractContextManager[Any], mmap.mmap]:
    """A lock, and a file that is mapped into memory, for several processes. A new file holds zeros."""
    from filelock import FileLock  # every command imports this module, and few need it

    with (lock := FileLock(f"{path}.lock")), path.open("a+b") as file:
        file.write(bytes(size - path.stat().st_size))
        file.flush()
        return lock, mmap.mmap(file.fileno(), size)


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
