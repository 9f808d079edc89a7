"""mpd export: build a model's encoder, import a tuned model, or write a classifier in another form."""

import argparse
import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from mpd.cli.common import add_command, add_device_options
from mpd.cli.table_options import comma_list
from mpd.encoders import hosted, stored
from mpd.encoders.opening import PRECISIONS, choose_precision
from mpd.encoders.source import ModelSource, find_model
from mpd.errors import MPDError
from mpd.files import check_target, claimed
from mpd.inference.model import Model
from mpd.storage.folder import MANIFEST
from mpd.storage.hub import NotOnHubError, find_folder
from mpd.storage.loading import load_classifier
from mpd.storage.saving import output_folder, save_classifier
from mpd.training.settings import DEFAULT_MODEL, Runtime, default_model

EXAMPLES = """
  mpd export
  mpd export google-bert/bert-base-cased --precision fp32 --out bert
  mpd export distilbert/distilbert-base-uncased-finetuned-sst-2-english --out sentiment
  mpd export sentiment --precision fp16 --out sentiment-gpu
  mpd export sentiment --portable --out sentiment-portable"""


def add_parser(commands: Any) -> None:
    summary = "export a model to ONNX, or a classifier as portable files or at another precision"
    parser = add_command(commands, "export", summary, EXAMPLES)
    add = parser.add_argument
    add("source", nargs="?", default=DEFAULT_MODEL, metavar="MODEL|DIR", help="default: %(default)s")
    add(
        "--out",
        metavar="DIR",
        help="default: the source's name and the precision, such as roberta-large-int8",
    )
    add("--precision", choices=PRECISIONS, help="default: auto, which is int8 on a CPU and fp16 on CUDA")
    add("--portable", action="store_true", help="write standard ONNX and tokenizers, which run without mpd")
    add(
        "--classes",
        metavar="A,B,...",
        type=comma_list,
        help="names for a tuned model's labels, in their order",
    )
    add("--no-examples", action="store_true", help="write no DIR.data, and keep the precision")
    add("--drop-limits", action="store_true", help="leave out stored limits, and a cascade's promise")
    add("--overwrite", action="store_true", help="replace an export that is there")
    add_device_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    folder = Path(args.source)
    with suppress(NotOnHubError):  # then it may be a model's name
        folder = find_folder(args.source)
    if (folder / MANIFEST).exists():
        if args.classes:
            raise MPDError("--classes names the classes of a model from transformers. See mpd add --rename.")
        out = _portable(args, partial(_loaded, args, folder)) if args.portable else _classifier(args, folder)
    else:
        source = find_model(default_model(args.source) if args.source is DEFAULT_MODEL else args.source)
        if source.is_classifier():
            out = _portable(args, partial(_imported, args)) if args.portable else _existing(args)
        elif args.no_examples:
            raise MPDError(f"{args.source} is not a classifier, so it has no training rows to leave out.")
        elif args.portable or args.classes:
            raise MPDError(
                f"{args.source} is not a classifier. Train one on it with mpd train, and export that."
            )
        else:
            out = _model(args, source)
    print(f"Saved {out}.")


def _out(args: argparse.Namespace, suffix: str) -> Path:
    return Path(args.out or f"{Path(args.source).resolve().name}-{suffix}")


def _model(args: argparse.Namespace, source: ModelSource) -> Path:
    from mpd.export.encoder import export_encoder, read_model

    precision = choose_precision(args.precision or "auto", args.device, source.architecture())
    with claimed(out := _out(args, precision)):
        check_target(out, args.overwrite, stored.MANIFEST)
        print(f"Self-check: {export_encoder(read_model(source), precision, out)}.")
    return out


def _classifier(args: argparse.Namespace, source: Path) -> Path:
    keeps_precision = args.no_examples and not args.precision
    precision = None if keeps_precision else choose_precision(args.precision or "auto", args.device)
    with output_folder(out := _out(args, precision or "no-examples"), args.overwrite):
        model = load_classifier(source, "cpu" if args.device == "cpu" else "auto", args.threads)
        if precision:
            model = _at_precision(model, precision, args)
        elif args.drop_limits:
            model = model.without_limits()
        if error := save_classifier(model, out, args.overwrite, not args.no_examples):
            print(f"The head's graph against the library: largest error {error:.1e}.")
    return out


def _existing(args: argparse.Namespace) -> Path:
    with output_folder(out := _out(args, "classifier"), args.overwrite):
        save_classifier(_imported(args), out, args.overwrite)
    return out


def _imported(args: argparse.Namespace) -> Model:
    from mpd.training.existing import import_classifier

    runtime = Runtime("cpu" if args.portable else args.device, args.threads, args.precision or "auto")
    model = import_classifier(args.source, runtime, args.classes)
    print(f"Self-check: {stored.read_check(Path(model.first.embedder.first.location))}.")
    regression = model.space.kind == "regression"
    print(
        "It gives a number."
        if regression
        else f"Its labels: {json.dumps(model.classes, ensure_ascii=False):.400}"
    )
    return model


def _portable(args: argparse.Namespace, load: Callable[[], Model]) -> Path:
    from mpd.portable.folder import portable_folder, save_portable

    with portable_folder(out := _out(args, "portable"), args.overwrite):
        error = save_portable(load(), out, args.overwrite)
        print(f"Self-check: its probabilities are within {error:.1e} of the library's.")
    return out


def _loaded(args: argparse.Namespace, folder: Path) -> Model:
    """For the portable export, which keeps the precision unless it is given another."""
    model = load_classifier(folder, "cpu", args.threads)
    if args.precision:
        return _at_precision(model, choose_precision(args.precision, "cpu"), args)
    return model.without_limits() if args.drop_limits else model


def _at_precision(old: Model, precision: str, args: argparse.Namespace) -> Model:
    from mpd.training.precision import agreement, change_precision

    new = change_precision(old, Runtime(args.device, args.threads, precision), args.drop_limits)
    for reader in (reader for stage in new.stages for reader in stage.embedder.readers):
        if reader.encoder.spec.precision != hosted.PRECISION:
            print(f"Self-check of {reader.encoder.spec.model}: {stored.read_check(Path(reader.location))}.")
    print(agreement(old, new))
    return new
