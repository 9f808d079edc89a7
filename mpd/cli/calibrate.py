"""mpd calibrate: store the limits at which a classifier refuses texts, or gives a class."""

import argparse
from pathlib import Path
from typing import Any

from mpd.cli.common import add_command, add_device_options, add_folder_options, print_json
from mpd.cli.printing import print_figures, print_table
from mpd.cli.table_options import add_none_label, add_table_options, options_for
from mpd.errors import MPDError
from mpd.evaluation.bounds import CONFIDENCE
from mpd.evaluation.class_thresholds import RATES
from mpd.storage.loading import load_classifier
from mpd.storage.saving import output_folder, save_classifier
from mpd.tables.examples import read_examples
from mpd.tasks.labels import as_number
from mpd.training.calibration import calibrate

EXAMPLES = """
  mpd calibrate router labelled.csv --accuracy 0.95 --out router-95
  mpd calibrate router --accuracy 0.9 --max-novelty 0.95 --out router --overwrite
  mpd calibrate filter labelled.csv --min-recall spam=0.9 --out filter-90

Every command and server then applies the stored limits."""


def add_parser(commands: Any) -> None:
    summary = "store thresholds that prove an accuracy, or a class's recall or precision"
    parser = add_command(commands, "calibrate", summary, EXAMPLES)
    add = parser.add_argument
    add("folder", metavar="DIR", help="a classifier")
    add("file", nargs="?", metavar="LABELLED", help="a random sample of texts (default: the training rows)")
    add("--accuracy", type=float, metavar="A", help="the share of answers that must be right, such as 0.95")
    repeated: dict[str, Any] = {"action": "append", "default": [], "metavar": "CLASS=SHARE"}
    add("--min-recall", **repeated, help="the share of a class's texts that must get it; it may be repeated")
    add("--min-precision", **repeated, help="the share of a class's answers that must be right; likewise")
    add("--max-novelty", type=float, metavar="N", help="also refuse texts above this novelty, such as 0.95")
    add("--confidence", type=float, default=CONFIDENCE, metavar="C", help="in the promise (default: 0.95)")
    add("--json", action="store_true", help="print one object")
    add_folder_options(parser)
    add_none_label(parser)
    add_device_options(parser)
    add_table_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    rates = {name: _by_class(name, getattr(args, name)) for name in RATES}
    with output_folder(Path(args.out), args.overwrite):
        old = load_classifier(args.folder, args.device, args.threads).with_none_label(args.none_label)
        options = options_for(old, args)
        examples = read_examples(args.file, options, keep_bad_texts=True) if args.file else None
        model, found = calibrate(
            old, examples, args.accuracy, args.max_novelty, args.confidence, True, **rates
        )
        save_classifier(model, Path(args.out), args.overwrite, not args.no_examples)
    if args.json:
        print_json(found)
        return
    classes = found.pop("classes", [])
    print_figures({name: value for name, value in found.items() if name not in ("accuracy", "confidence")})
    print_table(classes, ["threshold", "recall", "precision", "rows", "label"])
    print(f"Saved {args.out}.")
    if "confidence" not in found:
        return
    rows = args.file or ("its calibration rows" if model.calibration else "its training rows")
    sure = f"{100 * found['confidence']:g}% confidence"
    if "accuracy" in found:
        print(
            f"On texts like those of {rows}, it answers about {found['answered']:.0%}, and with {sure} at "
            f"least {100 * found['accuracy']:g}% of those are right."
        )
    for one in classes:
        for name in filter(one.get, RATES):
            what = name.removeprefix("min_")
            print(f"With {sure}, the {what} of {one['label']} is at least {100 * one[name]:g}%.")
    print("That assumes that the rows are a random sample of the texts to come, with the right labels.")


def _by_class(name: str, pairs: list[str]) -> dict[str, float]:
    """Parse CLASS=SHARE. A class's own name may hold an equals sign."""
    flag, found = f"--{name.replace('_', '-')}", {}
    for pair in pairs:
        label, _, value = pair.rpartition("=")
        if not label or (share := as_number(value)) is None:
            raise MPDError(f"{flag} takes CLASS=SHARE, such as spam=0.9, not {pair!r}.")
        if label in found:
            raise MPDError(f"{flag} names {label!r} twice. Name it once.")
        found[label] = share
    return found
