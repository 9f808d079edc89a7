"""The CPU that this process runs on, and its memory."""

import math
import os
import platform
from pathlib import Path

CPU_QUOTA, CPU_INFO = Path("/sys/fs/cgroup/cpu.max"), Path("/proc/cpuinfo")
STATUS = Path("/proc/self/status")
_UNITS = "avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_int8"


def allowed_cpus() -> int:
    """The CPUs that this process may use. ONNX Runtime would count the host's, even in a container."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if CPU_QUOTA.exists():
        quota, period = CPU_QUOTA.read_text().split()
        if quota != "max":
            count = min(count, math.ceil(int(quota) / int(period)))
    return count


def cpu_name() -> str:
    """With the vector units that decide its speed."""
    lines = CPU_INFO.read_text().split("\n\n")[0].splitlines() if CPU_INFO.exists() else []
    info = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    if "cpu family" not in info:
        return platform.processor() or platform.machine()
    units = ", ".join(unit for unit in _UNITS if unit in info["flags"].split())
    return f"{info['model name']}, family {info['cpu family']} model {info['model']} ({units})"


def has_bf16() -> bool:
    return "avx512_bf16" in cpu_name()


def peak_memory_mb() -> int | None:
    """This process's highest resident memory so far, where Linux says."""
    lines = STATUS.read_text().splitlines() if STATUS.exists() else []
    return next((int(line.split()[1]) * 1024 // 10**6 for line in lines if line.startswith("VmHWM")), None)
