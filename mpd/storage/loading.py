"""Reading a classifier folder, of any format."""

import json
import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

from safetensors.numpy import load

from mpd.dataset import Dataset, Features
from mpd.encoders import stored
from mpd.encoders.families import family_of
from mpd.encoders.held import HeldFile
from mpd.encoders.hosted import PRECISION, TextEncoder
from mpd.encoders.opening import choose_device, is_url, open_encoder
from mpd.errors import MPDError
from mpd.files import Scratch
from mpd.head import Head
from mpd.inference.embedder import Embedder
from mpd.inference.lexical import Lexical
from mpd.inference.model import Model
from mpd.inference.novelty import Novelty, TrainingProfile, lazy_novelty
from mpd.inference.reader import Demonstrations, Reader
from mpd.inference.scores import Limits
from mpd.inference.seen import SeenTexts
from mpd.inference.stage import Stage
from mpd.prompts.layout import Layout
from mpd.prompts.preparation import Preparation
from mpd.prompts.readability import training_scripts
from mpd.storage.folder import (
    CHECKPOINTS,
    DEMONSTRATIONS,
    EXAMPLES,
    HEAD,
    LEXICAL,
    MANIFEST,
    NOVELTY,
    OURS,
    POOL,
    SEEN,
    STAGES,
    StageEntry,
    label_space,
    listed_stages,
    reading,
)
from mpd.storage.head_arrays import unflatten
from mpd.storage.hub import find_folder
from mpd.storage.rows import data_folder, json_texts, read_rows, stored_rows
from mpd.tasks.task import Task

log = logging.getLogger("mpd")

Files = dict[str, HeldFile]  # one stage's, by their paths within its folder
ReaderOpener = Callable[[dict[str, Any], bool], Reader]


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
    folder: str | PathLike[str], device: str = "auto", threads: int | None = None, encoder: Any = None
) -> Model:
    """Load a folder or a repository on the Hugging Face hub, with the rows in `DIR.data` if they are there.

    `encoder` is another URL or folder at which to find the very encoder that the head was trained on,
    or the function that stands for it.
    """
    path = find_folder(folder, remote_encoder=encoder is not None)
    if path.resolve() == _replaced.get() and path.is_dir():
        model = load_copy(path, device, threads, encoder)
    else:
        model = load_folder(path, data_folder(path), device, threads, encoder)
    if device == "auto" and _leaves_a_gpu_idle(model):
        log.info("%s runs on the CPU. For the GPU, run: mpd export %s --precision fp16", folder, folder)
    return model


def load_copy(folder: Path, device: str, threads: int | None, encoder: Any = None) -> Model:
    """Load a private copy of the folder, which lasts as long as the classifier."""
    scratch = Scratch()
    with private_copy(folder, scratch) as copy:
        model = load_folder(copy, data_folder(folder), device, threads, encoder)
    return model.map_stages(lambda stage: replace(stage, scratch=scratch))


@contextmanager
def private_copy(
    folder: Path, scratch: Scratch, link: Callable[[Path], bool] = lambda part: False
) -> Iterator[Path]:
    """Copy a classifier's or an encoder's folder into `scratch`. Errors in the block name the original.

    A folder for which `link` is true is linked instead of copied. The user's own files are left out.
    """

    def copy_folder(source: Path, target: Path) -> None:
        if link(source):
            with suppress(OSError):  # Windows allows links only to some users
                return target.symlink_to(source.absolute(), target_is_directory=True)
        target.mkdir()
        is_classifier = (source / MANIFEST).exists()
        for entry in source.iterdir():
            if entry.is_file() and (entry.name in OURS or not is_classifier):
                shutil.copyfile(entry, target / entry.name)
            elif entry.is_dir() and (entry.name in OURS or source != folder):
                copy_folder(entry, target / entry.name)

    with reading(folder):
        copy_folder(folder, copy := scratch.path / "copy")
    try:
        yield copy
    except MPDError as error:
        raise MPDError(str(error).replace(str(copy), str(folder))) from None


