"""Batching for a very fast model, for which a switch to another thread would cost more than scoring.

Calling such a model costs far more than one more text does. So the requests that have arrived in one round
of the event loop are tokenised and scored together, on the loop itself. An idle server adds no wait.
"""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from mpd.inference.scores import Scores
from mpd.serving.server import metrics
from mpd.serving.server.admission import Pace
from mpd.serving.server.slices import SLICE, take
from mpd.texts import Text


class _Waiting(NamedTuple):
    texts: Sequence[Text]
    size: int
    future: asyncio.Future[Scores]


class Gatherer:
    def __init__(self, predictor: Predictor, novelty: bool) -> None:
        """`predictor` is one stage by itself."""
        self._predictor, self._novelty = predictor, novelty
        self._queue: deque[_Waiting] = deque()
        self.pace = Pace()

    def submit(self, texts: Sequence[Text], size: int) -> asyncio.Future[Scores]:
        """`size` is at most a `SLICE`. Cancelling the future drops the texts."""
        loop = asyncio.get_running_loop()
        if not self._queue:
            loop.call_soon(self._next_batch)
        self._queue.append(waiting := _Waiting(texts, size, loop.create_future()))
        return waiting.future

    def _next_batch(self) -> None:
        batch, size = [], 0
        while self._queue and size + self._queue[0].size <= SLICE:
            if not (waiting := self._queue.popleft()).future.cancelled():
                batch.append(waiting)
                size += waiting.size
        if self._queue:  # let the event loop run between batches
            asyncio.get_running_loop().call_soon(self._next_batch)
        if batch:
            self._run(batch)

    def _run(self, batch: Sequence[_Waiting]) -> None:
        began, texts = time.perf_counter(), [text for waiting in batch for text in waiting.texts]
        try:
            scores = self._predictor.run(self._predictor.prepare(texts), self._novelty)
        except Exception as error:
            if len(batch) == 1:
                return batch[0].future.set_exception(error)
            for waiting in batch:  # so that only the request at fault fails
                self._run([waiting])
            return
        start = 0
        for waiting in batch:
            end = start + len(waiting.texts)
            waiting.future.set_result(scores if len(batch) == 1 else take(scores, slice(start, end)))
            start = end
        seconds = time.perf_counter() - began
        self.pace.record(seconds, sum(waiting.size for waiting in batch))
        metrics.busy_seconds.inc(seconds)
        metrics.batch_rows.observe(len(texts))
