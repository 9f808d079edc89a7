"""What the machine allows, against psutil and limits that the test sets."""

import os
import sys

import psutil
import pytest

from mpd import machine

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux says")
MB = 2**20


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    """Puts this process in cgroups, given its lines of /proc/self/cgroup and the cgroups' files."""
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")

    def write(own, files):
        for name, content in {"own": own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


@pytest.mark.parametrize(
    "own, files, expected",
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/slice/job", {"slice/cpu.max": "50000 100000", "slice/job/cpu.max": "max 100000"}, 1),
        ("3:cpu,cpuacct:/docker/a1", {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2),
        ("3:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 16),
    ],
)
def test_threads_follow_the_cgroups_quota(cgroup, monkeypatch, own, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    cgroup(own, files)
    assert machine.allowed_cpus() == expected


@pytest.mark.parametrize(
    "own, file, unlimited",
    [("0::/", "memory.max", "max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes", 2**63 - 4096)],
)
def test_free_memory_is_the_least_that_any_limit_leaves(cgroup, own, file, unlimited):
    process = psutil.Process()
    cgroup(own, {file: unlimited})
    assert machine.free_memory() == pytest.approx(psutil.virtual_memory().available, rel=0.2)

    cgroup(own, {file: process.memory_info().rss + 400 * MB})
    assert machine.free_memory() == pytest.approx(400 * MB, abs=20 * MB)

    limits = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 200 * MB, limits[1]))
    try:
        assert machine.free_memory() == pytest.approx(200 * MB, abs=20 * MB)
    finally:
        process.rlimit(psutil.RLIMIT_AS, limits)
