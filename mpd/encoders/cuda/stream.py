"""The single thread and CUDA stream that do a process's GPU work, and helpers for moving tensors."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from mpd.dataset import Features
from mpd.encoders.cpu import never_free
from mpd.encoders.cuda import compiler_problem
from mpd.errors import MPDError

T = TypeVar("T")
GpuFeatures = dict[str, Tensor]  # an encoder's features, on the device

OUT_OF_MEMORY = "The GPU is out of memory. Free some (see nvidia-smi), or use --device cpu."
FORKED = (
    "This process was forked after its parent used the GPU, and CUDA does not work across a fork. Load the "
    "classifier after the fork (in gunicorn, leave out --preload), or use multiprocessing's spawn method."
)

_owner: int | None = None  # the id of the process in which the GPU thread was started


def _start_thread() -> None:
    global _owner
    _owner = os.getpid()
    if torch.cuda.is_available():
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream can't be captured


_worker = ThreadPoolExecutor(1, "mpd-cuda", _start_thread)
_unreferenced: deque[list[Any]] = deque()  # it takes no lock, so the garbage collector may add to it anywhere
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        after_in_child=lambda: never_free(_unreferenced)
    )  # a child can't free its parent's graphs


def on_device_thread(work: Callable[..., T], *arguments: Any) -> T:
    """Do `work` on the GPU's thread, and wait for it.

    Graphs share their buffers, so calls must not overlap. A lock would not do: ONNX Runtime keeps its CUDA
    graphs for each thread, and would capture them all again for every caller.
    """

    if _owner not in (None, os.getpid()):
        raise MPDError(FORKED)

    def call() -> T:
        free_unreferenced()
        return work(*arguments)

    try:
        return _worker.submit(call).result()
    except torch.OutOfMemoryError as error:
        raise MPDError(OUT_OF_MEMORY) from error


def reason(error: Exception) -> str:
    """One sentence on why an engine or a kernel failed."""
    if isinstance(error, MPDError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return OUT_OF_MEMORY
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {first_line}. {compiler_problem() or ''}".rstrip()


class DeviceOwned(Generic[T]):
    """Holds a value that only the GPU's thread may free, which it does before its next call.

    While ONNX Runtime captures a graph, freeing a session or a graph on any thread voids the capture.
    """

    def __init__(self, value: T) -> None:
        self._box = [value]
        weakref.finalize(self, _unreferenced.append, self._box)

    @property
    def value(self) -> T:
        return self._box[0]


def free_unreferenced() -> None:
    """Free the values whose `DeviceOwned` has gone. Call it on the device's thread."""
    while _unreferenced:
        _unreferenced.popleft().clear()


def upload(array: np.ndarray, device: str) -> Tensor:
    """Queue a copy. From pinned memory, the host goes on without waiting for the work before it."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return (tensor.pin_memory() if device == "cuda" else tensor).to(device, non_blocking=True)


def download(features: GpuFeatures) -> Features:
    return {name: values.cpu().numpy() for name, values in features.items()}


def assemble(pieces: Sequence[tuple[np.ndarray, GpuFeatures]]) -> GpuFeatures:
    """Join pieces, each of which is row numbers and those rows' features, into features in row order."""
    first, order = pieces[0][1], np.concatenate([rows for rows, _ in pieces]).argsort()
    if len(pieces) == 1 and (np.diff(order) > 0).all():
        return first
    at = upload(order, next(iter(first.values())).device.type)
    return {name: torch.cat([features[name] for _, features in pieces])[at] for name in first}


def bucket(size: int, least_step: int, per_octave: int) -> int:
    """`size` rounded up, in steps that grow with it so that there are `per_octave` to each doubling."""
    step = max(least_step, (1 << (size - 1).bit_length()) // (2 * per_octave))
    return -(-size // step) * step
