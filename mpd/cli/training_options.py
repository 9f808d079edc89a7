"""The flags that train, search and finetune share."""

import argparse
import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from mpd.cli.table_options import add_none_label, comma_list, table_options
from mpd.dataset import Dataset
from mpd.encoders.opening import PRECISIONS
from mpd.errors import MPDError
from mpd.inference.model import Model
from mpd.prompts.preparation import STRIPS
from mpd.tables.examples import read_examples
from mpd.tables.options import TableOptions
from mpd.tasks.task import Task, load_task, preset_names
from mpd.training.rows import MAX_ROWS, training_sets
from mpd.training.settings import DEFAULT_MODEL, PASSES


def add_task_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--task", metavar="PRESET|FILE.toml", help=f"templates and label words: {', '.join(preset_names())}")
    add(
        "--model",
        default=DEFAULT_MODEL,
        metavar="NAME",
        help="a name on the hub, or a folder (default: chosen by the language and the number of classes)",
    )
    add("--regression", action="store_true", help="the labels are numbers on a scale")
    add("--ordered", type=comma_list, metavar="A,B,...", help="the labels are these grades, the lowest first")
    add("--hierarchy", action="store_true", help="repeated --label-column gives the levels, the widest first")
    add_none_label(parser)
    add("--exact-labels", action="store_true", help="keep apart labels that differ in case, as IT and it")
    add(
        "--valid-labels",
        type=valid_labels,
        metavar="A,B,...|FILE",
        help="leave out the rows that have any other label",
    )
    add("--shots", type=int, metavar="K", help="use only the first K rows of each class")
    add("--precision", choices=PRECISIONS, default="auto", help="auto is int8 on a CPU and fp16 on CUDA")
    add(
        "--strip",
        action="append",
        choices=STRIPS,
        default=[],
        help="take this out of every text, now and whenever the classifier runs; it may be repeated",
    )
    add(
        "--text-prefix",
        metavar="TEXT",
        help="what a sentence model reads before every text (default: its own, such as 'query: ' for e5)",
    )
    add(
        "--max-length",
        type=int,
        metavar="N",
        help="tokens read at once, or bytes with --api (default: 512 tokens, or the model's limit)",
    )


def add_prompt_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--seed", type=int, default=0, metavar="S", help="the same seed and rows give the same classifier")
    add("--passes", choices=PASSES, default="shared", help="one pass for all templates, or one each")
    add(
        "--demonstrations",
        type=int,
        default=0,
        metavar="DRAWS",
        help="show a row of each class; average DRAWS draws",
    )
    add(
        "--sentence-model",
        default="auto",
        metavar="NAME|none",
        help="for a further view, or to find demonstrations",
    )


def from_flags(kind: Any, args: argparse.Namespace) -> Any:
    """A dataclass whose fields are named like the flags."""
    if getattr(args, "demonstrations", 0) and args.no_examples:
        raise MPDError("Demonstrations are training rows, so --no-examples can't leave those out.")
    return kind(**{field.name: getattr(args, field.name) for field in fields(kind) if field.name in args})


def read_task(args: argparse.Namespace) -> Task:
    task = load_task(args.task)
    return replace(
        task,
        regression=task.regression or args.regression,
        exact_labels=task.exact_labels or args.exact_labels,
        ordered=args.ordered or task.ordered,
        hierarchy=task.hierarchy or args.hierarchy,
        none_label=task.none_label if args.none_label is None else args.none_label,
    )


def training_table_options(args: argparse.Namespace, task: Task) -> TableOptions:
    options = replace(table_options(args, classes=task.ordered or task.label_words), hierarchy=task.hierarchy)
    return replace(options, label_numbers=True) if task.regression else options


def with_text_columns(model: Model, options: TableOptions) -> Model:
    """The classifier, which now remembers its text columns if there were several."""
    return replace(model, text_columns=options.text_columns) if len(options.text_columns) > 1 else model


def read_training_sets(args: argparse.Namespace) -> tuple[Task, Dataset, Dataset | None]:
    """The task, the training rows, and the dev rows if there are any."""
    task = read_task(args)
    options = training_table_options(args, task)
    rows = read_examples(args.train, options, max_rows=MAX_ROWS)
    dev = read_examples(args.dev, options, max_rows=MAX_ROWS) if args.dev else None
    return training_sets(task, rows, dev, args.valid_labels, args.shots)


def valid_labels(text: str) -> list[str]:
    """The labels in a list with commas, or in the lines of the file that `text` names."""
    try:
        names = Path(text).read_text("utf-8-sig").splitlines() if os.path.isfile(text) else comma_list(text)
    except (OSError, UnicodeDecodeError) as error:
        raise argparse.ArgumentTypeError(f"{text} can't be read as UTF-8 text: {error}") from None
    if len(labels := [name.strip() for name in names if name.strip()]) < 2:
        raise argparse.ArgumentTypeError(
            f"{text} is neither two or more labels, nor a file with one on each line."
        )
    return labels
