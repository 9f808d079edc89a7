"""Runs an encoder folder on the CPU with ONNX Runtime."""

import ctypes
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from weakref import WeakSet

import numpy as np
import onnxruntime

from mpd.dataset import Features
from mpd.encoders import encode_in_batches
from mpd.encoders.stored import GRAPH, StoredEncoder
from mpd.errors import MPDError
from mpd.machine import allowed_cpus
from mpd.prompts import Prompts

TOKENS_PER_THREAD = 256  # in one batch
STATIC_TOKENS = 8192  # in one batch of a static encoder, whose rows then stay in the CPU's cache
# Streams run a batch on each thread, so no thread waits for another between operators.
STREAM_BATCHES = 2  # for each thread, at least; with fewer, too many threads would be idle at the end
STREAM_MAX_WEIGHTS = 2**27  # bytes, of which the streams' session packs a copy of its own
STREAM_MAX_LENGTH = 512  # tokens; every stream holds attention scores, which grow with its square

_with_thread_pool: WeakSet["CpuEncoder"] = WeakSet()


def open_session(graph: Path, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # The extended fusions (SkipLayerNormalization, BiasGelu) are slower on a CPU than what they replace.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # it would add needless round trips
    options.enable_mem_pattern = False  # it keeps a plan for each shape, and so grows without end
    options.add_session_config_entry("session.force_spinning_stop", "1")  # an idle session burns no CPU
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(str(graph), options, providers=["CPUExecutionProvider"])


class CpuEncoder(StoredEncoder):
    def __init__(self, folder: Path, threads: int | None = None) -> None:
        super().__init__(folder)
        if threads is not None and threads < 1:
            raise MPDError(f"threads must be 1 or more, not {threads}.")
        self.threads = threads or allowed_cpus()
        self.token_budget = STATIC_TOKENS if self.spec.static else TOKENS_PER_THREAD * self.threads
        self._session_threads = 1 if self.spec.static else self.threads  # lookups are too quick to share
        self._session = self._open(self._session_threads)
        self._inherited, self._reopening = False, threading.Lock()
        packed = sum(values.nbytes for name, values in self.weights.items() if name != "words")
        self._may_stream = self._session_threads > 1 and packed <= STREAM_MAX_WEIGHTS
        self._stream_session: onnxruntime.InferenceSession | None = None
        self._inputs = [tensor.name for tensor in self._session.get_inputs()]
        self._outputs = [tensor.name for tensor in self._session.get_outputs()]
        if self._session_threads > 1:
            _with_thread_pool.add(self)

    def encode(self, prompts: Prompts) -> Features:
        if self._inherited:
            self._reopen()
        unpadded = self.spec.reads_padding
        if self._suits_streams(prompts) and (session := self._for_streams()):
            with ThreadPoolExecutor(self.threads) as pool:
                return encode_in_batches(
                    prompts, partial(self._run, session), TOKENS_PER_THREAD, unpadded, pool.map
                )
        return encode_in_batches(prompts, partial(self._run, self._session), self.token_budget, unpadded)

    def _run(self, session: onnxruntime.InferenceSession, batch: Prompts) -> Features:
        with self.unchanged():
            outputs = session.run(None, {name: getattr(batch, name) for name in self._inputs})
        return dict(zip(self._outputs, outputs, strict=True))

    def _open(self, threads: int) -> onnxruntime.InferenceSession:
        with self.opening():
            return open_session(self.folder / GRAPH, threads)

    def _suits_streams(self, prompts: Prompts) -> bool:
        rows, length = prompts.input_ids.shape
        least = STREAM_BATCHES * self.threads
        if not self._may_stream or rows < least or length > STREAM_MAX_LENGTH:
            return False
        return np.minimum(prompts.lengths, TOKENS_PER_THREAD).sum() >= least * TOKENS_PER_THREAD

    def _for_streams(self) -> onnxruntime.InferenceSession | None:
        """A session with no threads of its own, opened on first use. None if the folder has since gone."""
        with self._reopening:
            if self._may_stream and not self._stream_session:
                try:
                    self._stream_session = self._open(1)
                except (MPDError, OSError):
                    self._may_stream = False
            return self._stream_session

    def _reopen(self) -> None:
        """Give a forked child a session with its own threads.

        If the folder has been replaced or deleted, the parent's session stays in use, on the caller's thread.
        """
        with self._reopening:
            if self._inherited:
                with suppress(MPDError, OSError):
                    self._session = self._open(self._session_threads)
                self._inherited = False


def never_free(value: object) -> None:
    """Keep `value` from being destroyed, even when the interpreter exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _after_fork() -> None:
    """A child has none of its parent's threads. Freeing a session would join them, and hang or crash."""
    for encoder in _with_thread_pool:
        never_free(encoder._session)
        encoder._inherited, encoder._reopening = True, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
