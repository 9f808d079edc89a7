"""Builds an encoder folder from a pretrained model, and checks it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np
from onnxruntime.capi import onnxruntime_pybind11_state as ort

from mpd.encoders import Encoder, EncoderSpec, stored
from mpd.encoders.cpu import CpuEncoder
from mpd.encoders.cuda.probes import Probes
from mpd.encoders.pretrained import NeedsTransformersError, Pretrained, read_pretrained
from mpd.encoders.source import ModelSource, find_model
from mpd.encoders.stored import PROBES
from mpd.errors import MPDError, require
from mpd.export.check import check_batch_independence, check_export, sample_prompts
from mpd.export.exact import NumpyEncoder, input_ranges
from mpd.export.graph import Graph
from mpd.export.int8 import InputRange, Int8Dense
from mpd.export.packed import FloatDense
from mpd.files import keep_others, staged

if TYPE_CHECKING:
    from mpd.encoders.checkpoint import Checkpoint

# A traced graph may have an operator that is not implemented, or a shape that the trace fixed.
_RUNTIME_ERRORS = ort.Fail, ort.InvalidArgument, ort.InvalidGraph, ort.NotImplemented, ort.RuntimeException
# Each calibration text uses one of these sets of templates, in rotation.
_CALIBRATION_TEMPLATES = [
    ["{text} It was {mask}."],
    ["[ Topic : {mask} ] {text}", "{text} This is about {mask}."],
    ["{text}? {mask}, it is.", "{text} A {mask} one.", "{mask} : {text}"],
]


def read_model(source: ModelSource) -> Pretrained:
    """Read a model from its own files. Only if that can't be done is it loaded with transformers."""
    try:
        return read_pretrained(source)
    except NeedsTransformersError as reason:
        try:
            require("train", "torch", "transformers")
        except MPDError as missing:
            raise MPDError(f"{reason} {missing}") from None
    from mpd.encoders.checkpoint import load_checkpoint

    return load_checkpoint(source)


def export_encoder(model: Pretrained, precision: str, folder: Path) -> str:
    """Export a whole model, as `mpd export` does. One that would lose its trained head is refused."""
    if model.dropped_head:
        name = model.spec.model
        raise MPDError(
            f"{name} is a fine-tuned model, and mpd can't export its classification head. To train a new "
            f"head on its body, run: mpd train FILE --model {name} --out DIR"
        )
    return build_encoder(model, precision, folder)


def build_encoder(model: Pretrained, precision: str, folder: Path) -> str:
    """Write the encoder to `folder` if it passes its self-check, and return the result in words."""
    with staged(folder) as new:
        new.mkdir()
        write_encoder(model, precision, new)
        try:
            result = _check_folder(new, model)
        except _RUNTIME_ERRORS as error:
            reason = str(error).rpartition("failed:")[2].strip().partition("\n")[0][:200]
            raise MPDError(f"ONNX Runtime can't run the graph of {model.spec.model}: {reason}") from error
        keep_others(folder, new, {stored.MANIFEST, stored.GRAPH, stored.WEIGHTS, stored.TOKENIZER, PROBES})
    return result


def _check_folder(folder: Path, model: Pretrained) -> str:
    """Compare a new folder with the fp32 graph, and that with transformers if it is installed.

    The folder's files are closed when this returns, which Windows requires before it is renamed.
    """
    exported = CpuEncoder(folder)
    with _in_fp32(model, exported) as exact:
        reference = _in_torch(model)
        in_torch = (
            f", which is within {check_export(exact, reference).error:.1e} of torch" if reference else ""
        )
        result = f"{check_export(exported, exact, 'its fp32 graph')} against fp32{in_torch}"
    if exported.spec.precision == "int8" and not model.spec.family.graph:
        check_batch_independence(exported)
    stored.write_spec(folder, exported.spec, result)
    if exported.spec.precision == "fp16":
        Probes.of(exported).write(folder, exported.spec.hash)
    return result


@contextmanager
def _in_fp32(model: Pretrained, exported: CpuEncoder) -> Iterator[Encoder]:
    if model.spec.family.graph:
        yield NumpyEncoder(model)
    elif exported.spec.precision == "fp32":
        yield exported
    else:
        with TemporaryDirectory(dir=exported.folder.parent, ignore_cleanup_errors=True) as folder:
            write_encoder(model, "fp32", Path(folder))
            yield CpuEncoder(Path(folder))


def _in_torch(model: Pretrained) -> Encoder | None:
    if not (find_spec("torch") and find_spec("transformers")):
        return None
    from mpd.encoders.checkpoint import Checkpoint, load_checkpoint
    from mpd.encoders.reference import TorchEncoder

    if isinstance(model, Checkpoint):  # a text at a time, which shows a model that padding leaks into
        return TorchEncoder(model, token_budget=1)
    return TorchEncoder(load_checkpoint(model.source)) if model.source else None


def export_tuned(checkpoint: "Checkpoint", precision: str, folder: Path) -> tuple[Path, Path]:
    """Save a tuned model's weights in `folder`, and build its encoder from them. Returns both paths."""
    tuned, built = folder / "checkpoint", folder / "encoder"
    with staged(tuned) as new:
        checkpoint.model.cpu()
        checkpoint.save(new)
    source = replace(find_model(str(tuned)), name=checkpoint.spec.model)
    build_encoder(read_model(source), precision, built)
    return tuned, built


def check_exportable(spec: EncoderSpec, precision: str) -> None:
    if precision == "fp16" and not spec.family.gpu:
        raise MPDError(f"{spec.architecture} models run only on the CPU. Use --precision int8 or fp32.")


def write_encoder(model: Pretrained, precision: str, folder: Path) -> None:
    spec, g = replace(model.spec, precision=precision), Graph()
    check_exportable(spec, precision)
    builder = import_module(f"mpd.export.{spec.family.graph or 'traced'}")
    if precision == "fp16":
        builder.build_cuda(g, model, spec)
    else:
        dense = Int8Dense(g, _calibrate(model)) if precision == "int8" else FloatDense(g)
        builder.build(g, dense, model, spec)
    if spec.masked:
        rows, biases = model.output_layer()
        g.weight("output.bias", biases)
        if not np.array_equal(rows, model.words()):
            g.weight("output.weight", rows.astype(g.weights["words"].dtype))
    g.save(folder / stored.GRAPH, stored.WEIGHTS)
    model.tokenizer.save(str(folder / stored.TOKENIZER), pretty=False)
    stored.write_spec(folder, spec)


def _calibrate(model: Pretrained) -> dict[str, InputRange]:
    texts = (files("mpd.export") / "calibration.txt").read_text(encoding="utf-8").splitlines()
    batches = [
        sample_prompts(model, texts[index :: len(_CALIBRATION_TEMPLATES)], templates)
        for index, templates in enumerate(_CALIBRATION_TEMPLATES)
    ]
    measure = input_ranges if model.spec.family.graph else import_module("mpd.export.traced").input_ranges
    return measure(model, batches)
