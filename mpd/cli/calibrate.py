"""mpd calibrate: store the limits at which a classifier refuses texts."""

import argparse
from pathlib import Path
from typing import Any

from mpd.cli.common import add_command, add_device_options, add_folder_options, print_json
from mpd.cli.printing import print_figures
from mpd.cli.table_options import add_table_options, table_options
from mpd.evaluation.bounds import CONFIDENCE
from mpd.storage.loading import load_classifier
from mpd.storage.saving import output_folder, save_classifier
from mpd.tables.examples import read_examples
from mpd.training.calibration import calibrate

EXAMPLES = """
  mpd calibrate router labelled.csv --accuracy 0.95 --out router-95
  mpd calibrate router --accuracy 0.9 --max-novelty 0.95 --out router --overwrite

Every command and server then refuses the texts that are past the stored limits."""


def add_parser(commands: Any) -> None:
    summary = "store the threshold at which answers are right often enough"
    parser = add_command(commands, "calibrate", summary, EXAMPLES)
    add = parser.add_argument
    add("folder", metavar="DIR", help="a classifier")
    add("file", nargs="?", metavar="LABELLED", help="a random sample of texts (default: the training rows)")
    add("--accuracy", type=float, metavar="A", help="the share of answers that must be right, such as 0.95")
    add("--max-novelty", type=float, metavar="N", help="also refuse texts above this novelty, such as 0.95")
    add("--confidence", type=float, default=CONFIDENCE, metavar="C", help="in the promise (default: 0.95)")
    add("--json", action="store_true", help="print one object")
    add_folder_options(parser)
    add_device_options(parser)
    add_table_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    with output_folder(Path(args.out), args.overwrite):
        old = load_classifier(args.folder, args.device, args.threads)
        options = table_options(args, old.text_columns, old.classes)
        examples = read_examples(args.file, options, keep_bad_texts=True) if args.file else None
        model, found = calibrate(old, examples, args.accuracy, args.max_novelty, args.confidence, True)
        save_classifier(model, Path(args.out), args.overwrite, not args.no_examples)
    if args.json:
        print_json(found)
        return
    print_figures({name: value for name, value in found.items() if name not in ("accuracy", "confidence")})
    print(f"Saved {args.out}.")
    if "accuracy" in found:
        rows = args.file or ("its calibration rows" if model.calibration else "its training rows")
        print(
            f"On texts like those of {rows}, it answers about {found['answered']:.0%}, and with "
            f"{100 * found['confidence']:g}% confidence at least {100 * found['accuracy']:g}% of those are "
            "right.",
            "That assumes that the rows are a random sample of the texts to come, with the right labels.",
            sep="\n",
        )
