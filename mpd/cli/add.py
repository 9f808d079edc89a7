"""mpd add: teach a classifier more rows or classes, correct its labels, or rename and remove classes."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from mpd.cli.common import add_command, add_device_options, add_folder_options
from mpd.cli.summary import print_saved
from mpd.cli.table_options import add_none_label, add_table_options, options_for
from mpd.dataset import Dataset
from mpd.errors import MPDError
from mpd.storage.loading import load_classifier
from mpd.storage.saving import output_folder, save_classifier
from mpd.tables.examples import read_examples
from mpd.tasks.labels import as_classes
from mpd.texts import as_texts
from mpd.training.editing import add_examples
from mpd.training.rows import MAX_ROWS

EXAMPLES = """
  mpd add router corrections.csv --out router2
  mpd add router new-class.jsonl --out router --overwrite
  mpd add router --rename refunds=billing --remove spam --out router2

A row whose text the classifier already holds replaces that text's label. Rows with no label are left out."""


def add_parser(commands: Any) -> None:
    parser = add_command(
        commands,
        "add",
        "add rows, or rename and remove classes, without encoding the old rows again",
        EXAMPLES,
    )
    add = parser.add_argument
    add("folder", metavar="DIR", help="a classifier, with its training rows beside it in DIR.data")
    add("rows", nargs="?", metavar="FILE", help="a table of new or corrected rows")
    add(
        "--rename",
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="rename a class; if NEW is a class too, merge the two",
    )
    add("--remove", action="append", default=[], metavar="CLASS", help="drop a class and its rows")
    add("--drop-limits", action="store_true", help="leave out a stored threshold and novelty limit")
    add_folder_options(parser)
    add_none_label(parser)
    add_device_options(parser)
    add_table_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if not (args.rows or args.rename or args.remove or args.none_label):
        raise MPDError("There is nothing to do. Give a table of rows, --rename or --remove.")
    with output_folder(Path(args.out), args.overwrite):
        old = load_classifier(args.folder, args.device, args.threads)
        options = options_for(old, args)
        if old.space.kind == "single" and old.first.examples:
            options = replace(options, skip_unlabelled=True)  # so that an empty list is no label, too
        examples = Dataset()
        if args.rows:
            examples = read_examples(args.rows, options, skip_unlabelled=True, max_rows=MAX_ROWS)
        examples = replace(examples, texts=as_texts(examples.texts, old.pairs))
        rename = [_old_and_new(pair, old.classes) for pair in args.rename]
        model = add_examples(
            old,
            examples,
            progress=True,
            rename=rename,
            remove=args.remove,
            drop_limits=args.drop_limits,
            none_label=args.none_label,
        )
        save_classifier(model, Path(args.out), args.overwrite, not args.no_examples)
    print_saved(model, args)


def _old_and_new(pair: str, classes: list[Any]) -> tuple[str, str]:
    """Split OLD=NEW. A class's own name may hold an equals sign, as `<=50K` does."""
    splits = [(pair[:index], pair[index + 1 :]) for index, sign in enumerate(pair) if sign == "="]
    if not splits:
        raise MPDError(f"--rename takes OLD=NEW, not {pair!r}.")
    old, new = next((split for split in splits if as_classes([split[0]], classes)[0] in classes), splits[0])
    return old, new.strip()
