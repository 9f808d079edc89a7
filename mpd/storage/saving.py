"""Writing a classifier folder."""

import json
import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from mpd.encoders import stored
from mpd.encoders.opening import is_url
from mpd.errors import MPDError
from mpd.files import check_target, claimed, keep_others, staged
from mpd.inference.novelty import Novelty
from mpd.inference.predictor import Predictor
from mpd.inference.reader import Reader
from mpd.inference.trained import Trained
from mpd.manifest import write_manifest
from mpd.storage import card, names, rows
from mpd.storage.head_arrays import flatten
from mpd.storage.loading import being_replaced, read_novelties
from mpd.storage.stages import encoders_of, listed_stages, read_stages, reading

log = logging.getLogger("mpd")


@contextmanager
def output_folder(folder: Path, overwrite: bool) -> Iterator[None]:
    """Claim the folder that a command will save, before the slow part and before reading what it replaces."""
    with claimed(folder), being_replaced(folder):
        check_target(folder, overwrite, names.MANIFEST)
        rows.check_data_folder(folder)
        yield


def save_classifier(
    trained: Trained, folder: Path, overwrite: bool = False, keep_examples: bool = True
) -> float:
    """Write the classifier into `folder` and, with `keep_examples`, its rows into `DIR.data` beside it.

    Returns the largest error of the heads' graphs, which are checked as they are written.
    """
    if not keep_examples and any(stage.readers[0].demonstrations for stage in trained.predictor.stages):
        raise MPDError("Demonstrations are training rows, so this classifier can't be saved without them.")
    data = rows.data_folder(folder)
    with output_folder(folder, overwrite):
        replaced = _row_files(folder, data)
        with staged(folder) as new:
            error = write_classifier(trained, new, data if keep_examples else None)
            (new / names.CARD).write_text(card.model_card(trained, folder.resolve().name), encoding="utf-8")
            stale = {names.CARD} if card.is_unedited(folder / names.CARD) else set()
            keep_others(folder, new, names.OURS | stale)
        if not (trained.missing_rows and keep_examples):  # rows that could not be read may yet be rescued
            rows.remove_rows(replaced - _row_files(folder, data), data)
    return error


def write_classifier(trained: Trained, folder: Path, data: Path | None = None) -> float:
    """Fill an empty folder. The training rows go into `data`, or nowhere.

    The first stage lies at the folder's top, with the encoders of all.
    """
    stages, encoders = list(zip(trained.stages, names.STAGES, strict=False)), _Encoders(folder)
    entries = [_write_stage(stage, folder / prefix, encoders) for stage, prefix in stages]
    error = max(_write_graph(stage.predictor, folder / prefix / names.HEAD_GRAPH) for stage, prefix in stages)
    for entry, stage in zip(entries, trained.stages, strict=True):
        entry["rows"] = _write_training_rows(stage, data)
    _write_manifest(folder, entries)
    return error


def copy_classifier(source: Path, target: Path) -> None:
    """Copy a folder of any format without its training rows or the user's own files. No model is run."""
    stages = read_stages(source)
    private = {
        f"{name}.{ending}" for name in (names.EXAMPLES, names.POOL) for ending in ("json", "safetensors")
    }
    target.mkdir(parents=True)
    for name in stages[0]["files"]:
        if Path(name).name not in private:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, target / name)
    for name in encoders_of(stages):
        if not is_url(name):
            stored.copy_encoder(source / name, target / name)
    if stages[0]["format"] == names.FORMAT:
        shutil.copyfile(source / names.MANIFEST, target / names.MANIFEST)
    else:
        for prefix, novelty in zip(names.STAGES, read_novelties(source), strict=False):
            _write_novelty(novelty, target / prefix)
        whole = "format", "files", "hash", "later_stages"
        _write_manifest(target, [{k: v for k, v in stage.items() if k not in whole} for stage in stages])
    if any(stage["demonstrations"] for stage in stages):
        _warn_of_demonstrations()


def _write_manifest(folder: Path, stages: list[dict[str, Any]]) -> None:
    encoders = set(encoders_of(stages))  # each lists its own files
    files = [path for path in folder.rglob("*") if path.is_file() and path.parent.name not in encoders]
    write_manifest(folder / names.MANIFEST, names.FORMAT, stages[0] | {"later_stages": stages[1:]}, files)


def _write_training_rows(stage: Trained, data: Path | None) -> dict[str, rows.Hashes] | None:
    """Returns the manifest's entry, which is empty if the rows are left out, and None if there are none."""
    kinds = {"examples": stage.examples, "unlabelled": stage.pool, "calibration": stage.calibration}
    held = {kind: found for kind, found in kinds.items() if found}
    if not held and not stage.missing_rows:
        return None
    return {kind: rows.write_rows(found, kind, data) for kind, found in held.items()} if data else {}


def _row_files(folder: Path, data: Path) -> set[Path]:
    """The files in `data` that the classifier in `folder` uses, if there is a readable one."""
    try:
        with reading(folder):
            entries = [entry for stage in listed_stages(folder) for entry in (stage["rows"] or {}).items()]
            return {path for entry in entries for path in rows.row_files(*entry, data).values()}
    except MPDError:
        return set()


