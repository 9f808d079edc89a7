"""A pool of forked processes, for a model so cheap that Python's global lock limits its speed.

`ProcessPoolExecutor` would pickle each result and read it in small pieces, each of which waits for that lock.
"""

import pickle
import socket
import struct
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from mpd.errors import MPDError
from mpd.serving.forking import fork

_SIZES = struct.Struct("QQ")  # of a message's pickle, and of the raw bytes that follow it

T = TypeVar("T")
R = TypeVar("R")


@contextmanager
def process_pool(
    function: Callable[[T], tuple[R, bytes]], count: int
) -> Iterator[Callable[[T], Future[tuple[R, bytes]]]]:
    """Yield a function that submits an item to `function` in one of `count` processes."""
    idle: SimpleQueue[socket.socket] = SimpleQueue()

    def call(item: T) -> tuple[R, bytes]:
        worker = idle.get()
        try:
            _send(worker, item)
            result, data = _receive(worker)
        except (EOFError, ConnectionError):
            raise MPDError(
                "A worker process ended, perhaps for lack of memory. Run the same command with fewer "
                "--workers. A run into a file resumes."
            ) from None
        finally:
            idle.put(worker)
        if isinstance(result, Exception):
            raise result
        return result, data

    with ExitStack() as stack:
        threads = ThreadPoolExecutor(count)
        for _ in range(count):
            ours, theirs = socket.socketpair()
            stack.enter_context(ours)
            with theirs:
                process = fork(partial(_work, theirs, function))
            stack.callback(process.join)
            stack.callback(process.kill)
            idle.put(ours)
        try:
            yield lambda item: threads.submit(call, item)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)  # killing the workers ends the running calls


def _work(parent: socket.socket, function: Callable[[Any], tuple[Any, bytes]]) -> None:
    while True:
        item, _ = _receive(parent)
        try:
            result, data = function(item)
        except Exception as error:
            result, data = error, b""
        _send(parent, result, data)


def _send(peer: socket.socket, value: object, data: bytes = b"") -> None:
    pickled = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    peer.sendall(_SIZES.pack(len(pickled), len(data)) + pickled)
    peer.sendall(data)


def _receive(peer: socket.socket) -> tuple[Any, bytes]:
    pickled, data = (_read(peer, size) for size in _SIZES.unpack(_read(peer, _SIZES.size)))
    return pickle.loads(pickled), data


def _read(peer: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:  # once, unless a signal interrupts it
        if not (part := peer.recv(size - len(data), socket.MSG_WAITALL)):
            raise EOFError
        data += part
    return data