def load_folder(
    path: Path, data: Path | None, device: str, threads: int | None, encoder: Any = None
) -> Model:
    """Load the folder at `path`, with the rows in `data` unless that is None."""
    with reading(path):
        entries = listed_stages(path)
        first, files = entries[0], _stage_files(path, entries)
        open_reader = _reader_opener(path, entries, device, threads, encoder)
        stages = [
            _load_stage(entry, own, open_reader, path.resolve() / prefix)
            for entry, own, prefix in zip(entries, files, STAGES, strict=False)
        ]
        model = Model(
            stages,
            _limits(first),
            hashes=SeenTexts(**_arrays(files[0][SEEN])) if SEEN in files[0] else SeenTexts(),
            text_columns=tuple(first["text_columns"]),
            matrix=first["matrix"],
            fingerprint=first["hash"],
        )
        return _with_rows(model, entries, data) if data else model


def read_novelties(folder: Path) -> list[Novelty | None]:
    """Each stage's novelty, without opening its encoders."""
    with reading(folder):
        entries = listed_stages(folder)
        return [_load_arrays(*stage)[1] for stage in zip(entries, _stage_files(folder, entries), strict=True)]


def _limits(entry: StageEntry) -> Limits:
    limits, count = Limits.of(entry), len(entry["classes"])
    if not all(0 <= index < count for index, _ in limits.class_thresholds):
        raise ValueError("a threshold is for no class")
    return limits


def _leaves_a_gpu_idle(model: Model) -> bool:
    encoder = model.stages[-1].embedder.first.encoder
    spec = encoder.spec
    could_move = encoder.device == "cpu" and spec.precision != "fp16" and spec.family.gpu
    return could_move and shutil.which("nvidia-smi") is not None  # asking torch would take seconds


def _stage_files(folder: Path, entries: list[StageEntry]) -> list[Files]:
    held = {name: HeldFile(folder / name, sha256) for name, sha256 in entries[0]["files"].items()}
    return [
        {name.removeprefix(prefix): file for name, file in held.items() if name.startswith(prefix)}
        for prefix in STAGES[: len(entries)]
    ]


def _reader_opener(
    folder: Path, entries: list[StageEntry], device: str, threads: int | None, moved: Any
) -> ReaderOpener:
    """A function that opens a reader from its manifest entry. Readers share their encoders."""
    firsts = [stage["readers"][0] for stage in entries]
    hosted = next((entry for entry in firsts if entry["precision"] == PRECISION), None)
    if moved and not hosted:  # of a cascade's encoders, it is the remote one that can move
        if not isinstance(moved, str):
            raise MPDError(f"{folder} has an encoder of its own, and takes no function.")
        next((entry for entry in firsts if is_url(entry["encoder"])), firsts[0])["location"] = moved
    mixed = len(entries) > 1 and any(entry["precision"] == "fp16" for entry in firsts)
    open_once = cache(open_encoder)

    def open_reader(entry: dict[str, Any], on_cpu: bool) -> Reader:
        name, precision = entry["encoder"], entry["precision"]
        location = entry.get("location") or (name if is_url(name) else str(folder.resolve() / name))
        own_device = "cpu" if on_cpu else device
        if not is_url(location):
            architecture = stored.read_spec(Path(location)).architecture
            if own_device == "cuda" and mixed and precision != "fp16" and family_of(architecture).gpu:
                log.info("The stage on %s is in %s, and stays on the CPU.", entry["model"], precision)
                own_device = "cpu"
            choose_device(
                own_device, precision, str(folder), architecture
            )  # so that an error names the folder
        encoder = open_once(location, own_device, threads)
        if encoder.spec.hash != entry["hash"]:
            raise MPDError(
                f"{folder} was trained on another encoder ({entry['model']}, {precision}, "
                f"{entry['hash'][:8]}) than the one at {location} ({encoder.spec.hash[:8]}). "
                "Restore that encoder, or train again."
            )
        if moved and entry is hosted and isinstance(encoder, TextEncoder):
            encoder.connect(moved)
        layouts = [Layout(**layout) for layout in entry["layouts"]]
        preparation, prefix = Preparation(**entry.get("preparation", {})), entry.get("text_prefix", "")
        return Reader(
            encoder, location, layouts, entry["max_length"], entry["tidy"], preparation, text_prefix=prefix
        )

    return open_reader


