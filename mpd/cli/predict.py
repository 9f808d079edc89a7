"""mpd predict: classify texts given on the command line."""

import argparse
import logging
import os
import re
from typing import Any

from mpd.cli.common import add_command, add_device_options, print_json
from mpd.cli.printing import shown
from mpd.errors import MPDError
from mpd.inference.explain import CLASSES, explain
from mpd.inference.scores import check_top_k
from mpd.storage.loading import load_classifier
from mpd.texts import Text, as_texts

EXAMPLES = """
  mpd predict sentiment "A joy from start to finish." "Two hours I won't get back."
  mpd predict router "Where is my parcel?" --json --top-k 3 --threshold 0.8
  mpd predict router "Do penguins have knees?" --max-novelty 0.95
  mpd predict nli "A dog runs." --text2 "An animal moves." --explain"""

_FILE_NAME = re.compile(r"-|\S+\.(csv|tsv|txt|jsonl?|parquet|xlsx)(\.gz)?", re.IGNORECASE)
_SHOWN_CHARACTERS = 80

log = logging.getLogger("mpd")


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "predict", "classify a few texts", EXAMPLES)
    add = parser.add_argument
    add("folder", metavar="DIR", help="a classifier: a folder, or a Hugging Face repository")
    add("texts", nargs="+", metavar="TEXT")
    add("--text2", nargs="+", action="extend", metavar="TEXT", help="for pairs: the second text of each")
    add("--json", action="store_true", help="print a list of objects")
    add("--top-k", type=int, metavar="K", help="give only the K likeliest classes")
    add("--threshold", type=float, metavar="P", help="give no label below this confidence")
    add("--max-novelty", type=float, metavar="P", help="give no label above this novelty, such as 0.95")
    add("--novelty", action="store_true", help="show how unlike the training texts each text is, from 0 to 1")
    add("--explain", action="store_true", help="show warnings, the words that decided and similar rows")
    add_device_options(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    model = load_classifier(args.folder, args.device, args.threads)
    if name := next(filter(_names_a_file, args.texts), None):
        log.warning("%s is read as a text. For a file's rows, run: mpd score %s %s", name, args.folder, name)
    if model.pairs and len(args.text2 or ()) != len(args.texts):
        raise MPDError(f"{args.folder} reads pairs. Give a second text for each TEXT, with --text2.")
    if args.text2 and not model.pairs:
        raise MPDError(f"{args.folder} reads single texts. Leave out --text2.")
    check_top_k(args.top_k)
    novelty = model.check_limits(args.threshold, args.max_novelty) or args.novelty
    texts = as_texts(zip(args.texts, args.text2, strict=True) if args.text2 else args.texts)
    records = model.score(texts, novelty=novelty, fallback=True).records(
        args.threshold, args.top_k, args.max_novelty
    )
    if args.explain:
        explained = explain(model, texts, top_k=args.top_k or CLASSES)
        records = [explanation | record for explanation, record in zip(explained, records, strict=True)]
        if model.missing_rows:
            log.warning("No similar training texts can be shown. %s", model.missing_rows)
    if args.json:
        print_json(records)
        return
    for text, record in zip(args.texts, records, strict=True):
        _print_answer(text, record, model.space.kind)
        if args.explain:
            _print_explanation(record, model.space.kind)
        elif args.top_k and "reason" not in record:
            print(*(f"  {name}\t{p:.3f}" for name, p in record["probabilities"].items()), sep="\n")


def _names_a_file(text: str) -> bool:
    return bool(_FILE_NAME.fullmatch(text)) or os.path.isfile(text)  # unlike Path's, it takes any string


def _print_answer(text: str, record: dict[str, Any], kind: str) -> None:
    label = record["label"]
    cells = ["(abstained)" if label is None else f"{label:.3f}" if kind == "regression" else str(label)]
    if kind != "regression":
        cells.append(f"{record['confidence']:.3f}")
    cells.append(_one_line(text) + " (cut)" * record["cut"])
    if "novelty" in record:
        cells.append(f"novelty {record['novelty']:.2f}")
    if "stage" in record:
        cells.append(f"stage {record['stage']}")
    if record.get("fallback"):
        cells.append("fallback: the hosted stage gave no answer")
    if "reason" in record:
        cells.append(record["reason"])
    print(*cells, sep="\t")


def _print_explanation(record: dict[str, Any], kind: str) -> None:
    if "reason" in record:  # the answer's line has given it, and there is nothing else to explain
        return
    for warning in record["warnings"]:
        print(f"  Warning: {warning['message']}")
    for sentence in record["why"]:
        print(f"  {sentence}")
    if kind != "regression":
        likeliest = (f"{one['label']} {one['probability']:.1%}" for one in record["classes"])
        print(f"  The likeliest classes: {', '.join(likeliest)}.")
    if record["nearest"]:
        print("  Similar training texts:")
    for row in record["nearest"]:
        print(f"    {shown(row['label'])}: {_one_line(row['text'])}")


def _one_line(text: Text) -> str:
    return " ".join((text if isinstance(text, str) else " | ".join(text)).split())[:_SHOWN_CHARACTERS]
