"""Builds an encoder folder from a checkpoint, and checks it against torch."""

from dataclasses import replace
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from typing import Any

from mpd.encoders import EncoderSpec, stored
from mpd.encoders.checkpoint import Checkpoint, load_checkpoint
from mpd.encoders.cpu import CpuEncoder
from mpd.encoders.cuda.probes import Probes
from mpd.encoders.reference import TorchEncoder
from mpd.encoders.source import find_model
from mpd.encoders.stored import PROBES
from mpd.errors import MPDError
from mpd.export.check import Mismatch, check_export, sample_prompts
from mpd.export.graph import Graph
from mpd.export.int8 import InputRange, Int8Dense, measure
from mpd.export.packed import FloatDense
from mpd.files import keep_others, staged

# Each calibration text uses one of these sets of templates, in rotation.
_CALIBRATION_TEMPLATES = [
    ["{text} It was {mask}."],
    ["[ Topic : {mask} ] {text}", "{text} This is about {mask}."],
    ["{text}? {mask}, it is.", "{text} A {mask} one.", "{mask} : {text}"],
]


def export_encoder(checkpoint: Checkpoint, precision: str, folder: Path) -> Mismatch:
    """Export a whole model, as `mpd export` does. One that would lose its trained head is refused."""
    if checkpoint.dropped_head:
        name = checkpoint.spec.model
        raise MPDError(
            f"{name} is a fine-tuned model, and mpd can't export its classification head. To train a new "
            f"head on its body, run: mpd train FILE --model {name} --out DIR"
        )
    return build_encoder(checkpoint, precision, folder)


def build_encoder(checkpoint: Checkpoint, precision: str, folder: Path) -> Mismatch:
    """Write the encoder to `folder` if it agrees with torch, and return how far the two differ."""
    with staged(folder) as new:
        new.mkdir()
        write_encoder(checkpoint, precision, new)
        mismatch = _check_folder(new, checkpoint)
        keep_others(folder, new, {stored.MANIFEST, stored.GRAPH, stored.WEIGHTS, stored.TOKENIZER, PROBES})
    return mismatch


def _check_folder(folder: Path, checkpoint: Checkpoint) -> Mismatch:
    """Compare a new folder with torch, and record the result in it.

    Its files are closed when this returns, which Windows requires before the folder is renamed.
    """
    exported = CpuEncoder(folder)
    mismatch = check_export(exported, TorchEncoder(checkpoint))
    stored.write_spec(folder, exported.spec, str(mismatch))
    if exported.spec.precision == "fp16":
        Probes.of(exported).write(folder, exported.spec.hash)
    return mismatch


def export_tuned(checkpoint: Checkpoint, precision: str, folder: Path) -> tuple[Path, Path]:
    """Save a tuned model's weights in `folder`, and build its encoder from them. Returns both paths."""
    tuned, built = folder / "checkpoint", folder / "encoder"
    with staged(tuned) as new:
        checkpoint.model.cpu()
        checkpoint.save(new)
    source = replace(find_model(str(tuned)), name=checkpoint.spec.model)
    build_encoder(load_checkpoint(source), precision, built)
    return tuned, built


def check_exportable(spec: EncoderSpec, precision: str) -> None:
    if precision == "fp16" and not spec.family.gpu:
        raise MPDError(f"{spec.architecture} models run only on the CPU. Use --precision int8 or fp32.")


def write_encoder(checkpoint: Checkpoint, precision: str, folder: Path) -> None:
    spec, g = replace(checkpoint.spec, precision=precision), Graph()
    check_exportable(spec, precision)
    builder = import_module(f"mpd.export.{spec.family.graph}")
    if precision == "fp16":
        builder.build_cuda(g, checkpoint, spec)
    else:
        dense = Int8Dense(g, _calibrate(checkpoint)) if precision == "int8" else FloatDense(g)
        builder.build(g, dense, checkpoint, spec)
    if spec.masked:
        rows, biases = TorchEncoder(checkpoint).output_layer()
        g.weight("output.bias", biases)
        if (
            checkpoint.model.get_output_embeddings().weight
            is not checkpoint.model.get_input_embeddings().weight
        ):
            g.weight("output.weight", rows.astype(g.weights["words"].dtype))
    g.save(folder / stored.GRAPH, stored.WEIGHTS)
    checkpoint.tokenizer.save(str(folder / stored.TOKENIZER), pretty=False)
    stored.write_spec(folder, spec)


def _calibrate(checkpoint: Checkpoint) -> dict[Any, InputRange]:
    reference = TorchEncoder(checkpoint, token_budget=1)  # a text at a time, so that no padding is measured
    texts = (files("mpd.export") / "calibration.txt").read_text(encoding="utf-8").splitlines()

    def run() -> None:
        for index, templates in enumerate(_CALIBRATION_TEMPLATES):
            reference.encode(
                sample_prompts(reference, texts[index :: len(_CALIBRATION_TEMPLATES)], templates)
            )

    return measure(checkpoint.model, run)
