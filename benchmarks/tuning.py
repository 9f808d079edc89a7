"""python -m benchmarks.tuning DATA [SUITE...]

Frozen, searched and fine-tuned classifiers side by side, each made by the commands that a user would type.
Runs each cell that has no row in the results yet, so it can be stopped and started. Then prints the table.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.data import RESULTS, SEEDS, add_results, read_results, read_rows
from mpd.evaluation.metrics import evaluate
from mpd.machine import cpu_name
from mpd.storage.loading import load_classifier

BASE, LARGE, TEST_ROWS = "FacebookAI/roberta-base", "FacebookAI/roberta-large", 500
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FIVE = ["sst2", "trec", "snli", "mrpc", "stsb"]
# The paper tunes on one template. These two presets have three, so the tuned runs take the paper's.
ONE_TEMPLATE = {
    "sst2": 'templates = ["{text} It was {mask}."]\n[label_words]\nnegative = "terrible"\npositive = "great"',
    "snli": 'templates = ["{text}? {mask}, {text2}"]\ntidy = true',
}
TUNE, SEARCH = "finetune {train} --dev {dev} --keep-tuned", "search {train} --dev {dev} --out {found}"
METHODS = {
    "frozen": ["train {train} --task {preset}"],
    "frozen, searched": [SEARCH + " --task {preset}", "train {train} --task {found}"],
    "frozen, renamed, searched": [SEARCH, "train {train} --task {found}"],
    "standard": [TUNE + " --task {preset} --method standard"],
    "prompt-based": [TUNE + " --task {single}"],
    "prompt-based, demonstrations": [TUNE + " --task {single} --demonstrations 4"],
    "prompt-based, three templates, MPD head": [TUNE + " --task {preset} --head mpd"],
    "prompt-based, ensemble of three": [TUNE + " --task {preset} --ensemble"],
    "prompt-based, LoRA, large": [TUNE + " --task {single} --lora 8"],
    "frozen MiniLM, all rows": ["train {train}"],
    "finetune MiniLM, all rows": ["finetune {train}"],
}
SUITES = {  # tasks, methods and the number of splits
    "compare": (["sst2", "snli"], ["frozen", "standard", "prompt-based"], 3),
    "side-by-side": (FIVE, ["frozen", "standard", "prompt-based"], 1),
    "searched": (FIVE, ["frozen, searched"], 1),
    "renamed": (["sst2", "agnews"], ["frozen", "frozen, renamed, searched"], 3),
    "demonstrations": (FIVE, ["prompt-based, demonstrations"], 1),
    "all-rows": (["banking77"], ["finetune MiniLM, all rows", "frozen MiniLM, all rows"], 1),
    "large": (["sst2"], ["prompt-based, LoRA, large"], 1),
    "templates": (
        ["sst2"],
        ["prompt-based, three templates, MPD head", "prompt-based, ensemble of three"],
        1,
    ),
}


def run_cell(data: Path, task: str, method: str, seed: int, threads: int, folder: Path) -> dict[str, Any]:
    """Run a method's commands on one split, and measure the classifier on the test rows."""
    files = {name: folder / f"{name}.jsonl" for name in ("train", "dev", "test")}
    all_rows = "all rows" in method
    sources = {"train": "train-all" if all_rows else f"train-{seed}", "dev": f"dev-{seed}", "test": "test"}
    classes = sorted(set(read_rows(data / task, sources["train"]).labels))
    for name, path in files.items():
        lines = (data / task / f"{sources[name]}.jsonl").read_text().splitlines()
        rows = list(map(json.loads, lines if all_rows else lines[:TEST_ROWS]))
        for row in rows if "renamed" in method else []:
            row["label"] = f"class_{classes.index(row['label'])}"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    single = folder / "single.toml"
    single.write_text(ONE_TEMPLATE.get(task, ""))
    tasks = {
        "preset": task,
        "single": single if task in ONE_TEMPLATE else task,
        "found": folder / "found.toml",
    }
    names = files | tasks
    model_name = LARGE if "large" in method else MINILM if "MiniLM" in method else BASE

    start, used = time.perf_counter(), _cpu_seconds()
    for command in METHODS[method]:
        words = [word.format(**names) for word in command.split()]
        words += ["--model", model_name, "--threads", str(threads), "--device", "cpu"]
        out = [] if "--out" in words else ["--out", str(folder / "m")]
        subprocess.run([sys.executable, "-m", "mpd", *words, *out], check=True)
    costs = {
        "train_seconds": round(time.perf_counter() - start),
        "train_cpu_seconds": round(_cpu_seconds() - used),
    }

    model, test = load_classifier(folder / "m", "cpu", threads), read_rows(folder, "test")
    start = time.process_time()
    found = evaluate(test.labels, model.score(test.texts))
    costs["texts_per_cpu_second"] = round(len(test.texts) / (time.process_time() - start), 1)
    costs["tokens"] = round(model.first.embedder.tokenize(test.texts).lengths.mean(), 1)
    score = found["classes"][0]["f1"] if task == "mrpc" else found.get("accuracy", found.get("pearson"))
    searched = {"found": (folder / "found.toml").read_text()} if "searched" in method else {}
    return {
        "score": round(score, 4),
        "rows": found["rows"],
        "saved": "tuned" if model.first.checkpoints else "frozen",
        **costs,
        "threads": threads,
        "cpu": cpu_name(),
        **searched,
    }


def _cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def print_table(rows: list[dict[str, Any]]) -> None:
    cells = defaultdict(list)
    for row in rows:
        cells[row["task"], row["method"]].append(row)
    print(
        "| Task | Method | Splits | Score | Training, CPU minutes | Texts a CPU second |\n"
        + "| --- " * 6
        + "|"
    )
    for (task, method), found in sorted(cells.items()):
        score, seconds, rate = (
            mean(row[key] for row in found) for key in ("score", "train_cpu_seconds", "texts_per_cpu_second")
        )
        if "finetune" in method and any(row["saved"] == "frozen" for row in found):
            method += " (saved the frozen model)"
        print(f"| {task} | {method} | {len(found)} | {100 * score:.1f} | {seconds / 60:.1f} | {rate:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("suites", nargs="*", help=f"default: all of {', '.join(SUITES)}")
    parser.add_argument("--tasks", nargs="+", help="only these")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--results", type=Path, default=RESULTS / "tuning.jsonl")
    parser.add_argument("--table", action="store_true", help="run nothing")
    args = parser.parse_args()
    for tasks, methods, splits in [] if args.table else map(SUITES.__getitem__, args.suites or SUITES):
        for seed, task, method in product(
            SEEDS[:splits], [t for t in tasks if t in (args.tasks or tasks)], methods
        ):
            cell = {"task": task, "method": method, "seed": seed}
            if not any(cell.items() <= row.items() for row in read_results(args.results)):
                with tempfile.TemporaryDirectory() as folder:
                    found = run_cell(args.data, task, method, seed, args.threads, Path(folder))
                add_results(args.results, [cell | found])
    print_table(read_results(args.results))


if __name__ == "__main__":
    main()
