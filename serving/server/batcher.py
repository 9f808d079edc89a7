"""Batching across requests. One thread runs the encoders, and starts a batch as soon as it is free.

Requests take turns. The one whose turn it is gives its longest row, and rows of about that length join it
from any request for the same encoder, whatever its classifier. Then it goes to the back of the line.
"""

import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from mpd.encoders import Encoder
from mpd.encoders.pieces import Piece, encode_in_place
from mpd.prompts import PADDING, Prompts
from mpd.serving.server import metrics

OVERHEAD = 1 / 32  # what starting a batch costs, as a share of a full one
LOOKAHEAD = 8  # budgets' worth of waiting rows among which a batch is chosen


@dataclass
class Encoded:
    pieces: list[Piece] = field(default_factory=list)  # its features, which a GPU keeps
    seconds: float = 0  # its share of the batches that it was in


@dataclass(eq=False)
class _Work:
    encoder: Encoder
    prompts: Prompts
    lengths: np.ndarray
    waiting: np.ndarray  # rows that have not been started, longest first
    tokens: int  # in those rows
    arrived: float = field(default_factory=time.perf_counter)
    encoded: Encoded = field(default_factory=Encoded)
    future: Future[Encoded] = field(default_factory=Future)


_Batch = list[tuple[_Work, np.ndarray]]


class Batcher:
    def __init__(self) -> None:
        self._line: dict[_Work, None] = {}  # an ordered set
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="batcher", daemon=True)
        self._thread.start()

    def submit(self, encoder: Encoder, prompts: Prompts) -> Future[Encoded]:
        """Cancelling the future drops the rows that have not been started."""
        lengths = prompts.lengths
        work = _Work(encoder, prompts, lengths, np.argsort(-lengths, kind="stable"), int(lengths.sum()))
        with self._changed:
            self._line[work] = None
            self._changed.notify()
        return work.future

    def close(self) -> None:
        """Waits for the running batch: ending the process under it would crash ONNX Runtime."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _serve(self) -> None:
        while not self._closed:
            self._run(self._next_batch())

    def _next_batch(self) -> _Batch:
        with self._changed:
            self._changed.wait_for(lambda: self._line or self._closed)
            self._line = {work: None for work in self._line if not work.future.done()}
            if not self._line:
                return []
            batch = _choose(list(self._line))
            for work, rows in batch:
                if len(work.waiting) == len(work.lengths):
                    metrics.queue_seconds.observe(time.perf_counter() - work.arrived)
                del self._line[work]
                work.waiting = (
                    work.waiting[:0] if len(rows) == len(work.waiting) else _less(work.waiting, rows)
                )
                work.tokens -= int(work.lengths[rows].sum())
                if len(work.waiting):
                    self._line[work] = None
            return batch

    def _run(self, batch: _Batch) -> None:
        if not batch:
            return
        try:
            self._encode(batch)
        except Exception as error:
            if len(batch) > 1:  # find whose fault it was
                for part in batch:
                    self._run([part])
            elif batch[0][0].future.set_running_or_notify_cancel():
                batch[0][0].future.set_exception(error)
            return
        for work, _ in batch:
            if not len(work.waiting) and work.future.set_running_or_notify_cancel():
                work.future.set_result(work.encoded)

    def _encode(self, batch: _Batch) -> None:
        encoder, began = batch[0][0].encoder, time.perf_counter()
        prompts = _stack(batch)
        outputs, start = encode_in_place(encoder, prompts), 0
        seconds, tokens = time.perf_counter() - began, int(prompts.lengths.sum())
        for work, rows in batch:
            own, masks = slice(start, start + len(rows)), work.prompts.mask_positions.shape[1]
            features = {n: v[own] if n == "pooled" else v[own, :masks] for n, v in outputs.items()}
            work.encoded.pieces.append((rows, features))
            work.encoded.seconds += seconds * int(work.lengths[rows].sum()) / tokens
            start += len(rows)
        metrics.busy_seconds.inc(seconds)
        metrics.batch_rows.observe(len(prompts))
        metrics.labelled(metrics.tokens, "real").inc(tokens)
        metrics.labelled(metrics.tokens, "padding").inc(prompts.input_ids.size - tokens)


def best_batch(lengths: np.ndarray, budget: int) -> np.ndarray:
    """Row 0, and as many rows of the nearest lengths as give the most real tokens for their cost."""
    nearest = np.argsort(abs(lengths - lengths[0]), kind="stable")
    padded = np.maximum.accumulate(lengths[nearest]) * np.arange(1, len(nearest) + 1)
    useful = lengths[nearest].cumsum() / (padded + OVERHEAD * budget)
    return nearest[: 1 + np.where(padded <= budget, useful, 0).argmax()]


def _choose(line: list[_Work]) -> _Batch:
    encoder = line[0].encoder
    offers: _Batch = []
    room = LOOKAHEAD * (most := encoder.token_budget)
    for work in (work for work in line if work.encoder is encoder):
        offers.append((work, work.waiting[: max(1, most // work.lengths[work.waiting[0]])]))
        if (room := room - min(work.tokens, most)) <= 0:
            break
    chosen = np.sort(best_batch(np.concatenate([work.lengths[rows] for work, rows in offers]), most))
    starts = np.cumsum([0, *(len(rows) for _, rows in offers)])
    givers = np.searchsorted(starts, chosen, side="right") - 1
    return [(offers[i][0], offers[i][1][chosen[givers == i] - starts[i]]) for i in np.unique(givers)]


def _less(waiting: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return waiting[~np.isin(waiting, rows)]


def _stack(batch: _Batch) -> Prompts:
    """A classifier with fewer templates is given further masks at column 0, whose states are thrown away."""
    count = sum(len(rows) for _, rows in batch)
    width = max(work.lengths[rows[0]] for work, rows in batch)
    masks = max(work.prompts.mask_positions.shape[1] for work, _ in batch)
    ids, positions = np.zeros((2, count, width), np.int64)
    stacked = Prompts(ids, positions, np.full_like(ids, PADDING), np.zeros((count, masks), np.int64))
    start = 0
    for work, rows in batch:
        for name, target in vars(stacked).items():
            values = getattr(work.prompts, name)[rows, : target.shape[1]]
            target[start : start + len(rows), : values.shape[1]] = values
        start += len(rows)
    return stacked
