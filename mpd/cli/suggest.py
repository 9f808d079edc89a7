"""mpd suggest: pick the texts that are most worth labelling."""

import argparse
from pathlib import Path
from typing import Any

from mpd.cli.common import add_command, add_device_options
from mpd.cli.table_options import add_table_options, table_options
from mpd.errors import MPDError
from mpd.files import claimed
from mpd.storage.loading import load_classifier
from mpd.tables.options import OUTPUT_FORMATS
from mpd.training.suggestion import SAMPLE

EXAMPLES = """
  mpd suggest router inbox.csv --count 50 --out next.xlsx
  mpd add router next.xlsx --out router2

The output has the input's columns, then an empty label, the prediction and its confidence."""


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "suggest", "pick the texts that are most worth labelling", EXAMPLES)
    add = parser.add_argument
    add("folder", metavar="DIR", help="a classifier")
    add("input", metavar="UNLABELLED", help="a table of texts, a folder or glob of tables, or -")
    add("--count", type=int, default=50, metavar="N", help="how many texts (default: 50)")
    add("--out", required=True, metavar="FILE", help="the table to write")
    add("--output-format", choices=OUTPUT_FORMATS, help="default: from the name of --out")
    add("--overwrite", action="store_true", help="replace --out if it exists")
    add("--sample", type=int, metavar="N", help=f"read only N texts of a larger pool (default: {SAMPLE:,})")
    add_device_options(parser)
    add_table_options(parser, labelled=False)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from mpd.serving.suggestion_file import write_suggestions

    out = Path(args.out)
    with claimed(out):  # first, so that a killed run's work is removed even if this one is refused
        if out.is_dir() or (out.exists() and not args.overwrite):
            raise MPDError(f"{out} exists, and may hold labels. Choose another name, or pass --overwrite.")
        model = load_classifier(args.folder, args.device, args.threads)
        options = table_options(args, model.text_columns)
        rows = write_suggestions(model, args.input, options, out, args.count, args.sample, args.output_format)
    print(f"Wrote {rows:,} texts to {out}, the most useful first. Fill in its label column, for mpd add.")
