"""python -m benchmarks.accuracy DATA [SUITE...]

Runs each cell that has no row in the results yet, so it can be stopped and started. Then prints the tables.
"""

import argparse
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from benchmarks.accuracy.baselines import BASELINES
from benchmarks.accuracy.cell import Bench, Cell
from benchmarks.accuracy.heads import HEADS
from benchmarks.accuracy.methods import ABLATIONS, RECIPES, TEMPLATE_ABLATIONS
from benchmarks.accuracy.shares import CLASS_ROWS, POOLS, SHARES
from benchmarks.accuracy.tables import print_tables
from benchmarks.accuracy.unlabelled import UNLABELLED
from benchmarks.data import RESULTS, SEEDS, add_results, read_results
from mpd.training.settings import DEFAULT_MODEL

NINE = ["sst2", "imdb", "yelp", "agnews", "dbpedia", "yahoo", "rte", "snli", "mnli"]
POOLED = ["sst2", "agnews", "trec", "cr", "sst5", "subj", "mpqa"]
INTENTS = ["banking77", "clinc150"]
METHODS = RECIPES | UNLABELLED | SHARES | HEADS | ABLATIONS | TEMPLATE_ABLATIONS | BASELINES


@dataclass(frozen=True)
class Suite:
    tasks: list[str]
    methods: list[str]
    shots: tuple[int, ...] = (1, 4, 16)
    seeds: tuple[int, ...] = SEEDS


SUITES = {
    "main": Suite(NINE, ["paper", "auto"]),
    "no-task": Suite(NINE, ["auto, no task"]),
    "zero-shot": Suite(NINE, ["prompting", "auto", "auto, no task"], (0,), SEEDS[:1]),
    "pool": Suite(POOLED, ["no pool", "pool"], (0, 1, 4, 16), SEEDS[:3]),
    "intents": Suite(INTENTS, ["no pool", "pool"], (0, 1, 5, 16), SEEDS[:3]),
    **{
        f"shares-{models}": Suite(
            list(tasks), [f"{models}, {kind} pool" for kind in POOLS], (0, 1, 4, 16), SEEDS[:1]
        )
        for models, tasks in CLASS_ROWS.items()
    },
    "languages": Suite(["tweets-de", "tweets-es"], ["no pool", "pool"], (1, 4, 16), SEEDS[:3]),
    "transport": Suite([*POOLED, *INTENTS], ["pool, no transport", "pool, equal classes"], (1,), SEEDS[:3]),
    "strangers": Suite(INTENTS, ["half the classes", "half the classes, pool"], (1, 5), SEEDS[:3]),
    "heads": Suite(INTENTS, ["MiniLM, coded", "MiniLM, coded, logistic regression"], (1, 5, 10), SEEDS[:3]),
    "several-labels": Suite(["nlupp"], ["MiniLM, described", "MiniLM, logistic regression"], (16,)),
    "other": Suite(INTENTS, ["beside other", "beside other, one prototype"], (16,), SEEDS[:3]),
    "exact": Suite(["sst2", "rte"], ["paper", "paper, separate fp32"]),
    "ablations": Suite(NINE, list(ABLATIONS), (16,)),
    "templates": Suite(["agnews"], list(TEMPLATE_ABLATIONS), (16,), SEEDS[:3]),
    "dect": Suite(NINE, ["DecT"]),
    "logistic": Suite(NINE, ["logistic regression"]),
    "in-context": Suite(["sst2", "agnews", "yahoo", "rte", "snli", "mnli"], ["in-context"], (1,), SEEDS[:1]),
    "setfit": Suite(["sst2", "trec", "agnews"], ["SetFit", "auto, no task"], (4,), SEEDS[:1]),
}


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("suites", nargs="*", help=f"default: all of {', '.join(SUITES)}")
    parser.add_argument("--tasks", nargs="+", help="only these")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--results", type=Path, default=RESULTS / "accuracy.jsonl")
    parser.add_argument("--tables", action="store_true", help="run nothing")
    args = parser.parse_args()

    bench = Bench(args.data, args.model, args.threads)
    keys = "task", "method", "shots", "seed"
    done = {tuple(row[key] for key in keys) for row in read_results(args.results)}
    for suite in [] if args.tables else map(SUITES.__getitem__, args.suites or SUITES):
        tasks = [task for task in args.tasks or suite.tasks if task in suite.tasks]
        for task, method, shots, seed in product(tasks, suite.methods, suite.shots, suite.seeds):
            has_split = (args.data / task / f"train-{seed}.jsonl").exists() and (shots or seed == SEEDS[0])
            if has_split and (task, method, shots, seed) not in done:
                found = METHODS[method](Cell(bench, task, shots, seed))
                add_results(
                    args.results, [{"task": task, "method": method, "shots": shots, "seed": seed, **found}]
                )
                done.add((task, method, shots, seed))
    print_tables(read_results(args.results), NINE)


if __name__ == "__main__":
    main()
