"""The GPU command's stages. Each yields rows; a check's row has `ok`, a skip's has `skipped`."""

import platform
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Collection, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import onnxruntime
import torch
import transformers
import triton

from benchmarks.gpu import kernel, path
from mpd.machine import allowed_cpus, cpu_name


def run(device: str, parts: Collection[str]) -> Iterator[dict]:
    """On the CPU this is a rehearsal, with tiny sizes."""
    real = device == "cuda"
    yield from _stage("machine", partial(_machine, device))
    if "kernel" in parts:
        yield from _stage(
            "kernel checks", partial(kernel.check, kernel.CHECKED[: None if real else 2], device)
        )
        yield from _stage(
            "kernel speed", partial(kernel.benchmark, kernel.TIMED if real else kernel.CHECKED[:1], device)
        )
    if "path" in parts:
        with tempfile.TemporaryDirectory() as folder:
            bench = path.Bench.build(path.FULL if real else path.TINY, device, Path(folder))
            stages = {
                "load": path.load,
                "path checks": path.check,
                "throughput": path.throughput,
                "latency": path.latency,
            }
            for name, stage in stages.items():
                yield from _stage(name, partial(stage, bench))
    if "tests" in parts:
        yield from _stage("tests", partial(_tests, device))


def _stage(name: str, rows: Callable[[], Iterator[dict]]) -> Iterator[dict]:
    """A stage that breaks is a failed check, and the others still run."""
    start = time.perf_counter()
    try:
        for row in rows():
            yield {"stage": name} | row
    except Exception as error:
        traceback.print_exc()
        yield {"stage": name, "broke": repr(error), "ok": False}
    yield {"stage": name, "seconds": round(time.perf_counter() - start, 1)}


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
    """The test files that use a GPU where there is one."""
    needs = {"test_kernel": [], "test_cuda": [], "test_sinkhorn": ["ot", "hypothesis", "sklearn"]}
    for name, modules in needs.items():
        missing = [module for module in ("pytest", *modules) if not find_spec(module)]
        if device == "cpu" or missing:
            why = f"{', '.join(missing)} not installed" if missing else "with no GPU, `make test` runs it"
            yield {"skipped": f"tests/{name}.py", "why": why}
            continue
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"tests/{name}.py"]
        done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
        if done.returncode:
            print(done.stdout, done.stderr, file=sys.stderr)
        yield {
            "file": f"tests/{name}.py",
            "result": done.stdout.strip().rpartition("\n")[2],
            "ok": not done.returncode,
        }
