"""Writing a classifier folder."""

import json
import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from mpd.encoders import stored
from mpd.encoders.hosted import TextEncoder
from mpd.encoders.opening import is_url
from mpd.errors import MPDError
from mpd.files import check_target, claimed, keep_others, staged
from mpd.inference.hosted import LLM
from mpd.inference.model import Model
from mpd.inference.novelty import Novelty
from mpd.inference.reader import Reader
from mpd.inference.stage import Stage
from mpd.manifest import write_manifest
from mpd.storage import card
from mpd.storage.folder import (
    CARD,
    CHECKPOINTS,
    DEMONSTRATION_ENCODERS,
    DEMONSTRATIONS,
    ENCODERS,
    EXAMPLES,
    FORMAT,
    HEAD,
    HEAD_GRAPH,
    LEXICAL,
    MANIFEST,
    NOVELTY,
    OURS,
    POOL,
    SEEN,
    STAGES,
    StageEntry,
    encoders_of,
    listed_stages,
    read_stages,
    reading,
)
from mpd.storage.head_arrays import flatten
from mpd.storage.loading import being_replaced, read_novelties
from mpd.storage.rows import Hashes, check_data_folder, data_folder, remove_rows, row_files, write_rows

log = logging.getLogger("mpd")


@contextmanager
def output_folder(folder: Path, overwrite: bool) -> Iterator[None]:
    """Claim the folder that a command will save, before the slow part and before reading what it replaces."""
    with claimed(folder), being_replaced(folder):
        check_target(folder, overwrite, MANIFEST)
        check_data_folder(folder)
        yield


def save_classifier(model: Model, folder: Path, overwrite: bool = False, keep_examples: bool = True) -> float:
    """Write the classifier into `folder` and, with `keep_examples`, its rows into `DIR.data` beside it.

    Returns the largest difference between a head's scores and those of the ONNX graph written for it.
    """
    if not keep_examples and any(stage.embedder.first.demonstrations for stage in model.stages):
        raise MPDError("Demonstrations are training rows, so this classifier can't be saved without them.")
    if not keep_examples and any(stage.recipe == LLM and stage.examples for stage in model.stages):
        raise MPDError("The LLM is shown training rows, so this classifier can't be saved without them.")
    data = data_folder(folder)
    with output_folder(folder, overwrite):
        replaced = _row_files(folder, data)
        with staged(folder) as new:
            error = write_classifier(model, new, data if keep_examples else None)
            (new / CARD).write_text(card.model_card(model, folder.resolve().name), encoding="utf-8")
            stale = {CARD} if card.is_unedited(folder / CARD) else set()
            keep_others(folder, new, OURS | stale)
        if not (model.missing_rows and keep_examples):  # rows that could not be read may yet be rescued
            remove_rows(replaced - _row_files(folder, data), data)
    return error


def write_classifier(model: Model, folder: Path, data: Path | None = None) -> float:
    """Fill an empty folder. The training rows go into `data`, or nowhere.

    The first stage lies at the folder's top, with the encoders of all.
    """
    stages, encoders = list(zip(model.stages, STAGES, strict=False)), dict[str, str]()
    entries = [_write_stage(stage, folder, prefix, encoders) for stage, prefix in stages]
    error = max(_write_graph(stage, folder / prefix / HEAD_GRAPH) for stage, prefix in stages)
    _write_arrays(vars(model.seen), folder / SEEN)
    entries[0] |= asdict(model.limits) | {"text_columns": list(model.text_columns), "matrix": model.matrix}
    for entry, stage in zip(entries, model.stages, strict=True):
        entry["rows"] = _write_training_rows(model, stage, data)
    _write_manifest(folder, entries)
    return error


def copy_classifier(source: Path, target: Path) -> None:
    """Copy a folder of any format without its training rows or the user's own files. No model is run."""
    stages = read_stages(source)
    private = {f"{name}.{ending}" for name in (EXAMPLES, POOL) for ending in ("json", "safetensors")}
    target.mkdir(parents=True)
    for name in stages[0]["files"]:
        if Path(name).name not in private:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, target / name)
    for name in encoders_of(stages):
        if not is_url(name):
            stored.copy_encoder(source / name, target / name)
    if stages[0]["format"] == FORMAT:
        shutil.copyfile(source / MANIFEST, target / MANIFEST)
    else:
        for prefix, novelty in zip(STAGES, read_novelties(source), strict=False):
            _write_novelty(novelty, target / prefix)
        whole = "format", "files", "hash", "later_stages"
        _write_manifest(target, [{k: v for k, v in stage.items() if k not in whole} for stage in stages])
    if any(stage["demonstrations"] for stage in stages):
        _warn_of_demonstrations()


def _write_manifest(folder: Path, stages: list[dict[str, Any]]) -> None:
    encoders = set(encoders_of(stages))  # each lists its own files
    files = [path for path in folder.rglob("*") if path.is_file() and path.parent.name not in encoders]
    write_manifest(folder / MANIFEST, FORMAT, stages[0] | {"later_stages": stages[1:]}, files)


def _write_training_rows(model: Model, stage: Stage, data: Path | None) -> dict[str, Hashes] | None:
    """Returns the manifest's entry, which is empty if the rows are left out, and None if there are none."""
    held = {} if stage.examples is None else {"examples": stage.examples}
    if stage.pool:
        held["unlabelled"] = stage.pool
    if model.calibration and stage is model.first:
        held["calibration"] = model.calibration
    if not held and not model.missing_rows:
        return None
    return {kind: write_rows(found, kind, data) for kind, found in held.items()} if data else {}


