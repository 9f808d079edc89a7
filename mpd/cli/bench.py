"""mpd bench: how fast a classifier is on this machine."""

import argparse
import logging
import math
import time
from dataclasses import replace
from itertools import takewhile
from typing import Any

from mpd.cli.common import add_command, add_device_options, print_json
from mpd.cli.table_options import add_table_options, options_for
from mpd.demo import new_texts
from mpd.errors import MPDError
from mpd.evaluation.labelled import evaluate_model
from mpd.evaluation.timing import BATCHES, stage_shares, time_batches
from mpd.inference.model import Model
from mpd.machine import allowed_cpus, cpu_name, peak_memory_mb
from mpd.storage.loading import load_classifier
from mpd.tables.examples import read_examples
from mpd.texts import Text, as_texts, problem

EXAMPLES = """
  mpd bench sentiment
  mpd bench sentiment test.csv --accuracy --json"""

log = logging.getLogger("mpd")


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "bench", "measure a classifier's speed, memory and load time", EXAMPLES)
    add = parser.add_argument
    add("folder", metavar="DIR", help="a classifier")
    add("file", nargs="?", metavar="FILE", help="a table of texts (default: the training rows)")
    add("--accuracy", action="store_true", help="FILE has labels: measure the accuracy too")
    add("--limit", type=int, default=1000, metavar="N", help="read only the first N rows (default: 1000)")
    add("--seconds", type=float, default=5, metavar="S", help="for each size of batch (default: 5)")
    add("--json", action="store_true", help="print one object")
    add_device_options(parser)
    add_table_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    if args.limit < 1 or not 0 <= args.seconds < math.inf:
        raise MPDError("--limit must be 1 or more, and --seconds 0 or more.")
    start = time.perf_counter()
    model = load_classifier(args.folder, args.device, args.threads)
    loading, options = time.perf_counter() - start, options_for(model, args)
    if model.hosted:
        model = _local_stages(model)
    examples = args.file and read_examples(args.file, options, args.accuracy, args.limit, True)
    rows = examples.texts if examples else model.kept_texts[: args.limit]
    samples: list[Text] = [(text, text) if model.pairs else text for text in new_texts()]
    texts = as_texts([text for text in rows if not problem(text)], model.pairs) or samples
    for stage in model.stages:
        stage.score(texts[:2])
    batches = [time_batches(model.score, texts, batch, args.seconds) for batch in BATCHES]
    found: dict[str, Any] = {
        "cpu": cpu_name(),
        "device": ", ".join(dict.fromkeys(stage.embedder.first.encoder.device for stage in model.stages)),
        "threads": args.threads or allowed_cpus(),
        "tokens_per_text": round(float(model.first.embedder.tokenize(texts[: args.limit]).lengths.mean()), 1),
        "load_seconds": round(loading, 2),
        "peak_memory_mb": peak_memory_mb(),
    }
    if model.is_cascade:
        found["stage_shares"] = stage_shares(model, texts)
        if not examples:
            log.warning("A cascade's speed depends on the texts. Give a FILE of those that it will meet.")
    if examples and args.accuracy:
        found["accuracy"] = evaluate_model(model, examples, progress=True).metrics.get("accuracy")
    if args.json:
        print_json({**found, "batches": batches})
        return
    print(*(f"{name.replace('_', ' '):<19} {value}" for name, value in found.items()), sep="\n")
    print(
        "",
        *("".join(f"{cell:>18}" for cell in row) for row in [batches[0], *map(dict.values, batches)]),
        sep="\n",
    )


def _local_stages(model: Model) -> Model:
    if not (local := list(takewhile(lambda stage: not stage.hosted, model.stages))):
        raise MPDError("This classifier's model is hosted, and timing it would be paid for.")
    log.warning("Only the local stages are measured, as calls to a hosted one are paid for.")
    return replace(model, stages=local)
