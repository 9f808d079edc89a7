"""What an audit has found of a cascade's agreement with its teacher. All of a server's workers share it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from mpd.evaluation.sequential import ODDS_RATIOS, lower_bound, rate_has_risen
from mpd.network.limits import shared_memory

_STATE = np.dtype(
    [
        ("broken", bool),
        ("texts", np.int64),
        ("agreed", np.int64),
        ("seen", np.int64),  # texts since the verdict last changed
        ("wealth", float, len(ODDS_RATIOS)),
    ]
)


class Agreement:
    """The counts and the verdict, in a file that is mapped into memory. A new file starts them afresh."""

    def __init__(self, path: Path, promise: float | None) -> None:
        self.promise = promise
        self._lock, self._memory = shared_memory(path, _STATE.itemsize)
        self._state = np.frombuffer(self._memory, _STATE)[0]

    @property
    def broken(self) -> bool:
        """Whether the promise has been shown to be broken, and not shown to hold again since."""
        return bool(self._memory[0])

    def add(self, agreed: np.ndarray) -> bool:
        """Count the texts that `agreed[N]` or not. Returns whether they changed the verdict."""
        with self._lock:
            state, changed = self._state, False
            state["texts"] += len(agreed)
            state["agreed"] += agreed.sum()
            if self.promise is not None and len(agreed):
                # One test looks for too many misses. After that, its mirror image looks for too few.
                events, rate = (agreed, self.promise) if self.broken else (~agreed, 1 - self.promise)
                changed, state["wealth"] = rate_has_risen(events, rate, state["wealth"], state["seen"])
                state["seen"] = 0 if changed else state["seen"] + len(agreed)
                state["broken"] = self.broken != changed
            return changed

    def summary(self) -> dict[str, Any]:
        with self._lock:
            texts, agreed, broken = int(self._state["texts"]), int(self._state["agreed"]), self.broken
        bound = lower_bound(agreed, texts)
        return {"promise": self.promise, "texts": texts, "agreed": agreed, "bound": bound, "broken": broken}


@dataclass(frozen=True)
class AgreementCollector:
    """Collects the audit of every model that has one, for Prometheus."""

    models: Mapping[str, Agreement]

    def collect(self) -> Iterator[Metric]:
        summaries = {name: agreement.summary() for name, agreement in self.models.items()}
        for key, kind, meaning in (
            ("texts", CounterMetricFamily, "Texts in the audit's sample."),
            ("agreed", CounterMetricFamily, "Those on which the cascade agreed with its teacher."),
            ("bound", GaugeMetricFamily, "A lower bound on the agreement, with 95% confidence at all times."),
            ("promise", GaugeMetricFamily, "The agreement that was promised."),
            (
                "broken",
                GaugeMetricFamily,
                "1 while the promise is shown broken, and the teacher answers all.",
            ),
        ):
            family = kind(f"mpd_audit_{key}", meaning, labels=["model"])
            for name, summary in summaries.items():
                if summary[key] is not None:
                    family.add_metric([name], float(summary[key]))
            yield family
