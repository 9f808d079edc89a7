"""The CPUs and memory that this process may use."""

import math
import os
import platform
import re
from pathlib import Path, PurePosixPath

CPU_INFO, MEMORY_INFO = Path("/proc/cpuinfo"), Path("/proc/meminfo")
STATUS, LIMITS = Path("/proc/self/status"), Path("/proc/self/limits")
CGROUP_ROOT, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_UNITS = "avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_int8"


def allowed_cpus() -> int:
    """The CPUs that this process may use. ONNX Runtime would count the host's, even in a container."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups("cpu"):
        quota = _number(group / "cpu.max") or _number(group / "cpu.cfs_quota_us")
        period = _number(group / "cpu.max", r"\S+") or _number(group / "cpu.cfs_period_us")
        if quota and period:
            count = min(count, math.ceil(quota / period))
    return count


def cpu_name() -> str:
    """The CPU's model, with the vector extensions that decide its speed."""
    lines = _read(CPU_INFO).split("\n\n")[0].splitlines()
    info = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    if "cpu family" not in info:
        return platform.processor() or platform.machine()
    units = ", ".join(unit for unit in _UNITS if unit in info["flags"].split())
    return f"{info['model name']}, family {info['cpu family']} model {info['model']} ({units})"


def has_bf16() -> bool:
    return "avx512_bf16" in cpu_name()


def peak_memory_mb() -> int | None:
    """This process's peak resident memory, or None if this is not Linux."""
    peak = _number(STATUS, "VmHWM:")
    return None if peak is None else peak * 1024 // 10**6


def free_memory() -> int | None:
    """The bytes that this process may still take, within the machine, its container and its own limit."""
    if (available := _number(MEMORY_INFO, "MemAvailable:")) is None:
        return None
    room = [available * 1024]
    for group in _cgroups("memory"):
        if limit := _number(group / "memory.max") or _number(group / "memory.limit_in_bytes"):
            room.append(limit - (_number(STATUS, "VmRSS:") or 0) * 1024)
    if limit := _number(LIMITS, "Max address space"):
        room.append(limit - (_number(STATUS, "VmSize:") or 0) * 1024)
    return max(0, min(room))


def _cgroups(controller: str) -> list[Path]:
    """The folders of this process's cgroup and its ancestors, in cgroup v1 and v2. Any may set a limit.

    In a container, some of them don't exist, and the root is the container's own cgroup.
    """
    folders = []
    for line in _read(OWN_CGROUPS).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # v2 lists no controllers
            root, own = CGROUP_ROOT / (controllers and controller), PurePosixPath(name.lstrip("/"))
            folders += [root / path for path in (own, *own.parents)]
    return folders


def _number(path: Path, before: str = "") -> int | None:
    """The number that follows the pattern `before` at the start of a line. None for "max", -1 or no file."""
    found = re.search(rf"^{before}\s+(\d+)" if before else r"^(\d+)", _read(path), re.MULTILINE)
    return int(found[1]) if found else None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
