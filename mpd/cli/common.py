"""Flags and output that several commands share."""

import argparse
import json
from typing import Any

from mpd.encoders.opening import DEVICES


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
    parser.add_argument("--verbose", action="store_true", help="also show the choices that were made")
    if examples:
        parser.add_argument(
            "--no-examples", action="store_true", help="do not keep the training rows in DIR.data, beside it"
        )


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=1))
