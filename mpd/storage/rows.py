"""`DIR.data`: the training rows of the classifier in `DIR`, which only their owner can read.

A file is named after its hash, which the classifier's manifest records. New files therefore never replace
those of the classifier that is being overwritten, and a run that is killed leaves that one whole.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from mpd.dataset import Dataset
from mpd.encoders.held import HeldFile
from mpd.errors import MPDError
from mpd.texts import Text

SUFFIX = ".data"
_IGNORE, _PARTIAL = ".gitignore", ".partial"
_SHA256 = re.compile("[0-9a-f]{64}")

Hashes = dict[str, str]  # the SHA-256 of a set of rows' "json" file and of its "safetensors" file


def data_folder(folder: Path) -> Path:
    folder = folder.resolve()
    return folder.parent / (folder.name + SUFFIX)


def is_data_folder(path: Path) -> bool:
    return path.name.endswith(SUFFIX) and (path / _IGNORE).is_file()


def without_data_folders(names: Sequence[str]) -> Sequence[str]:
    """A glob such as `models/*` matches each classifier's `DIR.data` too."""
    return [name for name in names if not is_data_folder(Path(name))] or names


def check_data_folder(folder: Path) -> None:
    """Refuse to write rows into a `DIR.data` that is something else of the user's."""
    data = data_folder(folder)
    if data.exists() and not is_data_folder(data) and not (data.is_dir() and not any(data.iterdir())):
        raise MPDError(
            f"{data} is in the way: the training rows of {folder} go there. Choose another folder."
        )


def write_rows(rows: Dataset, kind: str, data: Path) -> Hashes:
    """Write the texts, labels and features into `data`, and return the files' hashes."""
    data.mkdir(mode=0o700, exist_ok=True)
    data.chmod(0o700)
    _write_private(data / _IGNORE, b"*\n")
    values = {"texts": rows.texts, "labels": rows.labels, "weights": rows.weights}
    contents = {
        "json": json.dumps(values, default=np.generic.item).encode(),
        "safetensors": save({name: np.ascontiguousarray(values) for name, values in rows.features.items()}),
    }
    hashes = {extension: sha256(content).hexdigest() for extension, content in contents.items()}
    for extension, path in row_files(kind, hashes, data).items():
        _write_private(path, contents[extension])
    return hashes


def read_rows(kind: str, hashes: Hashes, data: Path) -> Dataset:
    files = {
        extension: HeldFile(path, hashes[extension])
        for extension, path in row_files(kind, hashes, data).items()
    }
    return stored_rows(files["json"], files["safetensors"])


def row_files(kind: str, hashes: Hashes, data: Path) -> dict[str, Path]:
    if not (kind.isalpha() and all(map(_SHA256.fullmatch, hashes.values()))):
        raise ValueError(f"bad entry for the rows {kind!r}")
    return {ending: data / f"{kind}-{hashes[ending][:16]}.{ending}" for ending in ("json", "safetensors")}


def remove_rows(files: Iterable[Path], data: Path) -> None:
    """Delete these files, and `data` too if it then holds no rows."""
    with suppress(OSError):
        for path in (*files, data / _PARTIAL):
            path.unlink(missing_ok=True)
        if os.listdir(data) == [_IGNORE]:
            (data / _IGNORE).unlink()
            data.rmdir()


def stored_rows(texts: HeldFile, features: HeldFile) -> Dataset:
    values = json.loads(texts.read())
    labels, weights = values["labels"] or [], values.get("weights", [])
    return Dataset(json_texts(values["texts"]), labels, _LazyFeatures(features), weights=weights)


class _LazyFeatures(Mapping[str, np.ndarray]):
    """Features that are read on first use, as they may be large and scoring never needs them."""

    def __init__(self, file: HeldFile) -> None:
        self._arrays = cache(lambda: load(file.read()))

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays())

    def __len__(self) -> int:
        return len(self._arrays())


def json_texts(rows: list[Any]) -> list[Text]:
    """Texts as JSON holds them, in which a pair is a list."""
    return [row if isinstance(row, str) else tuple(row) for row in rows]


def _write_private(path: Path, content: bytes) -> None:
    partial = path.with_name(_PARTIAL)
    partial.touch(mode=0o600)
    partial.write_bytes(content)
    partial.replace(path)
