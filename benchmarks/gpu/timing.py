"""Clocks for work that may run asynchronously on a GPU."""

import time
from collections.abc import Callable

import numpy as np
import torch
from triton.testing import do_bench


def wall_seconds(work: Callable[[], object], device: str) -> float:
    """One call as its caller sees it: Python, the launches and the wait for the device."""
    start = time.perf_counter()
    work()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def microseconds(work: Callable[[], object], device: str) -> dict[str, float]:
    """Quantiles of one call by CUDA events, with the L2 cache flushed, and its median by the wall clock."""
    wall_seconds(work, device)  # compiles
    wall = [wall_seconds(work, device) * 1e6 for _ in range(50 if device == "cuda" else 1)]
    events = np.multiply(do_bench(work, rep=200, return_mode="all"), 1e3) if device == "cuda" else wall
    p10, p50, p90 = np.percentile(events, [10, 50, 90]).round(1).tolist()
    return {"p10_us": p10, "p50_us": p50, "p90_us": p90, "wall_us": round(float(np.median(wall)), 1)}
