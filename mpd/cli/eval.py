"""mpd eval: measure a classifier on labelled rows."""

import argparse
from pathlib import Path
from typing import Any

from mpd.cli.common import add_command, add_device_options, print_json
from mpd.cli.printing import print_figures, print_table
from mpd.cli.table_options import add_none_label, add_table_options, options_for
from mpd.errors import MPDError
from mpd.evaluation.labelled import evaluate_model
from mpd.files import staged
from mpd.storage.loading import load_classifier
from mpd.tables.examples import read_examples

EXAMPLES = """
  mpd eval sentiment test.csv
  mpd eval sentiment test.jsonl --limit 1000 --json
  mpd eval router test.csv --threshold 0.7 --max-novelty 0.95
  mpd eval router test.xlsx --report report.html"""


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "eval", "measure a classifier on labelled rows", EXAMPLES)
    add = parser.add_argument
    add("folder", metavar="DIR", help="a classifier")
    add("file", metavar="FILE", help="a table of labelled rows")
    add("--json", action="store_true", help="print one object")
    add("--limit", type=int, metavar="N", help="read only the first N rows")
    add("--threshold", type=float, metavar="P", help="refuse texts below this confidence")
    add("--max-novelty", type=float, metavar="N", help="refuse texts above this novelty")
    add(
        "--report",
        nargs="?",
        const="report.html",
        metavar="FILE.html",
        help="also write a page (default: report.html)",
    )
    add("--overwrite", action="store_true", help="replace the page if it exists")
    add_none_label(parser)
    add_device_options(parser)
    add_table_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if args.report and Path(args.report).exists() and not args.overwrite:
        raise MPDError(f"{args.report} exists. Choose another name, or pass --overwrite.")
    model = load_classifier(args.folder, args.device, args.threads)
    options = options_for(model, args)
    examples = read_examples(args.file, options, limit=args.limit, keep_bad_texts=True)
    evaluation = evaluate_model(model, examples, args.threshold, args.max_novelty, True, args.none_label)
    if args.report:
        from mpd.evaluation.report import render_report

        with staged(Path(args.report), inputs=[Path(args.file)]) as new:  # it quotes the rows
            new.write_text(render_report(evaluation, f"{args.folder} on {args.file}"), encoding="utf-8")
    if args.json:
        print_json(evaluation.metrics)
        return
    metrics = dict(evaluation.metrics)
    stages, classes = metrics.pop("stages", []), metrics.pop("classes", [])
    thresholds = metrics.pop("class_thresholds", [])
    levels = metrics.pop("levels", [])
    print_figures(metrics)
    print_table(levels)
    print_table(stages)
    print_table(thresholds, ["threshold", "label"])
    columns = ["precision", "recall", "f1", "average_precision", "rows"]
    if "answered" in metrics:
        title = "By class, as deployed: a refused text counts as not found."
        print_table(classes, [*columns, "refused", "label"], title)
    else:
        print_table(classes, [*columns, "label"])
