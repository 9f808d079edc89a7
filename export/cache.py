"""The on-disk cache, in which each model is built once for each precision."""

import functools
import logging
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from mpd.encoders.cached import cache_folder
from mpd.encoders.opening import choose_precision, is_url
from mpd.encoders.source import ModelSource, find_model
from mpd.encoders.stored import MANIFEST, check_encoder, read_spec
from mpd.errors import MPDError
from mpd.export.check import MismatchError
from mpd.files import Scratch, staged
from mpd.manifest import value_hash

BUILD = 4  # part of the cache key: raise it when export writes different graphs or weights

log = logging.getLogger("mpd")
_temporary_cache = functools.cache(Scratch)  # lasts until the process ends


def cached_array(path: Path, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Read an array from the cache. If it is missing or damaged, compute it, and store it if possible."""
    with suppress(OSError, SafetensorError, ValueError):
        ((checksum, values),) = load_file(path).items()
        if checksum == _checksum(values):
            return values
    values = np.ascontiguousarray(compute())
    try:
        with staged(path) as new:
            save_file({_checksum(values): values}, new)
    except MPDError as error:
        log.warning("%s Continuing without the cache.", error)
    return values


def _checksum(values: np.ndarray) -> str:
    return f"{values.dtype}{values.shape}{zlib.crc32(values.data)}"


def _folder(source: ModelSource, precision: str) -> Path:
    key = value_hash([source.name, source.revision, source.with_head, BUILD])[:12]
    return cache_folder() / f"{Path(source.name).name}-{precision}-{key}"


def cached_encoder(source: ModelSource, precision: str) -> Path:
    """Return the encoder's folder, building it if it is missing or damaged.

    If the cache is full or read-only, the encoder is built in a temporary folder instead.
    """
    folder = _folder(source, precision)
    if _is_intact(folder):  # checked before locking, because a read-only cache can't be locked
        return folder
    try:
        return _build(source, precision, folder)
    except (OSError, MPDError) as error:
        if isinstance(error, MPDError) and not str(error).startswith("Can't write"):
            raise
        cause = getattr(error.__cause__ or error, "strerror", None) or error.__cause__ or error
    temporary = _temporary_cache().path / folder.name
    if not temporary.exists():
        log.warning(
            "Can't write to the cache, %s (%s), so %s is built for this run only. "
            "Set MPD_CACHE to a folder that can be written and has room.",
            folder.parent,
            cause,
            source.name,
        )
    return _build(source, precision, temporary)


def _build(source: ModelSource, precision: str, folder: Path) -> Path:
    from filelock import FileLock  # slow to import, as is the next

    from mpd.export.encoder import build_encoder, read_model

    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not _is_intact(folder):  # another process may have built it meanwhile
            log.info("Building %s in %s. This is done once.", source.name, precision)
            log.info("Self-check: %s.", build_encoder(read_model(source), precision, folder))
    return folder


def _is_intact(folder: Path) -> bool:
    try:
        check_encoder(folder)
    except MPDError:
        return False
    return True


def locate_encoder(model: str, precision: str, device: str, with_head: bool = False) -> str:
    """Return the folder or URL of `model`'s encoder, building it if need be. See `ModelSource.with_head`."""
    if is_url(model):
        return model
    if Path(model, MANIFEST).exists():
        if precision not in ("auto", built := read_spec(Path(model)).precision):
            raise MPDError(f"{model} was exported in {built}, not {precision}. Export the model again.")
        return str(Path(model).resolve())
    source = replace(find_model(model), with_head=with_head)
    chosen = choose_precision(precision, device, source.architecture())
    return str(
        _int8_or_fp32(source) if (precision, chosen) == ("auto", "int8") else cached_encoder(source, chosen)
    )


def _int8_or_fp32(source: ModelSource) -> Path:
    """A model that int8 changes too much runs in fp32. The cache notes that, so int8 is tried only once."""
    refused = Path(f"{_folder(source, 'int8')}.refused")
    if not refused.exists():
        try:
            return cached_encoder(source, "int8")
        except MismatchError:
            with suppress(OSError):
                refused.touch()
    log.warning("int8 changes %s too much, so it runs in fp32, which is slower.", source.name)
    return cached_encoder(source, "fp32")
