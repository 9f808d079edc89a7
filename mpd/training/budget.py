"""A speed budget, the timing that is held against it, and the options that a search for it finds."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpd.evaluation.timing import FIRST_BATCH, time_batches
from mpd.inference.model import Model
from mpd.texts import Text

SECONDS = 0.3  # for which a candidate is timed in bulk, and again on single texts


@dataclass(frozen=True)
class Timing:
    seconds: float  # for each text of a large batch
    latency: float  # the seconds within which 95% of single texts are answered

    def times(self, factor: float) -> "Timing":
        return Timing(factor * self.seconds, factor * self.latency)


@dataclass(frozen=True)
class Budget:
    speed: float | None = None  # texts a second
    latency: float | None = None  # milliseconds

    def load(self, timing: Timing) -> float:
        """The share of the budget that the timing uses up."""
        return max(timing.seconds * (self.speed or 0), 1000 * timing.latency / (self.latency or np.inf))

    def allows(self, timing: Timing) -> bool:
        return self.load(timing) <= 1

    def __str__(self) -> str:
        parts = [f"{self.speed:,.15g} texts a second"] if self.speed else []
        return " and ".join(parts + ([f"{self.latency:,g} ms for one text"] if self.latency else []))


@dataclass(frozen=True)
class Option:
    """A point of the frontier of quality against speed."""

    name: str
    timing: Timing
    estimated: bool = False  # whether the timing comes from the model's size, as it was too slow to fetch
    accuracy: float | None = None  # by cross-validation on the labelled rows
    agreement: float | None = None  # with the teacher, on held-out texts
    model: Model | None = None  # of the option that is chosen

    def record(self) -> dict[str, Any]:
        """For JSON."""
        quality = {"accuracy": self.accuracy, "agreement": self.agreement}
        return {
            "name": self.name,
            "texts_per_second": _rounded(1 / self.timing.seconds),
            "latency_ms": _rounded(1000 * self.timing.latency),
            **{name: round(value, 4) for name, value in quality.items() if value is not None},
            **({"estimated": True} if self.estimated else {}),
            **({"chosen": True} if self.model else {}),
        }


def measure(run: Callable[[list[Text]], object], texts: list[Text], seconds: float = SECONDS) -> Timing:
    """Time `run` on single texts, and on ever more of the distinct `texts` until that takes `seconds`."""

    def timed(count: int) -> float:
        start = time.perf_counter()
        run(texts[:count])
        return time.perf_counter() - start

    timed(1)  # a first call builds tables and fills caches
    count = FIRST_BATCH
    while (took := timed(count)) < seconds and count < len(texts):
        count *= 4
    calls = [took]
    while sum(calls) < SECONDS or (len(calls) < 3 and took < SECONDS):
        calls.append(timed(count))
    latency = time_batches(run, texts, 1, SECONDS)["p95_ms"] / 1000
    return Timing(float(np.median(calls)) / len(texts[:count]), max(latency, 1e-5))


def frontier_lines(records: Sequence[dict[str, Any]]) -> list[str]:
    """The options as a table, the slowest first."""
    quality = [name for name in ("accuracy", "agreement") if any(name in one for one in records)]
    lines = ["  " + "".join(f"{title:>14}" for title in ("texts a second", "ms for one", *quality))]
    for one in records:
        about = "~" * ("estimated" in one)
        cells = [f"{about}{one['texts_per_second']:,.10g}", f"{about}{one['latency_ms']:,.10g}"]
        cells += [f"{one[name]:.1%}" if name in one else "" for name in quality]
        lines.append(f"{'@' * ('chosen' in one):2}{''.join(f'{cell:>14}' for cell in cells)}   {one['name']}")
    notes = {
        "chosen": "@ chosen",
        "estimated": "~ estimated from the model's size",
        "accuracy": "accuracy by cross-validation",
        "agreement": "agreement with the teacher",
    }
    return [*lines, "  " + "; ".join(note for key, note in notes.items() if any(key in r for r in records))]


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
