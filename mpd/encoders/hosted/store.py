"""The answers that a host has given, in SQLite, so that none is paid for twice."""

import logging
import os
import sqlite3
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from weakref import WeakSet

import numpy as np

from mpd.encoders.cached import MAX_BYTES, checksum, create_private_file, is_damage, is_intact

_KEYS_A_QUERY = 500
_ROW_OVERHEAD = 100  # bytes, for a row's key and its entry in the index
_IN_MEMORY = ":memory:"

T = TypeVar("T")
log = logging.getLogger("mpd")


class Store:
    """Vectors by the hash of what was asked, so it holds no text. Threads and processes can share it.

    A damaged file is started anew. If the file can't be written, answers last as long as the process.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._lock, self._on_disk = path, threading.Lock(), True
        self._db: sqlite3.Connection | None = None
        _stores.add(self)

    def __del__(self) -> None:
        self._close()

    def release(self) -> None:
        """Close the file until it is next used."""
        with self._lock:
            if self._on_disk:
                self._close()

    def get(self, keys: Sequence[bytes]) -> dict[bytes, np.ndarray]:
        def read(db: sqlite3.Connection) -> list[tuple[bytes, bytes]]:
            parts = (keys[start : start + _KEYS_A_QUERY] for start in range(0, len(keys), _KEYS_A_QUERY))
            query = "SELECT key, vector FROM answers WHERE key IN ({})"
            return [
                row for part in parts for row in db.execute(query.format(",".join("?" * len(part))), part)
            ]

        rows = self._run(read)
        return {key: np.frombuffer(blob[4:], "<f4") for key, blob in rows if is_intact(key, blob)}

    def put(self, vectors: Mapping[bytes, np.ndarray]) -> None:
        contents = {key: vector.astype("<f4").tobytes() for key, vector in vectors.items()}
        rows = [(key, checksum(key, content) + content) for key, content in contents.items()]
        kept = MAX_BYTES // (len(rows[0][1]) + _ROW_OVERHEAD)

        def write(db: sqlite3.Connection) -> None:
            with db:
                db.executemany("REPLACE INTO answers VALUES (?, ?)", rows)
                db.execute("DELETE FROM answers WHERE rowid <= (SELECT max(rowid) FROM answers) - ?", [kept])

        self._run(write)

    def _run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        with self._lock:
            for may_rebuild in True, True, False:  # two processes that create the file at once may collide
                try:
                    return work(self._connection())
                except (OSError, sqlite3.Error, UnicodeDecodeError) as error:
                    self._recover(error, may_rebuild)
            return work(self._connection())

    def _recover(self, error: Exception, may_rebuild: bool) -> None:
        self._close()
        if may_rebuild and is_damage(error):
            log.warning("The cache %s is damaged, so it is started anew.", self._path)
            for suffix in "", "-wal", "-shm":
                with suppress(OSError):
                    Path(f"{self._path}{suffix}").unlink()
        elif not may_rebuild:
            log.warning(
                "Answers can't be kept in %s (%s), so a later run will pay for them again. "
                "Set MPD_CACHE to a folder that can be written.",
                *(self._path, error),
            )
            self._on_disk = False

    def _connection(self) -> sqlite3.Connection:
        if self._db is None:
            if self._on_disk:
                create_private_file(self._path)
            name = self._path if self._on_disk else _IN_MEMORY
            self._db = sqlite3.connect(name, timeout=60, check_same_thread=False)
            self._db.execute("PRAGMA journal_mode=WAL")
            self._db.execute("PRAGMA synchronous=NORMAL")
            self._db.execute("CREATE TABLE IF NOT EXISTS answers (key BLOB PRIMARY KEY, vector BLOB)")
        return self._db

    def _close(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None


def _release_all() -> None:
    for store in list(_stores):
        store.release()


_stores: WeakSet[Store] = WeakSet()
if hasattr(os, "register_at_fork"):  # a connection that crosses a fork can corrupt its database
    os.register_at_fork(before=_release_all)
