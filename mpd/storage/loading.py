"""Reading a classifier folder, of any format."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from safetensors.numpy import load

from mpd.encoders import Encoder, Features, stored
from mpd.encoders.cuda import CPU_ONLY
from mpd.encoders.held import HeldFile
from mpd.encoders.opening import choose_device, is_url, open_encoder
from mpd.errors import MPDError
from mpd.files import Scratch
from mpd.inference.demonstrations import Demonstrations
from mpd.inference.novelty import Familiar, Novelty
from mpd.inference.predictor import Predictor
from mpd.inference.reader import Reader
from mpd.inference.seen import SeenTexts
from mpd.inference.trained import EncodedRows, Trained, novelty_of
from mpd.prompts.layout import Layout
from mpd.prompts.preparation import Preparation
from mpd.storage import names, rows
from mpd.storage.head_arrays import unflatten
from mpd.storage.hub import find_folder
from mpd.storage.stages import Stage, listed_stages, reading
from mpd.tasks.task import Task

log = logging.getLogger("mpd")


_replaced: ContextVar[Path | None] = ContextVar("replaced", default=None)


@contextmanager
def being_replaced(folder: Path) -> Iterator[None]:
    """Inside, `folder` is loaded from a private copy, as Windows can't rename a folder with open files."""
    token = _replaced.set(folder.resolve())
    try:
        yield
    finally:
        _replaced.reset(token)


def load_classifier(
    folder: str | PathLike[str], device: str = "auto", threads: int | None = None, encoder: str | None = None
) -> Trained:
    """Load a folder or a repository on the Hugging Face hub, with the rows in `DIR.data` if they are there.

    `encoder` is another URL or folder at which to find the very encoder that the head was trained on.
    """
    path = find_folder(folder, remote_encoder=encoder is not None)
    if path.resolve() == _replaced.get() and path.is_dir():
        trained = load_copy(path, device, threads, encoder)
    else:
        trained = load_folder(path, rows.data_folder(path), device, threads, encoder)
    if device == "auto" and _leaves_a_gpu_idle(trained):
        log.info("%s runs on the CPU. For the GPU, run: mpd export %s --precision fp16", folder, folder)
    return trained


def load_copy(folder: Path, device: str, threads: int | None, encoder: str | None = None) -> Trained:
    """Load a private copy of the folder, which lasts as long as the classifier."""
    scratch = Scratch()
    with reading(folder):
        copy = shutil.copytree(
            folder,
            scratch.path / "classifier",
            copy_function=shutil.copyfile,
            ignore=lambda at, found: set(found) - names.OURS if at == str(folder) else (),
        )
    try:
        trained = load_folder(copy, rows.data_folder(folder), device, threads, encoder)
    except MPDError as error:
        raise MPDError(str(error).replace(str(copy), str(folder))) from None
    return trained.map_stages(lambda stage: replace(stage, scratch=scratch))


def load_folder(
    path: Path, data: Path, device: str, threads: int | None, encoder: str | None = None
) -> Trained:
    """Load the folder at `path`, with the rows in `data`."""
    with reading(path):
        stages = listed_stages(path)
        readers = _Readers(path, stages, device, threads, encoder)
        loaded = [
            _load_stage(values, files, readers, data)
            for values, files in zip(stages, _stage_files(path, stages), strict=True)
        ]
        trained = loaded.pop()
        for stage, values in reversed(list(zip(loaded, stages, strict=False))):
            trained = stage.handing_off(values["margin"], trained)
    return trained


def read_novelties(folder: Path) -> list[Novelty | None]:
    """Each stage's novelty, without opening its encoders."""
    with reading(folder):
        stages = listed_stages(folder)
        return list(map(_load_novelty, stages, _stage_files(folder, stages)))


def load_predictor(
    folder: str | PathLike[str], device: str = "auto", threads: int | None = None, encoder: str | None = None
) -> Predictor:
    return load_classifier(folder, device, threads, encoder).predictor


def _leaves_a_gpu_idle(trained: Trained) -> bool:
    encoder = trained.predictor.stages[-1].readers[0].encoder
    spec = encoder.spec
    could_move = encoder.device == "cpu" and spec.precision != "fp16" and spec.architecture not in CPU_ONLY
    return could_move and shutil.which("nvidia-smi") is not None  # asking torch would take seconds


@dataclass(frozen=True)
class _Files:
    """One stage's files."""

    folder: Path
    prefix: str
    held: dict[str, HeldFile]

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.held

    def __getitem__(self, name: str) -> HeldFile:
        return self.held[self.prefix + name]


def _stage_files(folder: Path, stages: list[Stage]) -> list[_Files]:
    held = {name: HeldFile(folder / name, sha256) for name, sha256 in stages[0]["files"].items()}
    return [_Files(folder.resolve() / prefix, prefix, held) for prefix in names.STAGES[: len(stages)]]


