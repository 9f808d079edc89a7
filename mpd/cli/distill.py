"""mpd distill: teach a small, fast student, or build a cascade of students and their teacher."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from mpd.cli.common import add_command, add_device_options, add_folder_options
from mpd.cli.hosted_options import add_api_options, add_call_limit
from mpd.cli.summary import print_saved
from mpd.cli.table_options import add_table_options, table_options
from mpd.cli.training_options import from_flags, valid_labels
from mpd.encoders.opening import PRECISIONS
from mpd.errors import MPDError
from mpd.storage.loading import load_classifier
from mpd.storage.saving import output_folder, save_classifier
from mpd.tables.examples import read_descriptions, read_texts
from mpd.tables.logs import read_log
from mpd.training.distillation import AUTO, MAX_UNREAD, DistillOptions
from mpd.training.distillation.distill import distill
from mpd.training.distillation.from_log import distill_log
from mpd.training.distillation.plot import curve_lines, savings_lines
from mpd.training.distillation.stages import Distilled

LOG_FLAGS = "valid_labels", "descriptions", "label_column"

EXAMPLES = """
  mpd distill router last-month.csv --out router-small
  mpd distill router last-month.csv --model static --out router-static
  mpd distill router last-month.csv --agreement 0.95 --out router-fast
  mpd distill router texts.txt --model sentence-transformers/all-MiniLM-L12-v2 --epochs 3 --out small
  mpd distill llm-log.jsonl --answers response --agreement 0.95 --report savings.html --out local"""


def add_parser(commands: Any) -> None:
    parser = add_command(
        commands, "distill", "teach a small, fast student, from a classifier or an LLM's log", EXAMPLES
    )
    add = parser.add_argument
    add("folder", metavar="DIR|LOG", help="the teacher; or with --answers, a table of an LLM's answers")
    add("unlabelled", nargs="?", metavar="UNLABELLED", help="a table of texts; a few thousand are enough")
    add_folder_options(parser, examples=False)
    add(
        "--model",
        default=AUTO,
        metavar="NAME",
        help="a model to tune, or static for word vectors (default: the small model that suits the task)",
    )
    add(
        "--agreement",
        type=float,
        metavar="A",
        help="build the fastest cascade that is proved to agree with the teacher on this share of texts",
    )
    add(
        "--start-from",
        action="append",
        default=[],
        metavar="NAME",
        help="a small model to consider in place of the usual ones; may be repeated",
    )
    add(
        "--teacher-rows",
        type=int,
        default=DistillOptions.teacher_rows,
        metavar="N",
        help="the most texts that the teacher reads (default: %(default)s); the rest teach a static student",
    )
    add("--read-all", action="store_true", help="the teacher reads on when the student no longer gains")
    add("--report", metavar="FILE.html", help="also write a page of what the cascade saves")
    add("--epochs", type=int, default=2, metavar="N", help="default: 2; with 0, only a head is fitted")
    add("--drop-limits", action="store_true", help="leave out the teacher's threshold and novelty limit")
    add("--seed", type=int, default=0, metavar="S")
    add("--precision", choices=PRECISIONS, default="auto")
    add_call_limit(parser)
    add_api_options(parser)
    add = parser.add_argument_group("learning from a log").add_argument
    add("--answers", metavar="COLUMN", help="the column of the LLM's answers, or of chat messages")
    add(
        "--valid-labels",
        type=valid_labels,
        metavar="A,B,...|FILE",
        help="the classes (default: the labels that recur in the answers)",
    )
    add("--descriptions", metavar="FILE", help="a table with the columns label and description")
    add(
        "--label-column",
        metavar="NAME",
        help="true labels, which only measure the accuracy (default: label, if present)",
    )
    add_device_options(parser)
    add_table_options(parser, labelled=False)
    parser.set_defaults(run=run, progress=True)


def run(args: argparse.Namespace) -> None:
    options = from_flags(DistillOptions, args)
    _check_arguments(args)
    with output_folder(Path(args.out), args.overwrite):
        distilled = _from_log(args, options) if args.answers else _from_teacher(args, options)
        save_classifier(distilled.model, Path(args.out), args.overwrite)
    if distilled.curve:
        print(*curve_lines(distilled.curve), "", sep="\n")
    print_saved(distilled.model, args)
    if distilled.savings and not distilled.curve:
        print("", *savings_lines(distilled.savings), sep="\n")
    if args.agreement:
        print(
            f"With 95% confidence, it agrees with its teacher on {100 * args.agreement:g}% of texts or more.",
            f"That assumes that {args.unlabelled or args.folder} is a random sample of the texts to come. "
            "It holds whether repeated messages keep coming or new ones take their place.",
            sep="\n",
        )
    if distilled.model.hands_on:
        print("A text that it gives no label is yours to send to the LLM, and counts as agreeing.")
    if args.report:
        print(f"Wrote {args.report}.")


def _check_arguments(args: argparse.Namespace) -> None:
    if bool(args.answers) == bool(args.unlabelled):
        raise MPDError("Give a classifier and a table of texts, or else a log and its --answers COLUMN.")
    for flag in () if args.answers else LOG_FLAGS:
        if getattr(args, flag):
            raise MPDError(f"--{flag.replace('_', '-')} is for learning from a log, with --answers.")
    if args.report and Path(args.report).exists() and not args.overwrite:
        raise MPDError(f"{args.report} exists. Choose another name, or pass --overwrite.")


def _from_teacher(args: argparse.Namespace, options: DistillOptions) -> Distilled:
    teacher = load_classifier(args.folder, "cpu" if args.device == "cpu" else "auto", args.threads)
    table = replace(table_options(args, teacher.text_columns), label_flags=False)
    return distill(
        teacher, read_texts(args.unlabelled, table, args.teacher_rows + MAX_UNREAD, args.seed).texts, options
    )


def _from_log(args: argparse.Namespace, options: DistillOptions) -> Distilled:
    table = replace(table_options(args), label_flags=False)
    logged = read_log(args.folder, args.answers, table, args.teacher_rows, args.seed)
    descriptions = read_descriptions(args.descriptions, table) if args.descriptions else None
    return distill_log(logged, options, args.valid_labels or (), descriptions)
