"""mpd finetune: tune the language model itself."""

import argparse
from pathlib import Path
from typing import Any

from mpd.cli.common import add_command, add_device_options, add_folder_options
from mpd.cli.summary import print_saved
from mpd.cli.table_options import add_table_options
from mpd.cli.training_options import (
    add_prompt_options,
    add_task_options,
    from_flags,
    read_training_sets,
    training_table_options,
    with_text_columns,
)
from mpd.errors import require
from mpd.files import work_folder
from mpd.storage.saving import output_folder, save_classifier
from mpd.training.settings import Settings
from mpd.training.tuning import HEADS, METHODS, PROGRESS_FILES, FinetuneOptions

EXAMPLES = """
  mpd finetune train.csv --model sentence-transformers/all-MiniLM-L6-v2 --out intents
  mpd finetune train.csv --dev dev.csv --task snli --model FacebookAI/roberta-base --out entailment
  mpd finetune train.csv --dev dev.csv --lora 8 --out router
  mpd finetune train.csv --dev dev.csv --task stsb --demonstrations 4 --out similarity"""


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "finetune", "train the language model too; resumes after a kill", EXAMPLES)
    add = parser.add_argument
    add("train", metavar="TRAIN", help="a table of labelled rows")
    add("--dev", metavar="FILE", help="validation rows (default: some training rows are held out)")
    add_folder_options(parser)
    add_task_options(parser)
    add(
        "--method",
        choices=METHODS,
        default="auto",
        help="standard is a linear layer; auto is prompt if the model has an LM head",
    )
    add("--lora", type=int, default=0, metavar="RANK", help="tune adapters of this rank, in far less memory")
    add("--steps", type=int, metavar="N", help="default: a few epochs, and at least 100")
    add("--batch", type=int, metavar="N", help="rows in a step (default: 8 to 32, by the model and the rows)")
    add(
        "--rate", type=float, metavar="R", help="the peak learning rate (default: by the model and the batch)"
    )
    add("--head", choices=HEADS, default="words", help="mpd adds the transport head after tuning")
    add("--ensemble", action="store_true", help="tune a model for each template, and average them")
    add("--keep-tuned", action="store_true", help="save the tuned model even if the frozen one is better")
    add_prompt_options(parser)
    add_device_options(parser)
    add_table_options(parser)
    parser.set_defaults(run=run, progress=True)


def run(args: argparse.Namespace) -> None:
    require("train", "torch", "transformers", "peft")
    settings, options = from_flags(Settings, args), from_flags(FinetuneOptions, args)
    with output_folder(Path(args.out), args.overwrite):
        task, train, dev = read_training_sets(args)
        from mpd.training.tuning.finetune import finetune

        with work_folder(Path(f"{Path(args.out).resolve()}.tuning"), PROGRESS_FILES) as work:
            model = finetune(task, train, dev, settings, options, work)
            model = with_text_columns(model, training_table_options(args, task))
            save_classifier(model, Path(args.out), args.overwrite, not args.no_examples)
    print_saved(model, args)
