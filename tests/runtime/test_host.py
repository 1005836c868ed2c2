"""The layouts are those that the kernel's cgroup documents and proc(5) describe."""

import os
from types import SimpleNamespace

import pytest

from engine import EngineConfig
from engine.loading.resources import Loan
from engine.runtime import host

GB = 10**9
V2 = [("/", "", "cgroup2", "rw,nsdelegate")]
V1 = [("/", "cpu,cpuacct", "cgroup", "rw,cpu,cpuacct"), ("/", "memory", "cgroup", "rw,memory")]


@pytest.fixture
def process(tmp_path, monkeypatch):
    """Makes a /proc/self, on a machine of 64 cores with two threads each, and 100 GB."""
    monkeypatch.setattr(host, "performance_cores", lambda: 0)
    monkeypatch.setattr(host.psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(host.psutil, "virtual_memory", lambda: SimpleNamespace(total=100 * GB))
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: range(128), raising=False)

    def make(membership, mounts, files):
        top = tmp_path / "c groups"
        lines = ["22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"]
        for root, folder, kind, options in mounts:
            root, point = (str(path).replace("\\", r"\134").replace(" ", r"\040") for path in (root, top / folder))
            lines.append(f"30 22 0:26 {root} {point} rw,nosuid shared:4 - {kind} cgroup {options}")
        (tmp_path / "mountinfo").write_text("\n".join(lines) + "\n")
        (tmp_path / "cgroup").write_text(membership + "\n")
        for name, content in files.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(f"{content}\n")
        return tmp_path

    return make


def quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100000}


LAYOUTS = {
    "no limit": ("0::/a", V2, {"a/cpu.max": "max 100000", "a/memory.max": "max"}, 64, 100),
    "a container": ("0::/", V2, {"cpu.max": "150000 100000", "memory.max": 2 * GB}, 1, 2),
    "a service": ("0::/a/b", V2, {"a/b/cpu.max": "100000 100000", "a/b/memory.max": 2 * GB}, 1, 2),
    "a tighter ancestor": (
        "0::/a/b",
        V2,
        {"a/cpu.max": "100000 50000", "a/b/cpu.max": "800000 100000", "a/memory.max": GB, "a/b/memory.max": 2 * GB},
        2,
        1,
    ),
    "a sibling's limit": ("0::/a/b", V2, {"a/c/cpu.max": "100000 100000", "a/c/memory.max": GB}, 64, 100),
    "memory that is throttled": ("0::/a", V2, {"a/memory.high": 3 * GB, "a/memory.max": "max"}, 64, 3),
    "version 1, with each controller elsewhere": (
        "4:memory:/m/n\n3:cpuset:/other\n2:cpu,cpuacct:/a/b\n0::/",
        [*V1, ("/", "unified", "cgroup2", "rw")],
        quota("cpu,cpuacct/a", 300000)
        | quota("cpu,cpuacct/a/b", -1)
        | quota("cpu,cpuacct/other", 100000)
        | {"memory/m/memory.limit_in_bytes": 4 * GB, "memory/m/n/memory.limit_in_bytes": 9223372036854771712},
        3,
        4,
    ),
    "version 1, mounted from the container's cgroup": (
        "4:memory:/pod\\x2d1/c\n2:cpu,cpuacct:/pod\\x2d1/c/inner",
        [("/pod\\x2d1/c", *mount[1:]) for mount in V1],
        quota("cpu,cpuacct/inner", 50000) | {"memory/memory.stat": f"cache 7\nhierarchical_memory_limit {5 * GB}"},
        1,
        5,
    ),
}


@pytest.mark.parametrize(("membership", "mounts", "files", "cores", "gigabytes"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_tightest_cgroup_counts(process, membership, mounts, files, cores, gigabytes):
    folder = process(membership, mounts, files)
    assert (host.cores(folder), host.memory(folder)) == (cores, gigabytes * GB)


def test_a_system_without_cgroups(process, tmp_path):
    assert (host.cores(tmp_path), host.memory(tmp_path)) == (64, 100 * GB)


@pytest.mark.parametrize(
    ("limit", "asked", "expected"),
    [("max", None, 64), ("max", 3, 3), ("max", 100, 100), ("max", 500, 128), (150000, 16, 2), (20000, 16, 1)],
)
def test_no_more_threads_than_can_run_at_once(process, limit, asked, expected):
    assert host.threads(asked, process("0::/a", V2, {"a/cpu.max": f"{limit} 100000"})) == expected


@pytest.mark.parametrize(
    ("performance", "limit", "asked", "expected"),
    [(8, "max", None, 8), (2, "max", None, 64), (8, 400000, None, 4), (8, "max", 24, 24)],
)
def test_efficiency_cores_are_left_out_by_default(process, monkeypatch, performance, limit, asked, expected):
    monkeypatch.setattr(host, "performance_cores", lambda: performance)
    assert host.threads(asked, process("0::/a", V2, {"a/cpu.max": f"{limit} 100000"})) == expected


def test_a_model_gets_no_more_threads_than_the_machine_has(caplog):
    loan = Loan(EngineConfig(threads=1024))
    assert loan.threads <= os.cpu_count()
    assert f"threads is 1024, but only {loan.threads} can run" in caplog.text
