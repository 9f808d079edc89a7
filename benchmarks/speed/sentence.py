"""python -m benchmarks.speed.sentence DATA [--model NAME]

Times one sentence model in mpd and in its peers, from strings to vectors, and replaces that model's rows in
sentence_speed.jsonl. The peers need the `peers` extra. A first run converts their models, which are kept.
"""

import argparse
import json
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from benchmarks.data import RESULTS, add_results, read_results, read_rows
from benchmarks.speed import sentence_engines as engines
from benchmarks.speed.sentence_engines import BARE, CONTENDERS, FP32, OURS, REFERENCE
from mpd.export.cache import cache_folder
from mpd.export.check import centred_cosine
from mpd.machine import allowed_cpus, cpu_name

LENGTHS = {15: "banking77", 50: "agnews", 200: "imdb"}  # tokens, and the task whose texts are about so long
SPREAD = 0.25  # a text's length is within this share of the nominal one
ALONE, ALONE_CALLS = "one text", 16
BATCH_TOKENS = 256, 512, 1024  # a bare engine gets the fastest of these
SLOW, SLOW_ROUNDS = 1.5, 2  # a contender that takes so many times mpd's time leaves after so many rounds
PAUSE = 0.03  # seconds between turns, in which the last contender's threads stop spinning

Calls = list[list[str]]
Pools = dict[str, ProcessPoolExecutor]


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--tokens", type=int, default=4000, help="in one turn")
    parser.add_argument("--seconds", type=float, default=90, help="no round starts after this")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()

    work, threads = cache_folder() / "speed" / Path(args.model).name, allowed_cpus()
    if not (converted := work / "sentence.done").exists():
        calibration = [read_rows(args.data / task, "train-13").texts[:32] for task in LENGTHS.values()]
        with _pool() as converter:
            texts = [" ".join(text.split()[:150]) for part in calibration for text in part]
            converter.submit(engines.convert, args.model, work, texts).result()
        converted.touch()
    workloads, lengths = _workloads(args.data, work, args.tokens)
    with ExitStack() as stack:
        pools = {name: stack.enter_context(_pool()) for name in CONTENDERS}
        for job in [pool.submit(engines.load, n, args.model, work, threads) for n, pool in pools.items()]:
            job.result()
        batch_tokens = _batch_tokens(pools, workloads, work / f"batch-tokens-{threads}.json")
        load = os.getloadavg()[0]
        rows = list(_measure(pools, workloads, batch_tokens, args.seconds))
    setting = {"cpu": cpu_name(), "threads": threads, "load": [round(load, 1), round(os.getloadavg()[0], 1)]}
    rows = [{"model": args.model, **row} for row in [{**setting, "mean_tokens": lengths}, *rows]]
    print(*rows, sep="\n")
    path = args.out / "sentence_speed.jsonl"
    others = [row for row in read_results(path) if row["model"] != args.model]
    path.unlink(missing_ok=True)
    add_results(path, others + rows)


def _pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("spawn"))


def _workloads(data: Path, work: Path, tokens: int) -> tuple[dict[str, Calls], dict[str, float]]:
    """Each task's first test texts that have about the right length, and their mean number of tokens."""
    tokenizer, workloads, means = Tokenizer.from_file(str(work / "onnx" / "tokenizer.json")), {}, {}
    tokenizer.no_padding()
    tokenizer.no_truncation()
    for length, task in LENGTHS.items():
        texts = list(dict.fromkeys(read_rows(data / task, "test", limit=1000).texts))
        counts = np.array([len(tokenizer.encode(text)) for text in texts])
        rows = np.flatnonzero(np.abs(counts - length) <= SPREAD * length)[: tokens // length]
        workloads[name := f"{length} tokens"] = [[texts[row] for row in rows]]
        means[name] = round(float(counts[rows].mean()), 1)
    workloads[ALONE] = [[text] for text in workloads["15 tokens"][0][:ALONE_CALLS]]
    return workloads, means


def _turn(pools: Pools, name: str, calls: Calls, tokens: int) -> tuple[float, np.ndarray]:
    time.sleep(PAUSE)
    return pools[name].submit(engines.run, name, calls, tokens).result()


def _batch_tokens(pools: Pools, workloads: dict[str, Calls], path: Path) -> dict[str, dict[str, int]]:
    """Each bare engine's fastest batch size for each length, by the better of two tries. It is kept."""
    if not path.exists():
        fastest: dict[str, dict[str, int]] = {name: {} for name in BARE}
        for name in BARE:
            for workload, calls in workloads.items():
                if workload != ALONE:
                    tries = [(_turn(pools, name, calls, size)[0], size) for size in 2 * BATCH_TOKENS]
                    fastest[name][workload] = min(tries)[1]
        path.write_text(json.dumps(fastest))
    return json.loads(path.read_text())


def _measure(
    pools: Pools, workloads: dict[str, Calls], batch_tokens: dict[str, dict[str, int]], seconds: float
) -> Iterator[dict[str, Any]]:
    """The first round only warms up, as OpenVINO compiles a kernel for each new shape."""
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    vectors, start, rounds = {}, time.perf_counter(), 0
    while rounds < 2 or time.perf_counter() - start < seconds:
        for workload, calls in workloads.items():
            for name in list(pools)[:: -1 if rounds % 2 else 1]:
                if rounds > SLOW_ROUNDS and min(times[workload, name]) > SLOW * min(
                    times[workload, OURS][:SLOW_ROUNDS]
                ):
                    continue
                size = batch_tokens.get(name, {}).get(workload, BATCH_TOKENS[0])
                work = [calls[0][:2]] if name in FP32 and not rounds else calls
                taken, vectors[workload, name] = _turn(pools, name, work, size)
                times[workload, name] += [round(taken, 4)] if rounds else []
        rounds += 1
    for (workload, name), taken_by_round in times.items():
        found, exact = vectors[workload, name], vectors[workload, REFERENCE]
        ratios = np.divide(taken_by_round, times[workload, OURS][: len(taken_by_round)])
        yield {
            "workload": workload,
            "name": name,
            "texts": len(found),
            "batch_tokens": batch_tokens.get(name, {}).get(workload),
            "rounds": taken_by_round,
            "texts_per_second": round(len(found) / float(np.median(taken_by_round)), 1),
            "mpd_times_faster": round(float(np.median(ratios)), 2),
            "cosine": round(float((found * exact).sum(axis=1).mean()), 4),
            "centred_cosine": round(centred_cosine(found, exact), 4),
        }


if __name__ == "__main__":
    main()
