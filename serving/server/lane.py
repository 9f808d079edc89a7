"""Lanes. Requests in one lane take turns on its threads, and none waits for a request in another."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TypeVar

from mpd.encoders import Encoder
from mpd.prompts import Prompts
from mpd.serving.server.admission import Backlog, Pace
from mpd.serving.server.batcher import Batcher, Encoded

WORKERS = 2  # threads that tokenise, run heads and write replies; Python's lock would keep more waiting

T = TypeVar("T")


class Lane:
    def __init__(self, max_wait: float) -> None:
        self.backlog = Backlog(max_wait)
        self._batcher, self._workers = Batcher(), ThreadPoolExecutor(WORKERS)

    async def run(self, step: Callable[[], T], quick: bool, pace: Pace, size: int) -> T:
        """Do a step other than encoding, and time it."""

        def timed() -> tuple[T, float]:
            began = time.perf_counter()
            return step(), time.perf_counter() - began

        result, seconds = await offload(timed, quick, self._workers)
        pace.record(seconds, size)
        return result

    async def encode(self, encoders: Sequence[Encoder], passes: Sequence[Prompts]) -> list[Encoded]:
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


class Lanes:
    """Local models share a lane, as they share the machine. Three kinds must not wait for those, and get
    lanes of their own: a remote encoder, a light model, and a cascade's stages before its last.
    """

    def __init__(self, max_wait: float) -> None:
        self._max_wait = max_wait
        self._lanes: dict[tuple[str | None, bool, int], Lane] = {}

    def find(self, encoder: Encoder, later_stages: int = 0) -> Lane:
        if (key := (encoder.url, is_light(encoder), later_stages)) not in self._lanes:
            self._lanes[key] = Lane(self._max_wait)
        return self._lanes[key]

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.close()


def is_light(encoder: Encoder) -> bool:
    """A static encoder, which has no layers, and reads a text in microseconds."""
    return encoder.spec.depth == 0 and encoder.url is None


async def offload(step: Callable[[], T], quick: bool, threads: Executor | None = None) -> T:
    """A quick step costs less than the trip to a thread. Any other would hold up every other request."""
    return step() if quick else await asyncio.get_running_loop().run_in_executor(threads, step)
