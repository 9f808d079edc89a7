"""mpd search: find label words and templates, and write a task file."""

import argparse
import time
from pathlib import Path
from typing import Any

from mpd.cli.common import add_command, add_device_options
from mpd.cli.table_options import add_table_options
from mpd.cli.training_options import add_task_options, from_flags, read_training_sets
from mpd.errors import MPDError, require
from mpd.files import staged
from mpd.training.search import GENERATOR, SearchOptions
from mpd.training.settings import Settings

EXAMPLES = """
  mpd search train.csv --dev dev.csv --out task.toml
  mpd search train.csv --model FacebookAI/roberta-base --minutes 5 --out task.toml
  mpd train train.csv --task task.toml --out router"""


def add_parser(commands: Any) -> None:
    parser = add_command(
        commands, "search", "find label words and templates, and write a task file", EXAMPLES
    )
    add = parser.add_argument
    add("train", metavar="TRAIN", help="a table of labelled rows")
    add(
        "--dev",
        metavar="FILE",
        help="other labelled rows, which rank the candidates (default: cross-validation)",
    )
    add("--out", required=True, metavar="TASK.toml", help="rewritten whenever a better task is found")
    add("--overwrite", action="store_true", help="replace a file that is there")
    add_task_options(parser)
    add(
        "--generator",
        default=GENERATOR,
        metavar="NAME|none",
        help="the T5 that writes templates (default: %(default)s)",
    )
    add(
        "--templates",
        type=int,
        default=SearchOptions.templates,
        metavar="N",
        help="the most to keep (default: %(default)s)",
    )
    add(
        "--minutes",
        type=float,
        default=SearchOptions.minutes,
        metavar="M",
        help="the time budget (default: %(default)s)",
    )
    add_device_options(parser)
    add_table_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    require("train", "torch", "transformers")
    settings, options, out = from_flags(Settings, args), from_flags(SearchOptions, args), Path(args.out)
    if out.is_dir() or (out.exists() and not args.overwrite):
        raise MPDError(
            f"{out} exists. Choose another name" + ("." if out.is_dir() else ", or pass --overwrite.")
        )
    task, train, dev = read_training_sets(args)
    from mpd.training.search.search import search

    text, start = "", time.monotonic()
    try:
        for found in search(task, train, dev, settings, options):
            with staged(out) as new:
                new.write_text(found.as_toml(), encoding="utf-8")
            text = found.as_toml()
    finally:
        if text:
            print(f"{text}\nSaved {out}, the best found in {time.monotonic() - start:.0f} seconds.")
