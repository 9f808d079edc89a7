"""python -m benchmarks.speed DATA

Times mpd and its peers alternately, and writes speed.jsonl and speed.png. The peers need the `peers` extra.
"""

import argparse
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.data import RESULTS, Rows, add_results, read_rows
from benchmarks.speed import contenders
from benchmarks.speed.contenders import DEFAULT, OURS, PEERS, REFERENCE, classifier_folder
from mpd import MPDClassifier
from mpd.export.cache import cache_folder
from mpd.machine import allowed_cpus, cpu_name, has_bf16, peak_memory_mb
from mpd.storage.loading import load_classifier
from mpd.training.settings import DEFAULT_MODEL

ROUNDS, ROUND_SECONDS = 3, 20  # a contender leaves the later rounds once it has run this long
LATENCY_SECONDS = {DEFAULT: 5.0}  # the others get 1.5, and at least one call

Pools = dict[str, ProcessPoolExecutor]


@dataclass(frozen=True)
class Workload:
    task: str
    shots: int
    # Runs of neighbours in the file sorted by length, evenly spaced, need as little padding as a long file.
    runs: int
    run_length: int

    def rows(self, data: Path) -> Rows:
        test = read_rows(data / self.task, "test", limit=1000)
        order = np.argsort([len("".join(text).split()) for text in test.texts], kind="stable")
        starts = (np.arange(self.runs) + 0.5) * len(order) // self.runs - self.run_length // 2
        picked = sorted(order[int(start) + step] for start in starts for step in range(self.run_length))
        return Rows([test.texts[row] for row in picked], [test.labels[row] for row in picked])


WORKLOADS = {
    "short": Workload("sst2", 16, 4, 16),
    "pairs": Workload("snli", 1, 1, 16),
}


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--only", nargs="+", choices=[*OURS, *PEERS], help="contenders beside mpd")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()

    names = list(dict.fromkeys([DEFAULT, *(args.only or [*OURS, *PEERS])]))
    if not args.only and not has_bf16():
        print("Skipped transformers bf16: this CPU has no bf16 unit.")
        names.remove("transformers bf16")
    work, threads = cache_folder() / "speed" / Path(args.model).name, allowed_cpus()
    rows = {name: workload.rows(args.data) for name, workload in WORKLOADS.items()}
    results = [{"cpu": cpu_name(), "threads": threads, "model": args.model}]
    with ExitStack() as stack:
        pools = {name: stack.enter_context(_pool()) for name in names}
        for name, pool in pools.items():
            print(f"Preparing {name}", flush=True)
            _prepare(name, pool, args, work, threads, rows)
        print("Timing", flush=True)
        for row in _measure(pools, args.model, work, threads, rows):
            print(row, flush=True)
            results.append(row)

    from benchmarks.speed.plots import plot

    (args.out / "speed.jsonl").unlink(missing_ok=True)
    add_results(args.out / "speed.jsonl", results)
    plot(results, args.out / "speed.png")


def _pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("spawn"))


def _workloads(name: str) -> list[str]:
    return ["short"] if name in OURS and name != DEFAULT else list(WORKLOADS)


def _prepare(
    name: str,
    pool: ProcessPoolExecutor,
    args: argparse.Namespace,
    work: Path,
    threads: int,
    rows: dict[str, Rows],
) -> None:
    """Train or convert, load, and warm up."""
    workloads = [WORKLOADS[workload] for workload in _workloads(name)]
    for workload in workloads if name in OURS else []:
        if not (folder := classifier_folder(work, workload.task, name)).exists():
            train = read_rows(args.data / workload.task, "train-13").shots(workload.shots)
            settings = dict(zip(("precision", "passes"), OURS[name], strict=True))
            classifier = MPDClassifier(
                workload.task, args.model, sentence_model=None, device="cpu", **settings
            )
            classifier.fit(train.texts, train.labels).save(folder)
    tasks = [workload.task for workload in workloads]
    if name in PEERS and not (converted := work / f"{name}.done").exists():
        with _pool() as converter:  # apart, as converting takes more memory than running
            converter.submit(contenders.load, name, args.model, tasks, work, threads).result()
        converted.touch()
    pool.submit(contenders.load, name, args.model, tasks, work, threads).result()
    for count in 1, 2:
        pool.submit(contenders.run, tasks[0], rows["short"].texts[:count]).result()


def _measure(
    pools: Pools, model: str, work: Path, threads: int, rows: dict[str, Rows]
) -> Iterator[dict[str, Any]]:
    from benchmarks.speed import limits

    yield {"int8_gops": round(limits.int8_gops(work, threads), 1)}
    for workload in WORKLOADS:
        yield from _throughput(
            {n: pool for n, pool in pools.items() if workload in _workloads(n)}, workload, rows[workload]
        )
    yield {"int8_gops": round(limits.int8_gops(work, threads), 1)}
    short = WORKLOADS["short"].task
    for name, pool in pools.items():
        for workload in WORKLOADS if name == DEFAULT else ["short"]:
            for batch in (1, 8, 64) if name == DEFAULT else (1, 8):
                job = WORKLOADS[workload].task, rows[workload].texts, batch, LATENCY_SECONDS.get(name, 1.5)
                yield {"name": name, "workload": workload, **pool.submit(contenders.latency, *job).result()}
        with _pool() as fresh:
            seconds = fresh.submit(contenders.load, name, model, [short], work, threads).result()
        yield {
            "name": name,
            "load_seconds": round(seconds, 2),
            "peak_memory_mb": pool.submit(peak_memory_mb).result(),
        }
    yield from limits.growth(
        load_classifier(classifier_folder(work, short, DEFAULT), "cpu").first.embedder.first
    )


def _throughput(pools: Pools, workload: str, rows: Rows) -> Iterator[dict[str, Any]]:
    from mpd.export.check import centred_cosine

    times: dict[str, list[float]] = {name: [] for name in pools}
    outputs = {}
    for repeat in range(ROUNDS):
        for name, pool in pools.items():
            if repeat == 0 or name == DEFAULT or (workload == "short" and sum(times[name]) < ROUND_SECONDS):
                seconds, outputs[name] = pool.submit(
                    contenders.run, WORKLOADS[workload].task, rows.texts
                ).result()
                times[name].append(round(seconds, 3))
    for name, output in outputs.items():
        rate = round(len(rows.texts) / float(np.median(times[name])), 3)
        row = {
            "name": name,
            "workload": workload,
            "texts": len(rows.texts),
            "rounds": times[name],
            "texts_per_second": rate,
        }
        if name in OURS and workload == "short":
            row["accuracy"] = float(np.mean(np.unique(rows.labels)[output.argmax(axis=1)] == rows.labels))
        elif name in PEERS and REFERENCE in outputs:
            row["centred_cosine"] = round(centred_cosine(output, outputs[REFERENCE]), 3)
        yield row


if __name__ == "__main__":
    main()