def _load_stage(entry: StageEntry, files: Files, open_reader: ReaderOpener, folder: Path) -> Stage:
    readers = [open_reader(one, False) for one in entry["readers"]]
    if entry["demonstrations"]:
        shown, retriever = _load_demonstrations(files), open_reader(entry["demonstrations"], True)
        readers = [replace(reader, demonstrations=shown, retriever=retriever) for reader in readers]
    head, novelty, examples, pool = _load_arrays(entry, files)
    return Stage(
        Embedder(readers, entry["pairs"], entry["windows"]),
        head,
        novelty,
        entry["margin"],
        entry["discounts_novel"],
        Lexical(**_arrays(files[LEXICAL])) if LEXICAL in files else None,
        task=Task(**entry["task"]),
        recipe=entry["recipe"],
        seed=entry["seed"],
        choices=entry["choices"],
        descriptions=dict(entry["descriptions"]),
        examples=examples,
        pool=pool,
        checkpoints=[folder / name for name in CHECKPOINTS if f"{name}/config.json" in files],
    )


def _load_arrays(entry: StageEntry, files: Files) -> tuple[Head, Novelty | None, Dataset | None, Dataset]:
    """A stage's head and novelty, and the examples and pool that formats 1 and 2 keep with them."""
    space = label_space(entry)
    head = unflatten(_arrays(files[HEAD]), entry["head"], space)
    examples, pool = (
        replace(stored_rows(files[f"{name}.json"], files[f"{name}.safetensors"]), space=space)
        if f"{name}.json" in files
        else absent
        for name, absent in ((EXAMPLES, None), (POOL, Dataset()))
    )
    if examples and not examples.labels:  # format 1 kept a zero-shot classifier's pool as its examples
        examples, pool = Dataset(space=space), examples
    pool = pool or Dataset()
    if NOVELTY not in files:  # format 1 stores none
        return head, lazy_novelty(head, examples or Dataset(), pool), examples, pool
    profile = TrainingProfile(**(arrays := _arrays(files[NOVELTY])))
    if "scripts" not in arrays and (rows := examples or pool):  # format 2 does not store the scripts
        return head, Novelty(lambda: replace(profile, scripts=training_scripts(rows.texts))), examples, pool
    return head, Novelty(profile), examples, pool


def _with_rows(model: Model, entries: list[StageEntry], data: Path) -> Model:
    """Add the rows in `data`. Without them the classifier still predicts, and says what it lacks."""
    try:
        found = [
            {kind: read_rows(kind, files, data) for kind, files in (e["rows"] or {}).items()} for e in entries
        ]
    except PermissionError:
        return replace(
            model, missing_rows=f"Its training rows are in {data}, which only their owner can read."
        )
    except (MPDError, OSError):
        cause = (
            f"Its training rows are {'damaged or ' * data.is_dir()}missing from {data}. They were saved in a "
            "folder beside the classifier, whose name ends in .data: copy or rename that folder too."
        )
        return replace(model, missing_rows=cause)
    if entries[0]["rows"] == {}:
        return replace(model, missing_rows="It was pickled, or saved without its training rows.")
    stages = [
        replace(
            stage,
            examples=replace(rows["examples"], space=model.space),
            pool=rows.get("unlabelled", Dataset()),
        )
        if "examples" in rows
        else stage
        for stage, rows in zip(model.stages, found, strict=True)
    ]
    for stage in stages:
        if stage.hosted and stage.examples:
            stage.hosted.show(stage.examples)
    return replace(model, stages=stages, calibration=found[0].get("calibration", Dataset()))


def _load_demonstrations(files: Files) -> Demonstrations:
    values = json.loads(files[f"{DEMONSTRATIONS}.json"].read())
    arrays, texts = _arrays(files[f"{DEMONSTRATIONS}.safetensors"]), json_texts(values["texts"])
    return Demonstrations(texts, arrays["classes"], arrays["vectors"], values["draws"], values["seed"])


def _arrays(file: HeldFile) -> Features:
    return load(file.read())
