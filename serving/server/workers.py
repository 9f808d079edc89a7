"""Worker pools: the threads that do what is too slow for the event loop."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TypeVar

from mpd.encoders import Encoder
from mpd.prompts import Prompts
from mpd.serving.contract import is_static
from mpd.serving.server.admission import Backlog, CostEstimate
from mpd.serving.server.batcher import Encoded, EncoderBatcher

WORKERS = 2  # threads that tokenise, run heads and write responses; more would only wait for the GIL
INLINE_SIZE = 2**12  # characters to tokenise, or numbers to write, in about a millisecond

T = TypeVar("T")


class WorkerPool:
    """A batcher, a few threads and their backlog. A request never waits for one in another pool."""

    def __init__(self, max_wait: float) -> None:
        self.backlog = Backlog(max_wait)
        self._batcher, self._workers = EncoderBatcher(), ThreadPoolExecutor(WORKERS)

    async def run(self, step: Callable[[], T], inline: bool, cost: CostEstimate, size: int) -> T:
        """Run a step as `run_step` does, and record its time for `size` units in `cost`."""

        def timed() -> tuple[T, float]:
            began = time.perf_counter()
            return step(), time.perf_counter() - began

        result, seconds = await run_step(timed, inline, self._workers)
        cost.record(seconds, size)
        return result

    async def encode(self, encoders: Sequence[Encoder], passes: Sequence[Prompts]) -> list[Encoded]:
        """Encode each pass's prompts in shared batches. If the request is cancelled, so are they."""
        submitted = (self._batcher.submit(*each) for each in zip(encoders, passes, strict=True))
        futures = list(map(asyncio.wrap_future, submitted))
        try:
            return [await future for future in futures]
        finally:
            for future in futures:
                future.cancel()

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)
        self._batcher.close()


class WorkerPools:
    """Assigns worker pools. Local models share one, as they compete for the same processor.

    A remote encoder, a static model and the early stages of a cascade get their own, so that they don't
    queue behind a large model.
    """

    def __init__(self, max_wait: float) -> None:
        self._max_wait = max_wait
        self._pools: dict[tuple[str | None, bool, int], WorkerPool] = {}

    def get_or_start(self, encoder: Encoder, later_stages: int = 0) -> WorkerPool:
        """The pool for an encoder whose stage has `later_stages` after it."""
        if (key := (encoder.url, is_static(encoder), later_stages)) not in self._pools:
            self._pools[key] = WorkerPool(self._max_wait)
        return self._pools[key]

    def close(self) -> None:
        for pool in self._pools.values():
            pool.close()


async def run_step(step: Callable[[], T], inline: bool, threads: Executor | None = None) -> T:
    """Run a step on a thread or, if it is quicker than a switch of threads, `inline` on the event loop."""
    return step() if inline else await asyncio.get_running_loop().run_in_executor(threads, step)
