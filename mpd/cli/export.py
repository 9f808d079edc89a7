"""mpd export: build a model's encoder, or write a classifier in another form."""

import argparse
from contextlib import suppress
from pathlib import Path
from typing import Any

from mpd.cli.common import add_command, add_device_options
from mpd.encoders import stored
from mpd.encoders.opening import PRECISIONS, choose_precision
from mpd.encoders.source import find_model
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
    add("--no-examples", action="store_true", help="write no DIR.data, and keep the precision")
    add("--drop-limits", action="store_true", help="leave out stored limits, and a cascade's promise")
    add("--overwrite", action="store_true", help="replace an export that is there")
    add_device_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    source = Path(args.source)
    with suppress(NotOnHubError):  # then it may be a model's name
        source = find_folder(args.source)
    if (source / MANIFEST).exists():
        out = _portable(args, source) if args.portable else _classifier(args, source)
    elif args.portable:
        raise MPDError(
            f"{args.source} is not a classifier. Train one, and export its folder with --portable."
        )
    elif args.no_examples:
        raise MPDError(f"{args.source} is not a classifier, so it has no training rows to leave out.")
    else:
        out = _model(args)
    print(f"Saved {out}.")


def _out(args: argparse.Namespace, suffix: str) -> Path:
    return Path(args.out or f"{Path(args.source).resolve().name}-{suffix}")


def _model(args: argparse.Namespace) -> Path:
    source = find_model(default_model(args.source) if args.source is DEFAULT_MODEL else args.source)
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


def _portable(args: argparse.Namespace, source: Path) -> Path:
    from mpd.portable.folder import portable_folder, save_portable

    with portable_folder(out := _out(args, "portable"), args.overwrite):
        model = load_classifier(source, "cpu", args.threads)
        if args.precision:
            model = _at_precision(model, choose_precision(args.precision, "cpu"), args)
        elif args.drop_limits:
            model = model.without_limits()
        error = save_portable(model, out, args.overwrite)
        print(f"Against the library: no probability differs by more than {error:.1e}.")
    return out


def _at_precision(old: Model, precision: str, args: argparse.Namespace) -> Model:
    from mpd.training.precision import agreement, change_precision

    new = change_precision(old, Runtime(args.device, args.threads, precision), args.drop_limits)
    for reader in (reader for stage in new.stages for reader in stage.embedder.readers):
        print(f"Self-check of {reader.encoder.spec.model}: {stored.read_check(Path(reader.location))}.")
    print(agreement(old, new))
    return new
