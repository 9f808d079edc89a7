"""Resolves a model's name to a folder or a commit on the hub, without loading the model."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpd.errors import MPDError, require
from mpd.manifest import file_hash, value_hash
from mpd.network import hub

_LFS_POINTER = b"version https://git-lfs."


class FetchError(MPDError):
    """A file could not be downloaded, and the hub did not say that it is absent."""


@dataclass(frozen=True)
class ModelSource:
    name: str  # as it is shown and recorded
    path: str  # a name on the hub, or a folder
    revision: str  # the hub's commit, or the hash of the folder's files
    snapshot: Path | None = None  # the commit's folder in the hub's cache, if the hub is not available

    @property
    def hub_revision(self) -> str | None:
        return None if Path(self.path).is_dir() else self.revision

    def from_pretrained(self, loader: Any, **options: Any) -> Any:
        """Load the model's config, tokenizer or weights with one of transformers' Auto classes."""
        if self.snapshot:
            return loader.from_pretrained(str(self.snapshot), **options)
        return loader.from_pretrained(self.path, revision=self.hub_revision, **options)

    def read_json(self, file: str) -> Any:
        """One of the model's files, or None if it has no such file."""
        path = Path(self.path, file)
        if self.hub_revision:
            try:
                path = hub.download(self.path, file, self.revision, offline=self.snapshot is not None)
            except hub.HubError as error:
                if error.absent:
                    return None
                raise _fetch_error(self.path, file, error) from error
        return json.loads(path.read_bytes()) if path.is_file() else None

    def architecture(self) -> str | None:
        """transformers' model_type, or None if the file is unreadable, which loading will explain."""
        try:
            return self.read_json("config.json")["model_type"]
        except (KeyError, TypeError, ValueError):
            return None

    def lfs_pointers(self) -> list[str]:
        """The files that are stubs, as `git clone` leaves them where Git LFS is not installed."""
        small = [path for path in _files(Path(self.path)) if path.stat().st_size < 1024]
        return [path.name for path in small if path.read_bytes().startswith(_LFS_POINTER)]


def find_model(name: str, revision: str | None = None) -> ModelSource:
    """Find a model in a folder, or on the hub at `revision` (by default its newest)."""
    require("train", "torch", "transformers", "onnx")
    if (folder := Path(name)).is_dir():
        if not (folder / "config.json").is_file():
            raise MPDError(f"{name} is not a model's folder: it has no config.json.")
        return ModelSource(name, name, value_hash([file_hash(path) for path in _files(folder)]))
    try:
        config, offline = hub.download_first(name, "config.json", revision, retry=True)
    except hub.HubError as error:
        if not error.absent:
            raise _fetch_error(name, "config.json", error) from error
        raise MPDError(
            f"Can't find the model {name}, as a folder or on the Hugging Face hub. Check the name. "
            "For a private model, log in with: hf auth login"
        ) from error
    return ModelSource(name, name, config.parent.name, config.parent if offline else None)


def _files(folder: Path) -> list[Path]:
    """The files that can affect the model: its own, and the settings of a sentence model's modules."""
    return sorted(path for path in [*folder.glob("*"), *folder.glob("[0-9]_*/config.json")] if path.is_file())


def _fetch_error(name: str, file: str, error: hub.HubError) -> MPDError:
    if error.gated:
        return MPDError(
            f"{name} is a gated model. Accept its terms on the Hugging Face hub, "
            "then log in with: hf auth login"
        )
    return FetchError(f"Can't fetch {file} of {name}: {error}. You can also give the path of a folder.")
