"""Timing a classifier: throughput, and latency at several batch sizes."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import Any

import numpy as np

from mpd.inference.predictor import Predictor
from mpd.prompts.texts import Text

BATCHES = 1, 8, 64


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


def stage_shares(predictor: Predictor, texts: Sequence[Text]) -> list[float]:
    """The share of the texts that each stage answers. The last stage is not run, as it takes all the rest."""
    left, shares = list(texts), []
    for stage in predictor.stages[:-1]:
        unsure = stage.unsure(replace(stage, handoff=None).score(left))
        shares.append((len(left) - len(unsure)) / len(texts))
        left = [left[row] for row in unsure]
    return [round(share, 3) for share in (*shares, len(left) / len(texts))]
