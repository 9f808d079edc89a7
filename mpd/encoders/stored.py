"""Reading and writing an encoder folder: the ONNX graph, its weights, the tokenizer and a manifest."""

import json
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
from tokenizers import Tokenizer

from mpd.dataset import Features
from mpd.encoders import EncoderSpec, LMHead
from mpd.encoders.held import HeldFile
from mpd.files import Scratch
from mpd.manifest import check_files, read_manifest, value_hash, write_manifest
from mpd.prompts import Prompts

FORMAT = 1
MANIFEST, GRAPH, WEIGHTS, TOKENIZER = "encoder.json", "model.onnx", "weights.safetensors", "tokenizer.json"
FILES = GRAPH, WEIGHTS, TOKENIZER
PROBES = "probes.safetensors"  # only in fp16, and not in the manifest
_COMPARISON = "against_torch"  # the manifest's key for how closely the export matched its reference
# numpy has no bfloat16, so that is mapped as its bits.
_TYPES = {"F64": "f8", "F32": "f4", "F16": "f2", "BF16": "u2", "I8": "i1", "I32": "i4", "I64": "i8"}


class StoredEncoder(LMHead, ABC):
    """Base class of the engines that run an encoder folder.

    A subclass opens the files inside `opening()`. If it maps the weights, it runs inside `unchanged()`.
    """

    device = "cpu"
    url: str | None = None
    queries = 0
    token_budget: int

    def __init__(self, folder: Path) -> None:
        values = read_manifest(folder / MANIFEST, FORMAT)
        self.spec, self._manifest = _spec(values), (folder / MANIFEST).read_bytes()
        # Link before the files are checked, because a new hard link changes a file's ctime.
        self.folder, self._scratch = folder, _link_side_by_side(folder)
        if self._scratch:
            self.folder = self._scratch.path
        self._files = {name: HeldFile(folder / name, values["files"][name]) for name in FILES}
        self.probes = (folder / PROBES).read_bytes() if (folder / PROBES).is_file() else None
        self.tokenizer = Tokenizer.from_buffer(self._files[TOKENIZER].read())
        with self.unchanged():
            self.weights = weights = _mapped(self._files[WEIGHTS].file)
        self._output = weights.get("output.weight", weights["words"]), weights.get("output.bias", np.zeros(0))

    @abstractmethod
    def encode(self, prompts: Prompts) -> Features: ...

    @contextmanager
    def opening(self) -> Iterator[None]:
        with self._files[GRAPH].by_path(), self._files[WEIGHTS].by_path():
            yield

    def unchanged(self) -> AbstractContextManager[None]:
        """A context that raises an error if the weights file has been overwritten."""
        return self._files[WEIGHTS].unchanged()

    def read_graph(self) -> bytes:
        """The graph's file as it was loaded, even if it has since been replaced or deleted."""
        return self._files[GRAPH].read()

    def is_whole(self) -> bool:
        return self._files[WEIGHTS].is_whole()

    def copy(self, target: Path) -> None:
        """Write the folder as it was loaded, even if it has since been replaced or deleted."""
        target.mkdir(exist_ok=True)
        (target / MANIFEST).write_bytes(self._manifest)
        if self.probes:
            (target / PROBES).write_bytes(self.probes)
        for name, held in self._files.items():
            held.copy(target / name)

    def output_layer(self) -> tuple[np.ndarray, np.ndarray]:
        with self.unchanged():
            return self._output


def write_spec(folder: Path, spec: EncoderSpec, check: str = "not checked") -> None:
    values = {name: value for name, value in asdict(spec).items() if name != "hash"} | {_COMPARISON: check}
    write_manifest(folder / MANIFEST, FORMAT, values, [folder / name for name in FILES])


def read_spec(folder: Path) -> EncoderSpec:
    return _spec(read_manifest(folder / MANIFEST, FORMAT))


def read_check(folder: Path) -> str:
    """Return the recorded result of the export's self-check."""
    values = read_manifest(folder / MANIFEST, FORMAT)
    return values.get(_COMPARISON) or values["check"]  # its key in older folders


def check_encoder(folder: Path) -> EncoderSpec:
    """Verify the hashes of the folder's files, and return its spec."""
    values = read_manifest(folder / MANIFEST, FORMAT)
    check_files(folder, values["files"])
    return _spec(values)


def copy_encoder(folder: Path, target: Path) -> None:
    target.mkdir()
    for name in (MANIFEST, *FILES, PROBES):
        if (folder / name).is_file():
            shutil.copyfile(folder / name, target / name)
    check_encoder(target)


def map_weights(path: Path) -> dict[str, np.memmap]:
    """Memory-map the arrays of a safetensors file. Each array's `offset` is its position in the file."""
    with path.open("rb") as file:
        return _mapped(file)


def _mapped(file: BinaryIO) -> dict[str, np.memmap]:
    file.seek(0)
    size = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(size))
    whole = np.memmap(file, np.uint8, "r")  # mapped once, because each map holds a file descriptor
    arrays = {}
    for name, entry in header.items():
        if entry.get("dtype") not in _TYPES:  # the metadata, or a buffer of booleans
            continue
        start, end = (8 + size + offset for offset in entry["data_offsets"])
        arrays[name] = cast(np.memmap, whole[start:end].view(_TYPES[entry["dtype"]]).reshape(entry["shape"]))
        arrays[name].offset = start
    return arrays


def _spec(values: dict[str, Any]) -> EncoderSpec:
    """The encoder's hash leaves out the self-check, whose last digits depend on the CPU."""
    hashed = {name: value for name, value in values.items() if name not in ("hash", _COMPARISON)}
    return EncoderSpec.from_json(values | {"hash": value_hash(hashed)})


def _link_side_by_side(folder: Path) -> Scratch | None:
    """Put the graph and its weights in one temporary folder if they are symlinks into different ones.

    The hub's cache can lay them out that way, and ONNX Runtime refuses weights outside the graph's folder.
    """
    graph, weights = (folder / GRAPH).resolve(), (folder / WEIGHTS).resolve()
    if graph.parent == weights.parent or not (graph.is_file() and weights.is_file()):
        return None
    scratch = Scratch()
    for name, source in ((GRAPH, graph), (WEIGHTS, weights)):
        try:
            (scratch.path / name).hardlink_to(source)
        except OSError:  # they are on different disks
            shutil.copyfile(source, scratch.path / name)
    return scratch
