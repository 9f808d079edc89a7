"""mpd train: make a classifier folder from a table."""

import argparse
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from mpd.cli.budget import add_budget_options, print_frontier
from mpd.cli.common import add_command, add_device_options, add_folder_options
from mpd.cli.hosted_options import add_api_options
from mpd.cli.summary import print_saved
from mpd.cli.table_options import add_table_options, comma_list
from mpd.cli.training_options import (
    add_prompt_options,
    add_task_options,
    from_flags,
    read_task,
    training_table_options,
    with_text_columns,
)
from mpd.dataset import Dataset
from mpd.errors import MPDError
from mpd.storage.saving import output_folder, save_classifier
from mpd.tables.examples import read_descriptions, read_examples, read_texts
from mpd.tables.options import TableOptions
from mpd.tables.sources import format_of
from mpd.training.frontier import train_within
from mpd.training.rows import MAX_ROWS
from mpd.training.settings import RECIPES, Settings
from mpd.training.trainer import POOL_ROWS

POOL_CANDIDATES = 10 * POOL_ROWS  # sampled from the file, so that POOL_ROWS remain once repeats are dropped

EXAMPLES = """
  mpd train tickets.csv --out router
  mpd train tickets.csv --unlabelled inbox.csv --descriptions teams.csv --out router
  mpd train tickets.csv --unlabelled inbox.csv --speed 500 --out fast
  mpd train --classes sports,business,politics --unlabelled news.txt --out zero-shot
  mpd train tickets.csv --api https://api.openai.com/v1 --model text-embedding-3-small --out hosted
  mpd train tickets.csv --api http://localhost:8080/v1 --llm qwen3 --out llm
  mpd train reviews.jsonl --task sst2 --shots 16 --out sentiment
  mpd train reviews.jsonl --task sst2 --recipe paper --passes separate --precision fp32 --out exact"""

log = logging.getLogger("mpd")


def add_parser(commands: Any) -> None:
    parser = add_command(
        commands, "train", "train a classifier from labelled rows, or from class names", EXAMPLES
    )
    add = parser.add_argument
    add(
        "train", nargs="?", metavar="TRAIN", help="a table with the columns text, label and, for pairs, text2"
    )
    add_folder_options(parser)
    add(
        "--unlabelled",
        metavar="FILE",
        help=f"texts with no labels to learn from too; up to {POOL_ROWS} are used",
    )
    add("--descriptions", metavar="FILE", help="a table with the columns label and description")
    add(
        "--classes",
        metavar="A,B,...",
        type=comma_list,
        help="train zero-shot on these names; TRAIN, if given, is unlabelled",
    )
    add_task_options(parser)
    add_api_options(parser)
    add("--language", default="auto", metavar="CODE", help="of the texts, such as de (default: detected)")
    add(
        "--recipe",
        choices=RECIPES,
        default="auto",
        help="auto tunes the head by cross-validation; paper is as published",
    )
    add_prompt_options(parser)
    add("--windows", type=int, default=1, metavar="N", help="read a longer text in up to N windows")
    add_budget_options(parser)
    add_device_options(parser)
    add_table_options(parser)
    parser.set_defaults(run=run, progress=True)


def run(args: argparse.Namespace) -> None:
    task = read_task(args)
    settings = replace(from_flags(Settings, args), task=task)
    options = training_table_options(args, task)
    if not (args.train or args.classes or args.descriptions or args.task):
        raise MPDError("Give a table of labelled rows, or name the classes with --classes or --descriptions.")
    with output_folder(Path(args.out), args.overwrite):
        names = [name for name in args.classes or () if name]
        rows, pool = Dataset(), []
        if args.train and names:
            log.info("With --classes, any labels in %s are not used.", args.train)
            pool += read_texts(args.train, options, POOL_CANDIDATES, args.seed).texts
        elif args.train:
            rows = read_examples(args.train, options, max_rows=MAX_ROWS)
        if args.unlabelled:
            pool += read_texts(
                args.unlabelled, _pool_options(args, options), POOL_CANDIDATES, args.seed
            ).texts
        descriptions = read_descriptions(args.descriptions, options) if args.descriptions else None
        model = with_text_columns(
            train_within(rows, settings, names or rows.space.classes, pool, descriptions), options
        )
        save_classifier(model, Path(args.out), args.overwrite, not args.no_examples)
    print_frontier(model)
    print_saved(model, args)


def _pool_options(args: argparse.Namespace, options: TableOptions) -> TableOptions:
    """The options for the pool's file. If its format is not TRAIN's, only columns and encoding carry over."""
    if not args.train:
        return options
    if format_of(Path(args.train)) != format_of(Path(args.unlabelled)):
        options = TableOptions(
            text_column=options.text_column, text2_column=options.text2_column, encoding=options.encoding
        )
    # In place of several text columns, the file may have its texts already joined.
    return replace(options, accept_joined_text=len(options.text_columns) > 1)
