"""Reading ahead of the model and writing behind it, each in a thread and by a bounded amount."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


@contextmanager
def ahead(items: Iterable[T]) -> Iterator[Iterator[T]]:
    """The same items, or the same exception, with the next one made while this one is in use."""
    ready: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
    wanted, stopped = threading.Semaphore(0), threading.Event()

    def produce() -> None:
        try:
            for item in items:
                ready.put(("item", item))
                wanted.acquire()
                if stopped.is_set():
                    return
            ready.put(("end", None))
        except BaseException as error:
            ready.put(("error", error))

    def consume() -> Iterator[T]:
        while (message := ready.get())[0] == "item":
            wanted.release()
            yield message[1]
        if message[0] == "error":
            raise message[1]

    # A daemon, because it may be waiting on a pipe that never closes.
    thread = threading.Thread(target=produce, daemon=True)
    thread.start()
    try:
        yield consume()
    finally:
        stopped.set()
        wanted.release()
        thread.join(timeout=2)


@contextmanager
def behind(function: Callable[..., None]) -> Iterator[Callable[..., None]]:
    """A `function` that returns once its previous call has ended, and raises what that call raised."""
    calls: list[Future[None]] = []
    with ThreadPoolExecutor(1) as pool:

        def call(*args: Any) -> None:
            if calls:
                calls.pop().result()
            calls.append(pool.submit(function, *args))

        yield call
        if calls:
            calls.pop().result()
