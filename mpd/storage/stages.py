"""What a folder's manifest says of each stage, in one form for every format. Nothing here runs a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from mpd.encoders import stored
from mpd.encoders.opening import is_url
from mpd.errors import MPDError
from mpd.manifest import REMEDY, check_files, read_manifest
from mpd.storage import names

Stage = dict[str, Any]

# What older formats have no entry for.
_DEFAULTS: Stage = {
    "descriptions": [],
    "threshold": None,
    "max_novelty": None,
    "margin": None,
    "matrix": False,
    "rows": None,
    "promise": None,
    "text_columns": [],
}


def read_stages(folder: Path) -> list[Stage]:
    """The stages, once every file of the folder is known to be whole."""
    with reading(folder):
        stages = listed_stages(folder)
        check_files(folder, stages[0]["files"])
        for name in encoders_of(stages):
            if not is_url(name):
                stored.check_encoder(folder / name)
    return stages


def listed_stages(folder: Path) -> list[Stage]:
    """From the manifest alone. Each has the whole folder's `format`, `files` and `hash`."""
    if not (folder / names.MANIFEST).is_file():
        what = f"has no {names.MANIFEST}, so it is not a classifier folder"
        raise MPDError(
            f"{folder} {what if folder.exists() else 'does not exist'}. "
            "Make one with: mpd train TRAIN --out FOLDER"
        )
    first = read_manifest(folder / names.MANIFEST, names.FORMAT)
    shared = {name: first[name] for name in ("format", "files", "hash")}
    stages = [_DEFAULTS | values | shared for values in (first, *first.get("later_stages", ()))]
    if len(stages) > len(names.STAGES):
        raise MPDError(f"{folder} has {len(stages)} stages, and a cascade has at most {len(names.STAGES)}.")
    for name in encoders_of(stages):
        if not is_url(name) and name not in (*names.ENCODERS, *names.DEMONSTRATION_ENCODERS):
            raise MPDError(f"{folder} names an encoder outside itself, {name}. {REMEDY}")
    return stages


def encoders_of(stages: list[Stage]) -> list[str]:
    """Each one's folder or URL, once."""
    entries = [entry for stage in stages for entry in (*stage["readers"], stage["demonstrations"]) if entry]
    return list(dict.fromkeys(entry["encoder"] for entry in entries))


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """A folder may come from anybody, so whatever is wrong with it becomes one line."""
    try:
        yield
    except MPDError:
        raise
    except OSError as error:
        raise MPDError(f"Can't read {error.filename or folder}: {error.strerror or error}.") from error
    except (LookupError, TypeError, ValueError, AttributeError, SafetensorError) as error:
        raise MPDError(f"{folder} is not as mpd writes a classifier ({error!r}). {REMEDY}") from error
