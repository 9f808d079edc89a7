"""mpd label: label texts on a page, while the classifier learns."""

import argparse
import shlex
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from mpd.cli.common import add_command, add_device_options
from mpd.cli.table_options import add_table_options, table_options
from mpd.storage.loading import load_classifier
from mpd.tables.examples import read_texts
from mpd.texts import as_texts

MAX_TEXTS = 100_000  # a larger table is sampled; this is far more than one person labels

EXAMPLES = """
  mpd label router inbox.csv --out labels.csv
  mpd add router labels.csv --out router2

  mpd train --classes billing,delivery,account --out start && mpd label start inbox.csv --out labels.csv"""


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "label", "label texts on a page, while the classifier learns", EXAMPLES)
    add = parser.add_argument
    add("folder", metavar="DIR", help="a classifier, which may be zero-shot; it is not changed")
    add("unlabelled", metavar="UNLABELLED", help="a table of texts")
    add("--out", required=True, metavar="FILE", help=".csv, .tsv or .jsonl; an existing file is continued")
    add("--port", type=int, default=8100, metavar="N", help="default: %(default)s; 0 takes any free port")
    add_device_options(parser)
    add_table_options(parser, labelled=False)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from mpd.serving.labelling.page import LabellingPage

    model = load_classifier(args.folder, args.device, args.threads)
    rows = read_texts(args.unlabelled, table_options(args, model.text_columns), sample=MAX_TEXTS).texts
    texts = as_texts(rows, model.pairs)
    with LabellingPage(model, texts, Path(args.out), args.port, args.exact_cells) as page:
        with suppress(KeyboardInterrupt):
            print(f"Label at {page.url} and stop with Ctrl+C. Each label is saved at once.", flush=True)
            while True:
                time.sleep(3600)
        print(f"\n{args.out} holds {page.labelled:,} labels.", flush=True)
        if page.labelled:
            command = ["mpd", "add", args.folder, args.out, "--out", "NEW"]
            command += ["--skip-unlabelled"] * bool(page.blank_rows) + ["--exact-cells"] * args.exact_cells
            print(f"To learn them: {shlex.join(command)}", flush=True)
