"""Dynamic batching: texts from different requests run through a model together.

Neither batcher waits for a batch to fill, so an idle server adds no latency. If a batch fails, its requests
are retried one by one, so that only the faulty one fails.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mpd.encoders import Encoder
from mpd.encoders.pieces import Piece, encode_on_device
from mpd.inference.scores import Scores
from mpd.inference.stage import Stage
from mpd.prompts import PADDING, Prompts
from mpd.serving.server import metrics
from mpd.serving.server.admission import CostEstimate
from mpd.texts import Text

OVERHEAD = 1 / 32  # the fixed cost of a batch, as a share of a full batch's cost
LOOKAHEAD = 8  # a batch is chosen from this many full batches' worth of waiting rows
TURN_SIZE = 2**14  # the most characters to tokenise, or numbers to write, in one turn: a few milliseconds


@dataclass
class Encoded:
    """The result of `EncoderBatcher.submit`."""

    pieces: list[Piece] = field(default_factory=list)  # its features by batch; a GPU's stay on the GPU
    seconds: float = 0  # its share of the time of those batches


@dataclass(eq=False)
class _Work:
    """One request's prompts, queued for an encoder."""

    encoder: Encoder
    prompts: Prompts
    lengths: np.ndarray
    waiting: np.ndarray  # rows that have not been started, longest first
    tokens: int  # in those rows
    arrived: float = field(default_factory=time.perf_counter)
    encoded: Encoded = field(default_factory=Encoded)
    future: Future[Encoded] = field(default_factory=Future)


_Batch = list[tuple[_Work, np.ndarray]]


class EncoderBatcher:
    """Runs encoders on one thread, which starts a batch as soon as it is free.

    Requests are served round-robin. A batch starts from the longest row of the first request in the queue.
    It is filled with rows of similar length from any request for that encoder, whatever its classifier.
    """

    def __init__(self) -> None:
        self._queue: dict[_Work, None] = {}  # an ordered set
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="batcher", daemon=True)
        self._thread.start()

    def submit(self, encoder: Encoder, prompts: Prompts) -> Future[Encoded]:
        """Queue prompts. Cancelling the future drops the rows that have not been started."""
        lengths = prompts.lengths
        work = _Work(encoder, prompts, lengths, np.argsort(-lengths, kind="stable"), int(lengths.sum()))
        with self._changed:
            self._queue[work] = None
            self._changed.notify()
        return work.future

    def close(self) -> None:
        """Stop after the running batch, as exiting during one would crash ONNX Runtime."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _serve(self) -> None:
        while not self._closed:
            self._run(self._next_batch())

    def _next_batch(self) -> _Batch:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            self._queue = {work: None for work in self._queue if not work.future.done()}
            if not self._queue:
                return []
            batch = _choose_batch(list(self._queue))
            for work, rows in batch:
                if len(work.waiting) == len(work.lengths):
                    metrics.queue_seconds.observe(time.perf_counter() - work.arrived)
                del self._queue[work]
                work.waiting = (
                    work.waiting[:0] if len(rows) == len(work.waiting) else _without(work.waiting, rows)
                )
                work.tokens -= int(work.lengths[rows].sum())
                if len(work.waiting):
                    self._queue[work] = None
            return batch

    def _run(self, batch: _Batch) -> None:
        if not batch:
            return
        try:
            self._encode(batch)
        except Exception as error:
            if len(batch) > 1:  # retry, so that only the faulty request fails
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
        outputs, start = encode_on_device(encoder, prompts), 0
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
    """Choose row 0 and the rows nearest to it in length, to maximise real tokens per unit of cost."""
    nearest = np.argsort(abs(lengths - lengths[0]), kind="stable")
    padded = np.maximum.accumulate(lengths[nearest]) * np.arange(1, len(nearest) + 1)
    useful = lengths[nearest].cumsum() / (padded + OVERHEAD * budget)
    return nearest[: 1 + np.where(padded <= budget, useful, 0).argmax()]


def _choose_batch(queue: list[_Work]) -> _Batch:
    encoder = queue[0].encoder
    candidates: _Batch = []
    room = LOOKAHEAD * (budget := encoder.token_budget)
    for work in (work for work in queue if work.encoder is encoder):
        candidates.append((work, work.waiting[: max(1, budget // work.lengths[work.waiting[0]])]))
        if (room := room - min(work.tokens, budget)) <= 0:
            break
    chosen = np.sort(best_batch(np.concatenate([work.lengths[rows] for work, rows in candidates]), budget))
    starts = np.cumsum([0, *(len(rows) for _, rows in candidates)])
    owners = np.searchsorted(starts, chosen, side="right") - 1
    return [(candidates[i][0], candidates[i][1][chosen[owners == i] - starts[i]]) for i in np.unique(owners)]


def _without(waiting: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return waiting[~np.isin(waiting, rows)]


def _stack(batch: _Batch) -> Prompts:
    """Pad and stack the rows. A row with fewer masks gets extra ones at column 0, which are ignored."""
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


class _QueuedTexts(NamedTuple):
    texts: Sequence[Text]
    size: int
    future: asyncio.Future[Scores]


class InlineBatcher:
    """Scores a static model on the event loop, as a switch of threads would cost more than the scoring.

    Such a model's cost is mostly per call, so the requests of one iteration of the loop share a call.
    """

    def __init__(self, stage: Stage, novelty: bool) -> None:
        self._stage, self._novelty = stage, novelty
        self._queue: deque[_QueuedTexts] = deque()
        self.cost = CostEstimate()

    def submit(self, texts: Sequence[Text], size: int) -> asyncio.Future[Scores]:
        """Queue texts whose `size` is at most `TURN_SIZE`. Cancelling the future drops them."""
        loop = asyncio.get_running_loop()
        if not self._queue:
            loop.call_soon(self._next_batch)
        self._queue.append(waiting := _QueuedTexts(texts, size, loop.create_future()))
        return waiting.future

    def _next_batch(self) -> None:
        batch, size = [], 0
        while self._queue and size + self._queue[0].size <= TURN_SIZE:
            if not (waiting := self._queue.popleft()).future.cancelled():
                batch.append(waiting)
                size += waiting.size
        if self._queue:  # let the event loop run between batches
            asyncio.get_running_loop().call_soon(self._next_batch)
        if batch:
            self._run(batch)

    def _run(self, batch: Sequence[_QueuedTexts]) -> None:
        began, texts = time.perf_counter(), [text for waiting in batch for text in waiting.texts]
        try:
            scores = self._stage.score_tokenized(self._stage.embedder.tokenize(texts), self._novelty)
        except Exception as error:
            if len(batch) == 1:
                return batch[0].future.set_exception(error)
            for waiting in batch:  # retry, so that only the faulty request fails
                self._run([waiting])
            return
        start = 0
        for waiting in batch:
            end = start + len(waiting.texts)
            waiting.future.set_result(scores if len(batch) == 1 else scores.take(slice(start, end)))
            start = end
        seconds = time.perf_counter() - began
        self.cost.record(seconds, sum(waiting.size for waiting in batch))
        metrics.busy_seconds.inc(seconds)
        metrics.batch_rows.observe(len(texts))
