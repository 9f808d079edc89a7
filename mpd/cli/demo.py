"""mpd demo: train on the rows that ship with mpd, score new texts, and build a cascade."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

from mpd import demo
from mpd.cli.common import add_command, add_device_options
from mpd.dataset import Dataset
from mpd.evaluation.timing import time_batches
from mpd.inference.model import Model
from mpd.machine import cpu_name
from mpd.storage.loading import load_classifier
from mpd.storage.saving import save_classifier
from mpd.training.distillation import DistillOptions
from mpd.training.settings import DEFAULT_MODEL, SMALL_SENTENCE_MODEL, Settings, default_model
from mpd.training.train import train

AGREEMENT = 0.9  # the demo's pool is too small to prove 0.95
EXAMPLES = """
  mpd demo
  mpd demo --model distilbert/distilroberta-base"""


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "demo", "train on 32 support messages, then route new ones", EXAMPLES)
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, metavar="NAME", help="default: %(default)s")
    add("--start-from", metavar="NAME", help="the cascade's sentence model")
    add_device_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    (texts, labels), new = demo.examples(), demo.new_texts()
    print(f"Training on {len(texts)} support messages. A first run downloads models.", flush=True)
    start = time.perf_counter()
    settings = Settings(model=args.model, device=args.device, threads=args.threads, progress=True)
    model = train(Dataset(list(texts), labels), settings)
    models = " and ".join(model.first.summary()["models"])
    print(f"That took {time.perf_counter() - start:.0f} s. It uses {models}.\n")
    with tempfile.TemporaryDirectory() as folder:
        save_classifier(model, Path(folder))
        classifier = load_classifier(folder, args.device, args.threads)
        _route(classifier, new)
        one, many = (time_batches(classifier.score, new + texts, batch, 2) for batch in (1, 32))
        print(f"\n{many['texts_per_second']:.1f} texts a second in batches, {one['p50_ms']:.0f} ms for one.")
        print(f"CPU: {cpu_name()}")
        _show_cascade(classifier, args)


def _show_cascade(teacher: Model, args: argparse.Namespace) -> None:
    from mpd.training.distillation.distill import distill
    from mpd.training.distillation.plot import curve_lines

    pool = demo.pool()
    print(f"\nNow it teaches faster students, on {len(pool)} unlabelled messages.", flush=True)
    machine = {"device": args.device, "threads": args.threads, "progress": True}
    start_from = [args.start_from or default_model(SMALL_SENTENCE_MODEL)]
    options = DistillOptions(agreement=AGREEMENT, epochs=0, start_from=start_from, **machine)
    distilled = distill(teacher, pool, options)
    assert distilled.curve is not None
    print("", *curve_lines(distilled.curve), "", sep="\n")
    _route(distilled.model, demo.new_texts())
    print(f"\nWith 95% confidence, it agrees with its teacher on at least {AGREEMENT:.0%} of such messages.")
    print(f"From its stages' timings, it is about {distilled.curve.chosen.speed:,.1f} times as fast.")
    print("These messages are few and easy. Try mpd distill --agreement 0.95 on a few thousand of your own.")


def _route(classifier: Model, texts: list[str]) -> None:
    for text, found in zip(texts, classifier.score(texts).records(), strict=True):
        stage = f"  stage {found['stage']}" if "stage" in found else ""
        print(f"  {found['label']:<9} {found['confidence']:.2f}{stage}  {text}")
