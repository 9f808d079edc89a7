"""Prometheus metrics: of the server's load, and of each classifier's answers, which show drift.

No label holds a value that a caller chose, so the number of series is bounded.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric

from mpd.inference.model import Model
from mpd.inference.scores import Scores
from mpd.serving.contract import RequestOptions

registry = CollectorRegistry()
ProcessCollector(registry=registry)

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)

requests = Counter(
    "mpd_requests",
    "Requests; the status 499 is an abandoned one.",
    ["route", "model", "status"],
    registry=registry,
)
request_seconds = Histogram(
    "mpd_request_seconds", "Time to a 200 answer.", ["route", "model"], buckets=_SECONDS, registry=registry
)
texts = Counter("mpd_texts", "Texts answered; for an encoder, its queries.", ["model"], registry=registry)
in_progress = Gauge("mpd_requests_in_progress", "POST requests accepted and unanswered.", registry=registry)
queue_seconds = Histogram(
    "mpd_queue_seconds", "Time until a request's first batch starts.", buckets=_SECONDS, registry=registry
)
batch_rows = Histogram(
    "mpd_batch_rows", "Sequences in a batch.", buckets=[2**power for power in range(11)], registry=registry
)
busy_seconds = Counter("mpd_busy_seconds", "Time spent running batches.", registry=registry)
tokens = Counter("mpd_tokens", "Tokens run: real, or padding.", ["kind"], registry=registry)
reloads = Counter("mpd_reloads", "Reloads: ok, or failed.", ["model", "outcome"], registry=registry)
model_info = Gauge(
    "mpd_model_info", "The folder that is serving.", ["model", "fingerprint"], registry=registry
)


@cache
def labelled(metric: Any, *labels: object) -> Any:
    """A cached `metric.labels`, whose validation costs more than the counting does."""
    return metric.labels(*labels)


def as_text(*collectors: Any) -> bytes:
    return b"".join(map(generate_latest, collectors))


MAX_CLASS_SERIES = 200  # a model's further classes share the series OTHER
OTHER = "(other)"
BUCKETS = 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, np.inf
_PENDING = 128  # texts that are buffered, as counting that many costs little more than counting one

_BY_CLASS = {
    "mpd_class_texts": "Texts for which the model chose this class, refused ones too.",
    "mpd_class_refused": "Those of them that were refused.",
    "mpd_class_confidence": "The sum of their confidences.",
    "mpd_class_novelty": "The sum of their novelties.",
}
_HISTOGRAMS = {"mpd_confidence": "The confidence of each text.", "mpd_novelty": "The novelty of each text."}


class DriftMetrics:
    """Counts a classifier's answers by class, confidence, novelty and stage. Safe from several threads."""

    def __init__(self, model: Model) -> None:
        self._labels = [str(label) for label in model.classes[:MAX_CLASS_SERIES]]
        self._labels += [OTHER] * (len(model.classes) > MAX_CLASS_SERIES)
        by_class, histograms = list(_BY_CLASS), list(_HISTOGRAMS)
        if not model.has_novelty:
            del by_class[-1], histograms[-1]
        self._by_class = {name: np.zeros(len(self._labels)) for name in by_class}
        self._buckets = {name: np.zeros(len(BUCKETS)) for name in histograms}
        self._sums = dict.fromkeys(histograms, 0.0)
        self._refused = {"threshold": 0, "novelty": 0, "unreadable": 0, "handed_on": 0}
        self._fallbacks = 0 if model.can_fall_back else None
        self._stages = np.zeros(len(model.stages) if model.is_cascade else 0)
        self._pending: defaultdict[RequestOptions, list[Scores]] = defaultdict(list)
        self._pending_texts, self.lock = 0, threading.Lock()

    def add(self, scores: Scores, options: RequestOptions) -> None:
        with self.lock:
            self._pending[options].append(scores)
            self._pending_texts += len(scores.cut)
            if self._pending_texts >= _PENDING:
                self._count_pending()

    def write(self, model: str, families: Mapping[str, Metric]) -> None:
        """Add its samples to the metric families, labelled with the model's name. Hold `lock`."""
        self._count_pending()
        for name, values in self._by_class.items():
            for label, value in zip(self._labels, values.tolist(), strict=True):
                families[name].add_sample(f"{name}_total", {"model": model, "label": label}, value)
        for name, counts in self._buckets.items():
            bounds = [*map(str, BUCKETS[:-1]), "+Inf"]
            buckets = list(zip(bounds, counts.cumsum().tolist(), strict=True))
            families[name].add_metric([model], buckets, self._sums[name])  # type: ignore[attr-defined]
        for reason, count in self._refused.items():
            families["mpd_refused"].add_sample("mpd_refused_total", {"model": model, "reason": reason}, count)
        if self._fallbacks is not None:
            families["mpd_fallback_texts"].add_sample(
                "mpd_fallback_texts_total", {"model": model}, self._fallbacks
            )
        for stage, texts in enumerate(self._stages.tolist(), 1):
            labels = {"model": model, "stage": str(stage)}
            families["mpd_stage_texts"].add_sample("mpd_stage_texts_total", labels, texts)

    def _count_pending(self) -> None:
        pending, self._pending, self._pending_texts = self._pending, defaultdict(list), 0
        for options, parts in pending.items():
            self._count(Scores.concat(parts), options)

    def _count(self, scores: Scores, options: RequestOptions) -> None:
        refused = scores.refused(options.threshold, options.max_novelty)
        unreadable = refused & (False if scores.unreadable is None else scores.unreadable)
        handed_on = refused & ~unreadable & (False if scores.handed_on is None else scores.handed_on)
        others = refused & ~unreadable & ~handed_on
        novel = others & scores.refused(0, options.max_novelty)
        self._refused["handed_on"] += int(handed_on.sum())
        self._refused["unreadable"] += int(unreadable.sum())
        self._refused["novelty"] += int(novel.sum())
        self._refused["threshold"] += int((others & ~novel).sum())
        rows, classes = np.nonzero(scores.given)
        if scores.unreadable is not None:  # no class was chosen for these
            readable = ~scores.unreadable[rows]
            rows, classes = rows[readable], classes[readable]
        measures = [scores.confidence, *([] if scores.novelty is None else [scores.novelty])]
        for sums, values in zip(
            self._by_class.values(), [np.ones(len(refused)), refused, *measures], strict=True
        ):
            sums += np.bincount(np.minimum(classes, MAX_CLASS_SERIES), values[rows], len(sums))
        for (name, counts), values in zip(self._buckets.items(), measures, strict=True):
            counts += np.bincount(np.searchsorted(BUCKETS, values), minlength=len(BUCKETS))
            self._sums[name] += float(values.sum())
        if self._fallbacks is not None and scores.fallback is not None:
            self._fallbacks += int(scores.fallback.sum())
        if scores.stage is not None:
            self._stages += np.bincount(scores.stage - 1, minlength=len(self._stages))


@dataclass(frozen=True)
class DriftCollector:
    """Collects every model's counts, grouped by metric as Prometheus requires."""

    models: Mapping[str, DriftMetrics]

    def collect(self) -> Iterator[Metric]:
        counters = _BY_CLASS | {
            "mpd_refused": "Texts given no label, by reason: unreadable, handed_on, novelty or threshold.",
            "mpd_stage_texts": "Texts answered by each stage of a cascade.",
            "mpd_fallback_texts": "Texts that an earlier stage answered, as a hosted one was down or slow.",
        }
        families: dict[str, Metric] = {
            name: CounterMetricFamily(name, text) for name, text in counters.items()
        }
        families |= {
            name: HistogramMetricFamily(name, text, labels=["model"]) for name, text in _HISTOGRAMS.items()
        }
        for name, drift in self.models.items():
            with drift.lock:
                drift.write(name, families)
        yield from families.values()
