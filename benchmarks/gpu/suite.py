"""The GPU command's stages. Each yields rows; a check's row has `ok`, a skip's has `skipped`."""

import platform
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import onnxruntime
import torch
import transformers
import triton

from benchmarks.gpu import kernel, path, served
from mpd.machine import allowed_cpus, cpu_name

Step = Callable[[], Iterator[dict]]

# The test files that use a GPU where there is one, and what each needs beside the command's own packages.
TESTS = {
    "tests/kernels/test_triton.py": [],
    "tests/kernels/test_sinkhorn.py": ["ot", "hypothesis", "sklearn"],
    "tests/encoders/test_cuda.py": ["hypothesis"],
    "tests/encoders/test_opening.py": [],
    "tests/inference/test_gpu.py": ["sklearn", "peft", "psutil"],
    "tests/serving/test_serve_device.py": [*served.NEEDS, "tritonclient"],
}
TESTS_SECONDS = 300  # at most, so that some time is left for timings


def run(device: str, parts: Collection[str], seconds: float) -> Iterator[dict]:
    """All checks, and then timings until `seconds` are spent. On the CPU it is a rehearsal, at tiny sizes."""
    real, deadline = device == "cuda", time.monotonic() + seconds
    checked, timed = (kernel.CHECKED, kernel.TIMED) if real else (kernel.CHECKED[:3], kernel.CHECKED[:1])
    with tempfile.TemporaryDirectory() as folder:
        bench = cache(partial(path.Bench.build, path.FULL if real else path.TINY, device, Path(folder)))
        checks: list[tuple[str, str, Step]] = [
            ("kernel", "kernel checks", partial(kernel.check, checked, device)),
            ("path", "load", lambda: path.load(bench())),
            ("path", "path checks", lambda: path.check(bench())),
            ("tests", "tests", partial(_tests, device)),
        ]
        timings: list[tuple[str, str, Step]] = [
            ("path", "latency", lambda: path.latency(bench())),
            ("path", "throughput", lambda: path.throughput(bench())),
            ("serve", "serve", lambda: served.measure(bench())),
            ("kernel", "kernel speed", partial(kernel.benchmark, timed, device)),
        ]
        yield from _stage("machine", partial(_machine, device))
        for stages, end in (checks, float("inf")), (timings, deadline):
            for part, name, rows in stages:
                if part in parts:
                    yield from _stage(name, partial(_until, end, rows, name, part))


def _stage(name: str, rows: Step) -> Iterator[dict]:
    """A stage that breaks is a failed check, and the others still run."""
    start = time.perf_counter()
    try:
        for row in rows():
            yield {"stage": name} | row
    except Exception as error:
        traceback.print_exc()
        yield {"stage": name, "broke": repr(error), "ok": False}
    yield {"stage": name, "seconds": round(time.perf_counter() - start, 1)}


def _until(deadline: float, rows: Step, name: str, part: str) -> Iterator[dict]:
    remaining = rows()
    while time.monotonic() < deadline:
        if (row := next(remaining, None)) is None:
            return
        yield row
    yield {"skipped": f"what remained of {name}", "why": f"the time was up; run it with --only {part}"}


def _machine(device: str) -> Iterator[dict]:
    versions = {module.__name__: module.__version__ for module in (torch, triton, transformers, onnxruntime)}
    gpu = torch.cuda.get_device_name() if device == "cuda" else None
    yield {
        "gpu": gpu,
        "cuda": torch.version.cuda,
        "cpu": cpu_name(),
        "cpus": allowed_cpus(),
        "python": platform.python_version(),
    } | versions
    if device == "cpu":
        yield {
            "skipped": "CUDA graphs, compiled kernels and all real timings",
            "why": "this is a rehearsal on the CPU",
        }


def _tests(device: str) -> Iterator[dict]:
    """In one process, and without the builds for other GPUs, which say nothing of this one."""
    files = []
    for file, modules in TESTS.items():
        missing = [module for module in ("pytest", *modules) if not find_spec(module)]
        if device == "cpu" or missing:
            why = f"{', '.join(missing)} not installed" if missing else "with no GPU, `make test` runs it"
            yield {"skipped": file, "why": why}
        else:
            files.append(file)
    if not files:
        return
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", "not every_kernel_builds", *files]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=TESTS_SECONDS)
    if done.returncode:
        print(done.stdout, done.stderr, file=sys.stderr)
    yield {"files": files, "result": done.stdout.strip().rpartition("\n")[2], "ok": not done.returncode}
