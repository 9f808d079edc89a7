"""The names of a classifier folder's files, and its manifest. docs/folder.md describes the format."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from mpd.encoders import stored
from mpd.encoders.opening import is_url
from mpd.errors import MPDError
from mpd.inference.model import MAX_STAGES
from mpd.manifest import REMEDY, check_files, read_manifest
from mpd.tasks.label_space import LabelSpace
from mpd.tasks.task import MAX_TEMPLATES, Task

FORMAT = 3
MANIFEST, CARD = "classifier.json", "README.md"
HEAD, HEAD_GRAPH, NOVELTY = "head.safetensors", "head.onnx", "novelty.safetensors"
SEEN, LEXICAL = "seen.safetensors", "lexical.safetensors"
# Each is a .json file of texts and a .safetensors file of arrays. Only formats 1 and 2 have the first two.
EXAMPLES, POOL, DEMONSTRATIONS = "examples", "unlabelled_examples", "demonstrations"


def _numbered(name: str, count: int) -> list[str]:
    return [name, *(f"{name}-{number}" for number in range(2, count + 1))]


ENCODERS = _numbered("encoder", MAX_STAGES * MAX_TEMPLATES)
DEMONSTRATION_ENCODERS = _numbered("demonstration_encoder", MAX_STAGES)
CHECKPOINTS = _numbered("checkpoint", MAX_TEMPLATES)
STAGES = ["", *(f"stage-{number}/" for number in range(2, MAX_STAGES + 1))]  # what a stage's paths start with

OURS = {
    *(MANIFEST, HEAD, HEAD_GRAPH, NOVELTY, SEEN, LEXICAL),
    *(f"{rows}.{kind}" for rows in (EXAMPLES, POOL, DEMONSTRATIONS) for kind in ("json", "safetensors")),
    *ENCODERS,
    *DEMONSTRATION_ENCODERS,
    *CHECKPOINTS,
    *(stage.rstrip("/") for stage in STAGES[1:]),
}

StageEntry = dict[str, Any]  # what the manifest says of a stage, in one form for every format

# What older formats have no entry for.
_DEFAULTS: StageEntry = {
    "descriptions": [],
    "threshold": None,
    "max_novelty": None,
    "margin": None,
    "discounts_novel": False,
    "matrix": False,
    "rows": None,
    "promise": None,
    "text_columns": [],
}


def read_stages(folder: Path) -> list[StageEntry]:
    """The stages, once every file of the folder is known to be whole."""
    with reading(folder):
        stages = listed_stages(folder)
        check_files(folder, stages[0]["files"])
        for name in encoders_of(stages):
            if not is_url(name):
                stored.check_encoder(folder / name)
    return stages


def listed_stages(folder: Path) -> list[StageEntry]:
    """From the manifest alone. Each has the whole folder's `format`, `files` and `hash`."""
    if not (folder / MANIFEST).is_file():
        what = f"has no {MANIFEST}, so it is not a classifier folder"
        raise MPDError(
            f"{folder} {what if folder.exists() else 'does not exist'}. "
            "Make one with: mpd train TRAIN --out FOLDER"
        )
    first = read_manifest(folder / MANIFEST, FORMAT)
    shared = {name: first[name] for name in ("format", "files", "hash")}
    stages = [_DEFAULTS | values | shared for values in (first, *first.get("later_stages", ()))]
    if len(stages) > len(STAGES):
        raise MPDError(f"{folder} has {len(stages)} stages, and a cascade has at most {len(STAGES)}.")
    for name in encoders_of(stages):
        if not is_url(name) and name not in (*ENCODERS, *DEMONSTRATION_ENCODERS):
            raise MPDError(f"{folder} names an encoder outside itself, {name}. {REMEDY}")
    return stages


def label_space(stage: StageEntry) -> LabelSpace:
    task, kind = Task(**stage["task"]), stage["head"]["kind"]
    return LabelSpace.of(
        kind, stage["classes"], task.exact_labels, task.ordered, task.hierarchy, task.none_label
    )


def encoders_of(stages: list[StageEntry]) -> list[str]:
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
