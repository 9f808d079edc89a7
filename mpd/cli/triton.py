"""mpd triton: put classifiers into a model repository for NVIDIA Triton."""

import argparse
from pathlib import Path
from typing import Any

from mpd.cli.common import add_command
from mpd.serving.contract import model_names
from mpd.serving.nvidia.repository import TritonOptions, write_models
from mpd.storage.rows import without_data_folders

EXAMPLES = """
  mpd triton sentiment router --out models
  tritonserver --model-repository models

  mpd triton sentiment-gpu --out models --device cuda --max-batch-size 1024 --overwrite"""


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "triton", "write a model repository for NVIDIA Triton", EXAMPLES)
    add = parser.add_argument
    add("folders", nargs="+", metavar="DIR", help="classifiers, each named after its folder")
    add("--out", required=True, metavar="REPOSITORY", help="new, or one that holds other models")
    add("--overwrite", action="store_true", help="replace classifiers of the same names there")
    add("--device", choices=("cpu", "cuda"), help="on the server (default: cuda for fp16, else cpu)")
    add("--threads", type=int, metavar="N", help="CPU threads of each model (default: the server's CPUs)")
    for name, meaning in (
        ("max_batch_size", "texts in a request, and in a batch"),
        ("max_queue", "requests that may wait"),
        ("max_characters", "of a text"),
    ):
        flag, default = f"--{name.replace('_', '-')}", getattr(TritonOptions, name)
        add(flag, type=int, default=default, metavar="N", help=f"{meaning} (default: %(default)s)")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    options = TritonOptions(
        args.device, args.threads, args.max_batch_size, args.max_queue, args.max_characters
    )
    folders = model_names(without_data_folders(args.folders))
    write_models(folders, Path(args.out), options, args.overwrite)
    print(f"Wrote {', '.join(folders)} to {args.out}. Triton's Python needs mpd, with numpy below 2.")
    print(f"Serve with: tritonserver --model-repository {args.out}")