def _write_novelty(novelty: Novelty | None, folder: Path) -> None:
    if novelty:
        _write_arrays(vars(novelty.familiar), folder / names.NOVELTY)


def _warn_of_demonstrations() -> None:
    log.warning(
        "This classifier shows training rows as demonstrations, so it holds their texts, and so does every "
        "copy of it. Share it only with people who may read them."
    )


class _Encoders:
    """Copies each encoder once, however many stages read through it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.names: dict[str, str] = {}  # by hash

    def entry(self, reader: Reader, choices: list[str]) -> dict[str, Any]:
        spec = reader.encoder.spec
        if not is_url(reader.location) and spec.hash not in self.names:
            self.names[spec.hash] = name = next(name for name in choices if name not in self.names.values())
            _copy_encoder(reader, self.folder / name)
        return {
            "encoder": reader.location if is_url(reader.location) else self.names[spec.hash],
            "hash": spec.hash,
            "model": spec.model,
            "revision": spec.revision,
            "precision": spec.precision,
            "max_length": reader.max_length,
            "tidy": reader.tidy,
            "preparation": asdict(reader.preparation),
            "layouts": list(map(asdict, reader.layouts)),
        }


def _write_stage(trained: Trained, folder: Path, encoders: _Encoders) -> dict[str, Any]:
    """Returns what the manifest says of the stage."""
    folder.mkdir(exist_ok=True)
    predictor, first = trained.predictor, trained.predictor.readers[0]
    arrays, head = flatten(predictor.head)
    _write_arrays(arrays, folder / names.HEAD)
    _write_novelty(predictor.novelty, folder)
    _write_arrays(vars(replace(trained, next_stage=None).seen), folder / names.SEEN)
    if shown := first.demonstrations:
        values = {"texts": shown.texts, "draws": shown.draws, "seed": shown.seed}
        (folder / f"{names.DEMONSTRATIONS}.json").write_text(json.dumps(values))
        arrays = {"classes": shown.classes, "vectors": shown.vectors}
        _write_arrays(arrays, folder / f"{names.DEMONSTRATIONS}.safetensors")
        _warn_of_demonstrations()
    _copy_checkpoints(trained, folder)
    return {
        "classes": predictor.classes,
        "descriptions": list(trained.descriptions.items()),  # as pairs, since a class need not be a string
        "pairs": predictor.pairs,
        "windows": predictor.windows,
        "threshold": predictor.threshold,
        "max_novelty": predictor.max_novelty,
        "promise": trained.promise and dict(trained.promise),
        "text_columns": list(trained.text_columns),
        "margin": predictor.handoff.margin if predictor.handoff else None,
        "task": asdict(trained.task),
        "recipe": trained.recipe,
        "seed": trained.seed,
        "choices": trained.choices,
        "matrix": trained.matrix,
        "head": head,
        "readers": [encoders.entry(reader, names.ENCODERS) for reader in predictor.readers],
        "demonstrations": first.retriever and encoders.entry(first.retriever, names.DEMONSTRATION_ENCODERS),
    }


def _write_graph(predictor: Predictor, path: Path) -> float:
    """The graph is only for other programs, so an installation with no `onnx` leaves it out."""
    if find_spec("onnx") is None:
        return 0.0
    from mpd.export.head import export_head

    specs = [reader.encoder.spec for reader in predictor.readers]
    templates = sum(len(layout.masks) for reader in predictor.readers for layout in reader.layouts)
    return export_head(predictor.head, specs, templates, path)


def _write_arrays(arrays: Mapping[str, np.ndarray], path: Path) -> None:
    save_file(
        {name: np.ascontiguousarray(values) for name, values in arrays.items() if values is not None}, path
    )


def _is_in_place(reader: Reader) -> bool:
    """Whether the folder that the reader came from still holds its encoder."""
    try:
        return stored.read_spec(Path(reader.location)).hash == reader.encoder.spec.hash
    except MPDError:
        return False


def _copy_encoder(reader: Reader, target: Path) -> None:
    if _is_in_place(reader):
        stored.copy_encoder(Path(reader.location), target)
    elif isinstance(reader.encoder, stored.StoredEncoder):
        reader.encoder.copy(target)
    else:
        raise MPDError(
            f"The encoder in {reader.location} has been replaced. Load or train the classifier again."
        )


def _copy_checkpoints(trained: Trained, folder: Path) -> None:
    pairs = list(zip(trained.checkpoints, trained.predictor.readers, strict=False))
    if not all(checkpoint.is_dir() and _is_in_place(reader) for checkpoint, reader in pairs):
        log.warning(
            "The tuned weights in %s are gone. This copy gives the same answers, but can't change precision.",
            trained.checkpoints[0],
        )
        return
    for checkpoint, name in zip(trained.checkpoints, names.CHECKPOINTS, strict=False):
        for source in filter(Path.is_file, checkpoint.rglob("*")):  # copytree would copy read-only modes too
            target = folder / name / source.relative_to(checkpoint)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
