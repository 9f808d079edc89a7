"""mpd check: what the training rows alone say of a classifier."""

import argparse
from typing import Any

from mpd.cli.common import add_command, add_device_options, print_json
from mpd.cli.printing import print_table
from mpd.cli.summary import expected_accuracy, expected_distance
from mpd.storage.loading import load_classifier
from mpd.training.checking import check

LISTED = 15  # rows of each table; --json has them all
EXAMPLES = """
  mpd check router
  mpd check router --json

Each training row is predicted by a head that never saw it, so no test rows are needed."""


def add_parser(commands: Any) -> None:
    summary = "estimate the accuracy, and find wrong labels, from the training rows"
    parser = add_command(commands, "check", summary, EXAMPLES)
    parser.add_argument("folder", metavar="DIR", help="a classifier that holds its training rows")
    parser.add_argument("--json", action="store_true", help="print one object, with the lists in full")
    add_device_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    found = check(load_classifier(args.folder, args.device, args.threads))
    if args.json:
        print_json(found)
        return
    if "error_interval" in found:
        print(f"Expected error: {expected_distance(found)}.")
    estimate = f"Expected {'error' if found['accuracy'] is None else 'accuracy'}: {expected_accuracy(found)}"
    print(f"{estimate}, on texts like its {found['rows']:,} training rows.", *found["notes"], sep="\n")
    print_table(found.get("levels", []))
    weak = sorted((one for one in found["classes"] if one["needs_rows"]), key=lambda one: one["recall"])
    for title, rows, names in (
        (
            "Labels that may be wrong, or texts that are hard",
            found["suspects"],
            ["doubt", "label", "suggested", "text"],
        ),
        ("Classes that overlap", found["overlaps"], ["rows", "share", "classes"]),
        ("Classes that need more rows", weak, ["rows", "recall", "label"]),
    ):
        more = f" (the first {LISTED} of {len(rows):,}; --json has all)" * (len(rows) > LISTED)
        print_table(rows[:LISTED], names, f"{title}{more}:")