def _row_files(folder: Path, data: Path) -> set[Path]:
    """The files in `data` that the classifier in `folder` uses, if there is a readable one."""
    try:
        with reading(folder):
            entries = [entry for stage in listed_stages(folder) for entry in (stage["rows"] or {}).items()]
            return {path for kind, hashes in entries for path in row_files(kind, hashes, data).values()}
    except MPDError:
        return set()


def _write_novelty(novelty: Novelty | None, folder: Path) -> None:
    if novelty:
        _write_arrays(vars(novelty.profile.anonymised()), folder / NOVELTY)


def _warn_of_demonstrations() -> None:
    log.warning(
        "This classifier shows training rows as demonstrations, so it holds their texts, and so does every "
        "copy of it. Share it only with people who may read them."
    )


def _write_stage(stage: Stage, root: Path, prefix: str, encoders: dict[str, str]) -> StageEntry:
    """Write the stage's files, and return its entry in the manifest."""
    folder, first = root / prefix, stage.embedder.first
    folder.mkdir(exist_ok=True)
    arrays, head = flatten(stage.head)
    _write_arrays(arrays, folder / HEAD)
    _write_novelty(stage.novelty, folder)
    if stage.lexical:
        _write_arrays(vars(stage.lexical), folder / LEXICAL)
    if shown := first.demonstrations:
        values = {"texts": shown.texts, "draws": shown.draws, "seed": shown.seed}
        (folder / f"{DEMONSTRATIONS}.json").write_text(json.dumps(values))
        _write_arrays(
            {"classes": shown.classes, "vectors": shown.vectors}, folder / f"{DEMONSTRATIONS}.safetensors"
        )
        _warn_of_demonstrations()
    _copy_checkpoints(stage, folder)
    return {
        "classes": stage.head.space.classes,
        "descriptions": list(stage.descriptions.items()),  # as pairs, since a class need not be a string
        "pairs": stage.embedder.pairs,
        "windows": stage.embedder.windows,
        "discounts_novel": stage.discounts_novel,
        "margin": stage.min_margin,
        "task": asdict(stage.task.of(stage.head.space)),
        "recipe": stage.recipe,
        "seed": stage.seed,
        "choices": stage.choices,
        "head": head,
        "readers": [_write_reader(reader, root, ENCODERS, encoders) for reader in stage.embedder.readers],
        "demonstrations": first.retriever
        and _write_reader(first.retriever, root, DEMONSTRATION_ENCODERS, encoders),
    }


def _write_reader(reader: Reader, root: Path, names: list[str], encoders: dict[str, str]) -> dict[str, Any]:
    """Copy its encoder under the first free one of `names`, unless its hash is in `encoders` already."""
    spec = reader.encoder.spec
    if not is_url(reader.location) and spec.hash not in encoders:
        encoders[spec.hash] = next(name for name in names if name not in encoders.values())
        _copy_encoder(reader, root / encoders[spec.hash])
    return {
        "encoder": reader.location if is_url(reader.location) else encoders[spec.hash],
        "hash": spec.hash,
        "model": spec.model,
        "revision": spec.revision,
        "precision": spec.precision,
        "max_length": reader.max_length,
        "tidy": reader.tidy,
        "preparation": asdict(reader.preparation),
        "text_prefix": reader.text_prefix,
        "layouts": list(map(asdict, reader.layouts)),
    }


def _write_graph(stage: Stage, path: Path) -> float:
    """The graph is only for other programs, so an installation with no `onnx` leaves it out."""
    if find_spec("onnx") is None:
        return 0.0
    from mpd.export.head import export_head

    readers = stage.embedder.readers
    templates = sum(len(layout.masks) for reader in readers for layout in reader.layouts)
    return export_head(stage.head, [one.encoder.spec for one in readers], templates, path, stage.lexical)


def _write_arrays(arrays: Mapping[str, np.ndarray], path: Path) -> None:
    save_file({name: np.ascontiguousarray(values) for name, values in arrays.items()}, path)


def _is_in_place(reader: Reader) -> bool:
    """Whether the folder that the reader came from still holds its encoder."""
    try:
        return stored.read_spec(Path(reader.location)).hash == reader.encoder.spec.hash
    except MPDError:
        return False


def _copy_encoder(reader: Reader, target: Path) -> None:
    if _is_in_place(reader):
        stored.copy_encoder(Path(reader.location), target)
    elif isinstance(reader.encoder, stored.StoredEncoder | TextEncoder):
        reader.encoder.copy(target)
    else:
        raise MPDError(
            f"The encoder in {reader.location} has been replaced. Load or train the classifier again."
        )


def _copy_checkpoints(stage: Stage, folder: Path) -> None:
    pairs = list(zip(stage.checkpoints, stage.embedder.readers, strict=False))
    if not all(checkpoint.is_dir() and _is_in_place(reader) for checkpoint, reader in pairs):
        log.warning(
            "The tuned weights in %s are gone. This copy gives the same answers, but can't change precision.",
            stage.checkpoints[0],
        )
        return
    for checkpoint, name in zip(stage.checkpoints, CHECKPOINTS, strict=False):
        for source in filter(Path.is_file, checkpoint.rglob("*")):  # copytree would copy read-only modes too
            target = folder / name / source.relative_to(checkpoint)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
