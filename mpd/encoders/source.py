"""Resolves a model's name to a folder or a commit on the hub, without loading the model."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpd.encoders.config import architecture_of
from mpd.errors import MPDError
from mpd.manifest import file_hash, value_hash
from mpd.network import hub

_LFS_POINTER = b"version https://git-lfs."
_UNREADABLE = AttributeError, LookupError, RecursionError, TypeError, ValueError  # from a damaged config
_MODULE_FILES = "config.json", "model.safetensors", "pytorch_model.bin"


class FetchError(MPDError):
    """A file could not be downloaded, and the hub did not say that it is absent."""


@dataclass(frozen=True)
class ModelSource:
    name: str  # as it is shown and recorded
    path: str  # a name on the hub, or a folder
    revision: str  # the hub's commit, or the hash of the folder's files
    snapshot: Path | None = None  # the commit's folder in the hub's cache, if the hub is not available
    with_head: bool = False  # a `...ForSequenceClassification` model is read up to its last layer

    @property
    def hub_revision(self) -> str | None:
        return None if Path(self.path).is_dir() else self.revision

    def from_pretrained(self, loader: Any, **options: Any) -> Any:
        """Load the model's config, tokenizer or weights with one of transformers' Auto classes."""
        options["trust_remote_code"] = False  # left unset, transformers would ask whether to run it
        if self.snapshot:
            return loader.from_pretrained(str(self.snapshot), **options)
        return loader.from_pretrained(self.path, revision=self.hub_revision, **options)

    def file(self, name: str, optional: bool = False) -> Path | None:
        """One of the model's files, downloaded if need be, or None if it has no such file.

        While the hub is not available, an `optional` file that is not in its cache counts as absent.
        """
        if not self.hub_revision:
            return path if (path := Path(self.path, name)).is_file() else None
        try:
            return hub.download(self.path, name, self.revision, offline=self.snapshot is not None)
        except hub.HubError as error:
            if error.absent or (optional and self.snapshot):
                return None
            raise _fetch_error(self.path, name, error) from error

    def read_json(self, file: str, optional: bool = False) -> Any:
        """The content of `file`, or None."""
        try:
            return json.loads(path.read_bytes()) if (path := self.file(file, optional)) else None
        except json.JSONDecodeError as error:
            raise MPDError(f"{file} of {self.name} is not valid JSON: {error}") from error

    def architecture(self) -> str | None:
        """The model's key in the registry of families, or None if loading will explain why there is none."""
        with suppress(*_UNREADABLE):
            return architecture_of(self.read_json("config.json"))
        return None

    def is_classifier(self) -> bool:
        """Whether it was saved as a `...ForSequenceClassification` model."""
        with suppress(*_UNREADABLE):
            return self.read_json("config.json")["architectures"][0].endswith("ForSequenceClassification")
        return False

    def lfs_pointers(self) -> list[str]:
        """The files that are stubs, as `git clone` leaves them where Git LFS is not installed."""
        small = [path for path in _files(Path(self.path)) if path.stat().st_size < 1024]
        return [path.name for path in small if path.read_bytes().startswith(_LFS_POINTER)]


def find_model(name: str, revision: str | None = None) -> ModelSource:
    """Find a model in a folder, or on the hub at `revision` (by default its newest)."""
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
    """The files that can affect the model: its own, and those of a sentence model's modules."""
    modules = [path for name in _MODULE_FILES for path in folder.glob(f"[0-9]_*/{name}")]
    return sorted(path for path in [*folder.glob("*"), *modules] if path.is_file())


def _fetch_error(name: str, file: str, error: hub.HubError) -> MPDError:
    if error.gated:
        return MPDError(
            f"{name} is a gated model. Accept its terms on the Hugging Face hub, "
            "then log in with: hf auth login"
        )
    return FetchError(f"Can't fetch {file} of {name}: {error}. You can also give the path of a folder.")
