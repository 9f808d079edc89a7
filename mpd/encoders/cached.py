"""The feature cache: an encoder's outputs in SQLite, so that no text is encoded twice."""

import hashlib
import logging
import os
import sqlite3
import time
import zlib
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
from safetensors.numpy import load, save
from tokenizers import Tokenizer

from mpd.dataset import Features
from mpd.encoders import Encoder
from mpd.prompts import Prompts

MAX_BYTES = 4 << 30  # for each encoder; past it, the oldest rows are deleted
_FORMAT = 2  # in the file's name, so that several versions of mpd can share a cache
_CHUNK = 64  # rows between two commits, which is all that a killed process loses
# SQLite's codes for a database that can't be used now. Any other error means that it is damaged.
_UNAVAILABLE = ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_READONLY", "SQLITE_CANTOPEN", "SQLITE_BUSY")

log = logging.getLogger("mpd")


def cache_folder() -> Path:
    return Path(
        os.environ.get("MPD_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mpd")
    )


class CachedEncoder:
    """Wraps an encoder. A damaged cache is rebuilt, and one that can't be written is skipped.

    Rows are keyed by a hash of their tokens, so the cache holds no text. A text can be partly recovered from
    its features, though, so only the owner may read the folder.
    """

    def __init__(self, encoder: Encoder, folder: Path) -> None:
        self.encoder, self.spec, self.token_budget = encoder, encoder.spec, encoder.token_budget
        self.device, self.url, self.queries = "cpu", encoder.url, 0
        self.word_rows, self.neighbours = encoder.word_rows, encoder.neighbours
        self.seconds = 0.0  # CPU time spent in `encode`
        self._path, self._usable = folder / f"{self.spec.hash[:16]}-{_FORMAT}.sqlite", True

    @property
    def tokenizer(self) -> Tokenizer:
        return self.encoder.tokenizer

    def encode(self, prompts: Prompts) -> Features:
        start = time.process_time()
        features = self._encode(prompts, may_rebuild=True)
        self.seconds += time.process_time() - start
        return features

    def _encode(self, prompts: Prompts, may_rebuild: bool) -> Features:
        if not self._usable:
            return self.encoder.encode(prompts)
        try:
            return self._encode_through_cache(prompts)
        except (OSError, sqlite3.Error, UnicodeDecodeError) as error:  # the last is from a damaged schema
            if may_rebuild and is_damage(error):
                log.warning("The feature cache %s is damaged, so it is rebuilt.", self._path)
                self._delete()
            else:
                log.warning("Features will not be kept for later commands: %s (%s).", self._path, error)
                self._usable = False
        return self._encode(prompts, may_rebuild=False)

    def _encode_through_cache(self, prompts: Prompts) -> Features:
        create_private_file(self._path)
        order = np.argsort(prompts.lengths)
        found: dict[int, Features] = {}
        with closing(sqlite3.connect(self._path, timeout=600)) as db:
            db.execute("PRAGMA journal_mode=WAL")
            db.execute("PRAGMA synchronous=NORMAL")
            db.execute("CREATE TABLE IF NOT EXISTS rows (key BLOB PRIMARY KEY, features BLOB)")
            for rows in np.split(order, range(_CHUNK, len(order), _CHUNK)):
                found |= zip(rows.tolist(), self._encode_chunk(db, prompts.take(rows)), strict=True)
        return {name: np.stack([found[row][name] for row in range(len(prompts))]) for name in found[0]}

    def _encode_chunk(self, db: sqlite3.Connection, prompts: Prompts) -> list[Features]:
        keys = [_key(prompts.take(slice(row, row + 1))) for row in range(len(prompts))]
        query = f"SELECT key, features FROM rows WHERE key IN ({', '.join('?' * len(keys))})"
        blobs = {key: blob for key, blob in db.execute(query, keys) if is_intact(key, blob)}
        if missing := [row for row, key in enumerate(keys) if key not in blobs]:
            fresh = self.encoder.encode(prompts.take(np.array(missing)))
            new = {}
            for at, row in enumerate(missing):
                content = save({name: values[at] for name, values in fresh.items()})
                new[keys[row]] = checksum(keys[row], content) + content
            blobs |= new
            with db:
                db.executemany("REPLACE INTO rows VALUES (?, ?)", new.items())
                kept = MAX_BYTES // len(blobs[keys[0]])
                db.execute("DELETE FROM rows WHERE rowid <= (SELECT max(rowid) FROM rows) - ?", [kept])
        return [load(blobs[key][4:]) for key in keys]

    def _delete(self) -> None:
        for suffix in ("", "-wal", "-shm"):
            with suppress(OSError):
                Path(f"{self._path}{suffix}").unlink()


def create_private_file(path: Path) -> None:
    """SQLite gives its journal files the mode of the database."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    path.parent.chmod(0o700)
    with suppress(FileExistsError):  # opening and closing it would drop other threads' locks on it
        path.touch(0o600, exist_ok=False)


def is_damage(error: Exception) -> bool:
    """Whether a database is damaged, rather than full, busy or read-only."""
    return not (isinstance(error, OSError) or getattr(error, "sqlite_errorname", "").startswith(_UNAVAILABLE))


def _key(row: Prompts) -> bytes:
    return hashlib.sha256(b"".join(array.tobytes() for array in vars(row).values())).digest()


def checksum(key: bytes, content: bytes) -> bytes:
    """Four bytes that are stored before a row's features, because SQLite does not check its values."""
    return zlib.crc32(content, zlib.crc32(key)).to_bytes(4, "little")


def is_intact(key: object, blob: object) -> bool:
    return isinstance(key, bytes) and isinstance(blob, bytes) and blob[:4] == checksum(key, blob[4:])
