"""mpd compare: what a new version of a classifier changes."""

import argparse
import sys
from typing import Any

from mpd.cli.common import add_command, add_device_options, print_json
from mpd.cli.printing import print_table, shown
from mpd.cli.table_options import add_table_options, options_for
from mpd.errors import MPDError
from mpd.evaluation.comparison import compare
from mpd.storage.loading import load_classifier
from mpd.tables.examples import read_examples

DROPPED = 3  # the exit status; 1 is an error, and 2 a mistake in the arguments
LISTED = 10  # classes, and kinds of change; --json has more
EXAMPLES = f"""
  mpd compare router router2 inbox.csv
  mpd compare router router2 test.csv --max-drop 1 --json

The exit status is {DROPPED} if the accuracy falls by more than --max-drop, and 1 on an error."""


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "compare", "show what a new version of a classifier changes", EXAMPLES)
    add = parser.add_argument
    add("old", metavar="OLD", help="a classifier")
    add("new", metavar="NEW", help="the classifier that may take its place")
    add("file", metavar="FILE", help="a table of texts, with or without labels")
    add("--json", action="store_true", help="print one object")
    add(
        "--max-drop", type=float, metavar="POINTS", help="the fall in accuracy to allow: 1 is from 90 to 89%%"
    )
    add_device_options(parser)
    add_table_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    gated = args.max_drop is not None
    if gated and not 0 <= args.max_drop <= 100:
        raise MPDError(f"--max-drop is a number of points from 0 to 100, not {args.max_drop:g}.")
    old, new = (load_classifier(folder, args.device, args.threads) for folder in (args.old, args.new))
    options = options_for(old, args)
    examples = read_examples(args.file, options, labelled=None, keep_bad_texts=True)
    if gated and not examples.labels:
        raise MPDError(f"--max-drop needs labels, and {args.file} has none. Name them with --label-column.")
    found = compare(old, new, examples, progress=True)
    if gated:
        found["passed"] = round(-100 * found["difference"], 9) <= args.max_drop
    (print_json if args.json else _print)(found)
    if found.get("passed", True):
        return 0
    drop = -100 * found["difference"]
    print(f"{args.new} is {drop:.2f} points worse, and --max-drop is {args.max_drop:g}.", file=sys.stderr)
    return DROPPED


def _verdict(low: float, high: float) -> str:
    """From the interval of a gain."""
    return "better" if low > 0 else "worse" if high < 0 else "not clearly better or worse"


def _print(found: dict[str, Any]) -> None:
    print(
        f"{found['changed']:,} of {found['rows']:,} answers changed ({found['changed'] / found['rows']:.1%})."
    )
    if "error_difference" in found:
        low, high = found["error_interval"]
        print(
            f"The new one is {_verdict(-high, -low)} by distance: {found['error_difference']:+.2f} grades "
            f"of mean error, likely from {low:+.2f} to {high:+.2f}."
        )
    if "difference" in found:
        (low, high), measure = found["interval"], next(iter(found["old"]))
        print(
            f"The new one is {_verdict(low, high)}: {100 * found['difference']:+.1f} points of {measure}, "
            f"likely from {100 * low:+.1f} to {100 * high:+.1f}."
        )
    for key in "added_classes", "removed_classes":
        if found.get(key):
            print(f"{key.replace('_', ' ').capitalize()}: {shown(found[key])}")
    for note in found["notes"]:
        print(note)
    old, new = found["old"], found["new"]
    names = [name for name in old | new if (old.get(name), new.get(name)) != (None, None)]
    print_table([{"old": old.get(n), "new": new.get(n), "": n.replace("_", " ")} for n in names])
    moved = sorted(found.get("classes", []), key=lambda one: -one["gained"] - one["lost"])
    columns = [
        "old",
        "new",
        "gained",
        "lost",
        *["old_recall", "new_recall"] * ("difference" in found),
        "label",
    ]
    print_table([one for one in moved[:LISTED] if one["gained"] + one["lost"]], columns, "Texts by class:")
    for change in found["changes"][:LISTED]:
        was, now = ("(refused)" if change[key] is None else shown(change[key]) for key in ("old", "new"))
        print(f"\n{was} -> {now}: {change['rows']:,}")
        for example in change["examples"]:
            print(
                f"  {shown(example['text'])}"
                + (f"  [{shown(example['label'])}]" if "label" in example else "")
            )
