"""python -m benchmarks.frontier DATA WORK [--steps STEP...] [--tasks TASK...]

The steps are ours, peers, promise, time, budget and plot. Trained classifiers are kept in WORK, so a stopped
run goes on from there. Only time and budget need a quiet machine. The peers come with the `peers` extra.
"""

import argparse
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.data import RESULTS, add_results, read_results
from benchmarks.frontier.budget import check_budgets
from benchmarks.frontier.ours import train_ours
from benchmarks.frontier.peers import PEERS, train_peers
from benchmarks.frontier.plot import plot
from benchmarks.frontier.promise import check_promise
from benchmarks.frontier.tasks import TASKS, FrontierTask
from benchmarks.frontier.timing import time_task
from mpd.files import staged
from mpd.machine import allowed_cpus

STEPS = "ours", "peers", "promise", "time", "budget", "plot"
FRONTIER, PROMISE, BUDGET = (RESULTS / f"{name}.jsonl" for name in ("frontier", "promise", "budget"))
PLOT = RESULTS.parents[1] / "docs" / "plots" / "frontier.png"


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--threads", type=int, default=allowed_cpus())
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("mpd").setLevel(logging.INFO)

    for task in (FrontierTask(name, args.data, args.work, args.threads) for name in args.tasks):
        if "ours" in args.steps:
            train_ours(task)
        if "peers" in args.steps:
            train_peers(task, args.peers)
        if "promise" in args.steps:
            _record(PROMISE, task, check_promise(task))
        if "time" in args.steps:
            _record(FRONTIER, task, time_task(task))
        if "budget" in args.steps:
            _record(BUDGET, task, check_budgets(task))
    if "plot" in args.steps:
        plot(read_results(FRONTIER), PLOT)


def _record(path: Path, task: FrontierTask, rows: Iterable[dict[str, Any]]) -> None:
    """They take the place of the task's earlier results."""
    kept = [row for row in read_results(path) if row["task"] != task.name]
    for row in rows:
        print(row, flush=True)
        kept.append(row)
    with staged(path) as new:
        add_results(new, kept)


if __name__ == "__main__":
    main()
