"""Timing a classifier: throughput, and latency at several batch sizes."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from typing import Any

import numpy as np

from mpd.inference.model import Model, Walk
from mpd.inference.stage import Stage
from mpd.texts import Text

BATCHES = 1, 8, 64
FIRST_BATCH = 4


def endless(texts: Sequence[Text]) -> Iterator[Text]:
    """Cycle through the texts. If they are few, each lap gets a suffix, as a batch scores repeats once."""
    distinct = list(dict.fromkeys(texts))
    for lap in count():
        suffix = f" {lap % 100}" if lap and len(distinct) < max(BATCHES) else ""
        yield from (
            text + suffix if isinstance(text, str) else (text[0], text[1] + suffix) for text in distinct
        )


def time_batches(
    run: Callable[[list[Text]], object], texts: Sequence[Text], batch: int, seconds: float
) -> dict[str, Any]:
    """Call `run` on one batch after another for `seconds`, and at least once."""
    supply = endless(texts)
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        rows = list(islice(supply, batch))
        start = time.perf_counter()
        run(rows)
        times.append(time.perf_counter() - start)
    latencies = {f"p{q}_ms": round(1000 * float(np.percentile(times, q)), 2) for q in (50, 95, 99)}
    return {
        "batch": batch,
        "calls": len(times),
        "texts_per_second": round(batch * len(times) / sum(times), 3),
        **latencies,
    }


def seconds_per_text(stage: Stage, texts: Sequence[Text], least_seconds: float) -> float:
    """Time the stage on more and more of the texts, until a call takes `least_seconds` or uses all."""
    stage.score(texts if stage.short_cut else texts[-1:])  # a first call builds tables and fills caches
    count = FIRST_BATCH
    while True:
        start = time.perf_counter()
        stage.score(texts[:count])
        seconds = time.perf_counter() - start
        if seconds >= least_seconds or count >= len(texts):
            return seconds / len(texts[:count])
        count *= 4


def stage_shares(model: Model, texts: Sequence[Text]) -> list[float]:
    """The share of the texts that each stage answers. The last stage is not run, as it takes all the rest."""
    walk, reached = Walk(model, texts), np.zeros(len(model.stages) + 1)
    for index, waiting in walk:
        reached[index] = len(waiting)
        if index == len(model.stages) - 1:
            break
        walk.record(model.stages[index].score(waiting))
    return ((reached[:-1] - reached[1:]) / len(texts)).round(3).tolist()
