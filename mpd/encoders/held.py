"""Detects changes to a file that is read or memory-mapped long after its hash was checked."""

import hashlib
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mpd.errors import MPDError
from mpd.manifest import REMEDY

if sys.platform == "linux":
    import fcntl

_CHUNK = 1 << 20  # bytes
_QUIET_SECONDS = 0.25  # a copy is assumed to have finished after this long with no write

_Stamp = tuple[int, int, int]


class HeldFile:
    """A file that is kept open, so that renaming, replacing or deleting its path does not affect readers.

    `cp` overwrites the file in place, which does affect them. `unchanged` guards against that.
    """

    def __init__(self, path: Path, sha256: str) -> None:
        if not path.is_file():
            raise MPDError(f"{path} is missing. {REMEDY}")
        self.path, self.file, self._sha256 = path, path.open("rb", buffering=0), sha256
        weakref.finalize(self, self.file.close)
        self._lock = threading.RLock()
        self._checked = self._stamp()
        self._whole = self._hash_matches()
        if not self._whole:
            raise MPDError(f"{path} is damaged or incomplete. {REMEDY}")

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raise an error unless the file has its expected content throughout the block."""
        while True:
            lease = _take_lease(self.file.fileno())
            try:
                if self._whole and self._has_stamp(stamp := self._checked):
                    yield
                    if not self._has_stamp(stamp):
                        raise self._written_over()
                    return
            finally:
                if lease is not None:
                    os.close(lease)
            if not self.is_whole():
                raise self._written_over()

    def is_whole(self) -> bool:
        with self._lock:
            if not self._has_stamp(self._checked):
                stamp = None
                while stamp != (stamp := self._stamp()):
                    time.sleep(_QUIET_SECONDS)
                self._whole = False  # other threads read this without the lock
                self._whole, self._checked = self._hash_matches(), stamp
            return self._whole

    @contextmanager
    def by_path(self) -> Iterator[None]:
        """Like `unchanged`, for a library that opens the path itself."""
        with self.unchanged():
            self._check_not_replaced()
            yield
            self._check_not_replaced()

    def _check_not_replaced(self) -> None:
        if not (self.path.exists() and os.path.samestat(self.path.stat(), os.fstat(self.file.fileno()))):
            raise MPDError(f"{self.path} was replaced while it was being loaded. Load it again.")

    def read(self) -> bytes:
        with self.unchanged():
            return b"".join(self._chunks())

    def copy(self, target: Path) -> None:
        with self.unchanged(), target.open("wb") as file:
            file.writelines(self._chunks())

    def _written_over(self) -> MPDError:
        return MPDError(
            f"{self.path} was written over after it was loaded. Load the classifier again. To replace a "
            "folder that is in use, copy the new one beside it, and then rename."
        )

    def _stamp(self) -> _Stamp:
        stat = os.fstat(self.file.fileno())
        return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns if stat.st_nlink else 0

    def _has_stamp(self, old: _Stamp) -> bool:
        """Compare size, mtime and ctime. `cp -p` can't restore ctime, but deletion changes it too."""
        now = self._stamp()
        return now[:2] == old[:2] and now[2] in (old[2], 0)

    def _hash_matches(self) -> bool:
        digest = hashlib.sha256()
        for chunk in self._chunks():
            digest.update(chunk)
        return digest.hexdigest() == self._sha256

    def _chunks(self) -> Iterator[bytes]:
        offset = 0
        while chunk := self._chunk_at(offset):
            offset += len(chunk)
            yield chunk

    def _chunk_at(self, offset: int) -> bytes:
        if sys.platform != "win32":  # a forked child shares the file's position with its parent
            return os.pread(self.file.fileno(), _CHUNK, offset)
        with self._lock:
            self.file.seek(offset)
            return self.file.read(_CHUNK)


def _take_lease(descriptor: int) -> int | None:
    """Take a Linux read lease, which blocks writers until the returned descriptor is closed.

    Reading a mapped file while `cp` truncates it is a bus error, but under a lease `cp` waits. Only the
    owner and root get leases. Windows needs none, because a mapped file can't be truncated there.
    """
    own = None
    if sys.platform == "linux":
        with suppress(OSError):
            own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)  # so that each thread has its own
            fcntl.fcntl(own, fcntl.F_SETSIG, signal.SIGURG)  # the default, SIGIO, would end the process
            fcntl.fcntl(own, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    return own
