"""Flags and output that several commands share."""

import argparse
import json
from pathlib import Path
from typing import Any

from mpd.encoders.opening import DEVICES
from mpd.inference.trained import Trained
from mpd.storage.rows import data_folder

SHOWN = 8  # items of a long list


def add_command(commands: Any, name: str, summary: str, examples: str) -> argparse.ArgumentParser:
    return commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog="examples:" + examples,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def add_device_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", choices=DEVICES, default="auto", help="default: cuda for fp16, if there is one"
    )
    parser.add_argument("--threads", type=int, metavar="N", help="CPU threads (default: the CPUs allowed)")


def add_folder_options(parser: argparse.ArgumentParser, examples: bool = True) -> None:
    parser.add_argument("--out", required=True, metavar="DIR", help="the classifier folder to write")
    parser.add_argument("--overwrite", action="store_true", help="replace a classifier that is there")
    if examples:
        parser.add_argument(
            "--no-examples", action="store_true", help="do not keep the training rows in DIR.data, beside it"
        )


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=1))


def print_saved(trained: Trained, args: argparse.Namespace) -> None:
    for name, value in trained.summary().items():
        if isinstance(value, list):
            value = " | ".join([*map(str, value[:SHOWN]), *["..."] * (len(value) > SHOWN)]) or "none"
        print(f"{name.replace('_', ' '):<19} {value}")
    classes = trained.predictor.classes
    gives = (
        f"for numbers from {classes[0]:g} to {classes[1]:g}"
        if trained.task.regression
        else f"with {len(classes)} classes"
    )
    print(f"Saved {args.out}, {gives}.")
    kinds = {"training rows": trained.examples, "unlabelled texts": trained.pool}
    held = [f"{len(rows.texts):,} {kind}" for kind, rows in kinds.items() if rows and rows.texts]
    if held and not args.no_examples:
        data = data_folder(Path(args.out)).name
        print(f"Its {' and '.join(held)} are in {data}, beside it. Keep that private.")