class _Readers:
    """Opens a folder's readers."""

    def __init__(
        self, folder: Path, stages: list[Stage], device: str, threads: int | None, moved: str | None
    ) -> None:
        self.folder, self.device, self.threads = folder, device, threads
        firsts = [stage["readers"][0] for stage in stages]
        if moved:  # of a cascade's encoders, it is the remote one that can move
            next((entry for entry in firsts if is_url(entry["encoder"])), firsts[0])["location"] = moved
        self._mixed = len(stages) > 1 and any(entry["precision"] == "fp16" for entry in firsts)
        self._open: dict[tuple[str, str], Encoder] = {}

    def open(self, entry: dict[str, Any], on_cpu: bool = False) -> Reader:
        name, precision = entry["encoder"], entry["precision"]
        location = entry.get("location") or (name if is_url(name) else str(self.folder.resolve() / name))
        device = "cpu" if on_cpu else self.device
        if not is_url(location):
            architecture = stored.read_spec(Path(location)).architecture
            if device == "cuda" and self._mixed and precision != "fp16" and architecture not in CPU_ONLY:
                log.info("The stage on %s is in %s, and stays on the CPU.", entry["model"], precision)
                device = "cpu"
            choose_device(device, precision, str(self.folder), architecture)  # refuses in the folder's name
        if (location, device) not in self._open:
            self._open[location, device] = open_encoder(location, device, self.threads)
        encoder = self._open[location, device]
        if encoder.spec.hash != entry["hash"]:
            raise MPDError(
                f"{self.folder} was trained on another encoder ({entry['model']}, {precision}, "
                f"{entry['hash'][:8]}) than the one at {location} ({encoder.spec.hash[:8]}). "
                "Restore that encoder, or train again."
            )
        layouts = [Layout(**layout) for layout in entry["layouts"]]
        preparation = Preparation(**entry.get("preparation", {}))
        return Reader(encoder, location, layouts, entry["max_length"], entry["tidy"], preparation)


def _load_stage(values: Stage, files: _Files, opener: _Readers, data: Path) -> Trained:
    readers = [opener.open(entry) for entry in values["readers"]]
    if entry := values["demonstrations"]:
        shown, retriever = _load_demonstrations(files), opener.open(entry, on_cpu=True)
        readers = [replace(reader, demonstrations=shown, retriever=retriever) for reader in readers]
    head, novelty = unflatten(_arrays(files[names.HEAD]), values["head"]), _load_novelty(values, files)
    limits = values["threshold"], values["max_novelty"]
    trained = Trained(
        Predictor(
            readers,
            head,
            values["classes"],
            values["pairs"],
            values["windows"],
            values["hash"],
            novelty,
            *limits,
        ),
        Task(**values["task"]),
        values["recipe"],
        values["seed"],
        _rows_in_folder(files, names.EXAMPLES),
        values["choices"],
        [files.folder / name for name in names.CHECKPOINTS if f"{name}/config.json" in files],
        values["matrix"],
        _rows_in_folder(files, names.POOL),
        dict(values["descriptions"]),
        hashes=SeenTexts(**_arrays(files[names.SEEN])) if names.SEEN in files else SeenTexts(),
        promise=values["promise"],
        text_columns=tuple(values["text_columns"]),
    )
    return trained if values["rows"] is None else _with_rows(trained, values["rows"], data)


def _with_rows(trained: Trained, entries: dict[str, rows.Hashes], data: Path) -> Trained:
    """Add the rows in `data`. Without them the classifier still predicts, and says what it lacks."""
    if not entries:
        return replace(trained, missing_rows="It was pickled, or saved without its training rows.")
    try:
        found = {kind: rows.read_rows(kind, hashes, data) for kind, hashes in entries.items()}
    except PermissionError:
        cause = f"Its training rows are in {data}, which only their owner can read."
    except (MPDError, OSError):
        cause = (
            f"Its training rows are {'damaged or ' * data.is_dir()}missing from {data}. They were saved in a "
            "folder beside the classifier, whose name ends in .data: copy or rename that folder too."
        )
    else:
        examples, pool, calibration = map(found.get, ("examples", "unlabelled", "calibration"))
        return replace(trained, examples=examples, pool=pool, calibration=calibration)
    return replace(trained, missing_rows=cause)


def _rows_in_folder(files: _Files, name: str) -> EncodedRows | None:
    """Formats 1 and 2 keep the rows inside the classifier's folder."""
    if f"{name}.json" not in files:
        return None
    return rows.StoredRows.of(files[f"{name}.json"], files[f"{name}.safetensors"])


def _load_novelty(values: Stage, files: _Files) -> Novelty | None:
    if names.NOVELTY in files:
        return Novelty(Familiar(**_arrays(files[names.NOVELTY])))
    head = unflatten(_arrays(files[names.HEAD]), values["head"])  # format 1 stores none, so it is fitted
    return novelty_of(
        head, values["classes"], *(_rows_in_folder(files, n) for n in (names.EXAMPLES, names.POOL))
    )


def _load_demonstrations(files: _Files) -> Demonstrations:
    values = json.loads(files[f"{names.DEMONSTRATIONS}.json"].read())
    arrays, texts = _arrays(files[f"{names.DEMONSTRATIONS}.safetensors"]), rows.json_texts(values["texts"])
    return Demonstrations(texts, arrays["classes"], arrays["vectors"], values["draws"], values["seed"])


def _arrays(file: HeldFile) -> Features:
    return load(file.read())
