"""Texts a second, from a list of strings to a list of labels, for everything that has been trained."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.frontier.ours import OURS
from benchmarks.frontier.peers import PEERS, SETFIT_MODELS, TAUGHT, Predict, setfit_back_ends
from benchmarks.frontier.tasks import FrontierTask
from mpd.inference.model import Model
from mpd.machine import cpu_name
from mpd.prompts.words import word_cache
from mpd.storage.loading import load_classifier

FIRST_SAMPLE, SECONDS = 32, 5.0  # a sample of the test rows grows until it takes this long
QUICK = 5000  # texts a second, above which a single stage is timed on the whole pool and test file
PASSES = 5  # of which the median counts, where all the test rows take less than half of `SECONDS`
_NOT_RESULTS = "predictions", "stages", "pool_labels", "costs"


def time_task(task: FrontierTask) -> Iterator[dict[str, Any]]:
    """A taught peer is the same program with other weights, so it is given the untaught one's speed."""
    for name in OURS:
        if task.results(name):
            yield time_ours(task, name)
    for name, fit in PEERS.items():
        if not task.results(name):
            continue
        if model := SETFIT_MODELS.get(name):
            timings = {back_end: speed(task, run) for back_end, run in setfit_back_ends(task, model).items()}
            rates = {back_end: timing["texts_per_second"] for back_end, timing in timings.items()}
            timing = timings[max(rates, key=rates.__getitem__)] | {"back_ends": rates}
        else:
            timing = speed(task, fit(task, task.rows("train-{}")))
        for contender in name, name + TAUGHT:
            if results := task.results(contender):
                yield _result(task, contender, results | timing)


def time_ours(task: FrontierTask, name: str) -> dict[str, Any]:
    results, model = task.results(name), load_classifier(task.folder(name), "cpu", task.threads)
    return _result(task, name, results | speed(task, _from_cold(model), results["stages"]))


def speed(task: FrontierTask, predict: Predict, stages: list[int] | None = None) -> dict[str, Any]:
    """A sample is spread evenly over the stages that answer, and over the lengths within each."""
    texts = task.rows("test").texts
    order, count = np.lexsort([list(map(len, texts)), stages or [1] * len(texts)]), FIRST_SAMPLE
    predict(task.rows("train-{}").texts[:2])  # a first call is slower
    while True:
        rows = np.sort(order[((np.arange(count) + 0.5) * len(texts) / count).astype(int)])
        seconds = _seconds(predict, [texts[row] for row in rows])
        if seconds >= SECONDS or count == len(texts):
            break
        count = min(len(texts), max(2 * count, int(1.5 * count * SECONDS / seconds)))
    if count / seconds > QUICK and len(set(stages or [1])) == 1:
        texts = task.many_texts
    if seconds < SECONDS / 2:
        count, seconds = len(texts), float(np.median([_seconds(predict, texts) for _ in range(PASSES)]))
    return {"texts_per_second": round(count / seconds, 2), "timed_texts": count}


def _from_cold(model: Model) -> Predict:
    """A `predict` that first empties the tokenizers' word caches, which would favour repeated passes."""
    tokenizers = [reader.encoder.tokenizer for stage in model.stages for reader in stage.embedder.readers]
    caches = [cache for cache in map(word_cache, tokenizers) if cache is not None]
    for cache in caches:
        _ = cache.table  # it is built once in a process, so it belongs to loading

    def predict(texts: list[str]) -> list[Any]:
        for cache in caches:
            cache.clear()
        return model.score(texts).labels()

    return predict


def _seconds(predict: Predict, texts: list[str]) -> float:
    start = time.perf_counter()
    predict(texts)
    return time.perf_counter() - start


def _result(task: FrontierTask, name: str, values: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in values.items() if key not in _NOT_RESULTS}
    return {"task": task.name, "name": name, **kept, "threads": task.threads, "cpu": cpu_name()}
