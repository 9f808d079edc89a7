"""Writing classifiers as models of Triton's Python backend."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpd.encoders.opening import is_url
from mpd.errors import MPDError
from mpd.files import check_target, staged
from mpd.inference.hosted import LLM
from mpd.inference.scores import Limits
from mpd.serving import contract
from mpd.storage import folder
from mpd.storage.saving import copy_classifier

VERSION, CLASSIFIER = "1", "classifier"
MODEL_PY = (
    '"""Triton\'s entry point."""\n\nfrom mpd.serving.nvidia.backend import TritonPythonModel  # noqa: F401\n'
)


@dataclass(frozen=True)
class TritonOptions:
    device: str | None = None
    threads: int | None = None
    max_batch_size: int = 64
    max_queue: int = 128
    max_characters: int = contract.MAX_CHARACTERS

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, int) and not 0 < value < 2**31:
                raise MPDError(f"--{name.replace('_', '-')} must be from 1 to {2**31 - 1}, not {value}.")


def write_models(
    folders: Mapping[str, Path], repository: Path, options: TritonOptions, overwrite: bool
) -> None:
    """Every folder is checked before any is written. Other models in the repository are left alone."""
    for name, source in folders.items():
        target = repository.resolve() / name
        if target.is_relative_to(source.resolve()):
            raise MPDError(f"The model would be written into {source} itself. Choose another --out.")
        check_target(target, overwrite, f"{VERSION}/{CLASSIFIER}/{folder.MANIFEST}")
        _device(source, stages := folder.read_stages(source), options.device)
        if any(stage["recipe"] == LLM and stage["rows"] for stage in stages):
            raise MPDError(
                f"{source} shows training rows to an LLM, and a Triton repository holds none. Use mpd serve."
            )
    for name, source in folders.items():
        with staged(repository / name) as new:
            copy_classifier(source, new / VERSION / CLASSIFIER)
            (new / VERSION / "model.py").write_text(MODEL_PY)
            (new / "config.pbtxt").write_text(_config(new / VERSION / CLASSIFIER, options))


def _config(source: Path, options: TritonOptions) -> str:
    """The text of config.pbtxt. No model is run, as this machine may not have the server's device.

    It sets no name, so Triton uses the folder's, and no queue delay, so an idle server starts at once.
    """
    stages = folder.read_stages(source)
    first, device = stages[0], _device(source, stages, options.device)
    parameters = contract.parameters(
        folder.label_space(first),
        first["hash"],
        Limits.of(first),
        first["text_columns"],
        stages[-1]["recipe"],
    )
    parameters |= {"threads": str(options.threads or ""), "max_characters": str(options.max_characters)}
    has_novelty = all(prefix + folder.NOVELTY in first["files"] for prefix in folder.STAGES[: len(stages)])
    marks = ["handed_on"] * (stages[-1]["margin"] is not None)
    lines = ['backend: "python"', f"max_batch_size: {options.max_batch_size}"]
    for key, tensors in (
        ("input", contract.inputs(first["pairs"])),
        ("output", contract.outputs(first["classes"], has_novelty, len(stages) > 1, marks)),
    ):
        lines += [
            f'{key} {{ name: "{tensor}" data_type: {contract.config_type(datatype)} dims: {dims} }}'
            for tensor, (datatype, dims) in tensors.items()
        ]
    lines += [
        f"dynamic_batching {{ default_queue_policy {{ max_queue_size: {options.max_queue} }} }}",
        f"instance_group {{ count: 1 kind: {'KIND_GPU' if device == 'cuda' else 'KIND_CPU'} }}",
        # The values are ASCII, which JSON and protobuf's text format quote alike.
        *(
            f'parameters {{ key: "{k}" value {{ string_value: {json.dumps(v)} }} }}'
            for k, v in parameters.items()
        ),
    ]
    return "\n".join(lines) + "\n"


def _device(source: Path, stages: list[dict[str, Any]], requested: str | None) -> str:
    """Choose the GPU if any stage has an fp16 encoder. The other stages then run on the CPU."""
    fp16 = [
        entry["encoder"] for stage in stages for entry in stage["readers"] if entry["precision"] == "fp16"
    ]
    if requested == "cuda" and not fp16:
        raise MPDError(
            f"No part of {source} would run on a GPU. Leave out --device cuda, or first run: "
            f"mpd export {source} --precision fp16 --out NEW_FOLDER"
        )
    return requested or ("cpu" if all(map(is_url, fp16)) else "cuda")
