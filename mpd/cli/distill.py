"""mpd distill: teach a small, fast student, or build a cascade of students and their teacher."""

import argparse
from pathlib import Path
from typing import Any

from mpd.cli.common import add_command, add_device_options, add_folder_options
from mpd.cli.summary import print_saved
from mpd.cli.table_options import add_table_options, table_options
from mpd.cli.training_options import from_flags
from mpd.encoders.opening import PRECISIONS
from mpd.errors import require
from mpd.storage.loading import load_classifier
from mpd.storage.saving import output_folder, save_classifier
from mpd.tables.examples import read_texts
from mpd.training.distillation import AUTO, MAX_UNREAD, DistillOptions

EXAMPLES = """
  mpd distill router last-month.csv --out router-small
  mpd distill router last-month.csv --model static --out router-static
  mpd distill router last-month.csv --agreement 0.95 --out router-fast
  mpd distill router texts.txt --model sentence-transformers/all-MiniLM-L12-v2 --epochs 3 --out small"""


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "distill", "teach a small, fast student from unlabelled texts", EXAMPLES)
    add = parser.add_argument
    add("folder", metavar="DIR", help="the teacher")
    add("unlabelled", metavar="UNLABELLED", help="a table of texts; a few thousand are enough")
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
    add("--epochs", type=int, default=2, metavar="N", help="default: 2; with 0, only a head is fitted")
    add("--drop-limits", action="store_true", help="leave out the teacher's threshold and novelty limit")
    add("--seed", type=int, default=0, metavar="S")
    add("--precision", choices=PRECISIONS, default="auto")
    add_device_options(parser)
    add_table_options(parser, labelled=False)
    parser.set_defaults(run=run, progress=True)


def run(args: argparse.Namespace) -> None:
    require("train", "torch", "transformers", "onnx")
    options = from_flags(DistillOptions, args)
    with output_folder(Path(args.out), args.overwrite):
        teacher = load_classifier(args.folder, "cpu" if args.device == "cpu" else "auto", args.threads)
        table = table_options(args, teacher.text_columns)
        texts = read_texts(args.unlabelled, table, args.teacher_rows + MAX_UNREAD, args.seed).texts
        from mpd.training.distillation.distill import distill
        from mpd.training.distillation.plot import curve_lines

        distilled = distill(teacher, texts, options)
        save_classifier(distilled.model, Path(args.out), args.overwrite)
    if distilled.curve:
        print(*curve_lines(distilled.curve), "", sep="\n")
    print_saved(distilled.model, args)
    if distilled.curve:
        print(
            f"With 95% confidence, it agrees with its teacher on {100 * args.agreement:g}% of texts or more.",
            f"That assumes that {args.unlabelled} is a random sample of the texts to come. It holds whether "
            "repeated messages keep coming or new ones take their place.",
            sep="\n",
        )
