"""Worker processes that are forked from a loaded model, and so share its weights. Linux only."""

import ctypes
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterable
from multiprocessing.process import BaseProcess

from threadpoolctl import threadpool_limits

from mpd.encoders import Encoder
from mpd.errors import MPDError
from mpd.machine import allowed_cpus

CAN_FORK = sys.platform == "linux"  # Windows has no fork, and macOS's system libraries crash after one
MAX_WORKERS_PER_CPU = 4  # more gain nothing, and a mistyped number would use up the machine's memory
_PR_SET_PDEATHSIG = 1


def check_workers(count: int | None) -> None:
    if count is not None and count < 1:
        raise MPDError(f"--workers must be at least 1, not {count}.")
    if count is not None and count > 1 and not CAN_FORK:
        raise MPDError("--workers needs Linux. Leave it out, or use a container.")
    if count is not None and count > (most := MAX_WORKERS_PER_CPU * allowed_cpus()):
        raise MPDError(f"--workers can be {most} at most here, not {count:,}. One for each CPU is enough.")


def worker_threads(workers: int | None, threads: int | None) -> int | None:
    """The threads of each worker. By default, the workers divide the CPUs among them."""
    check_workers(workers)
    if threads is not None or workers is None or workers == 1:
        return threads
    return max(1, allowed_cpus() // workers)


def check_off_gpu(encoders: Iterable[Encoder]) -> None:
    if any(encoder.device == "cuda" for encoder in encoders):
        raise MPDError("Forked workers can't share a GPU. Leave out --workers, or add --device cpu.")


def fork(run: Callable[[], None]) -> BaseProcess:
    """Start a process that is killed if the calling thread ends. Ctrl+C is left to the parent."""
    parent = os.getpid()

    def child() -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == parent:  # or it has died already
            threadpool_limits(1, "blas")  # its idle threads spin, on the other workers' cores
            run()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    return process
