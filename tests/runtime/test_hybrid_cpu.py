"""The layouts are those of Linux's sysfs, macOS's `sysctl hw` and Windows' SYSTEM_CPU_SET_INFORMATION."""

import ctypes

import pytest

from engine.runtime import hybrid_cpu


def write_devices(folder, performance, siblings):
    files = {f"system/cpu/cpu{n}/topology/thread_siblings_list": each for n, each in enumerate(siblings)}
    if performance is not None:
        files["cpu_core/cpus"] = performance
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{content}\n")


SIX_AND_EIGHT = [f"{n - n % 2}-{n - n % 2 + 1}" for n in range(12)] + list(range(12, 20))
LINUX = {
    "6 cores of two threads, and 8 slow ones": ("0-11", SIX_AND_EIGHT, range(20), 6),
    "one thread a core, and not all in a row": ("0-1,10-13,18,19", range(20), range(20), 8),
    "confined to some of each": ("0-11", SIX_AND_EIGHT, [0, 1, 2, 5, 12, 13], 3),
    "confined to the slow ones": ("0-11", SIX_AND_EIGHT, range(12, 20), 0),
    "not hybrid": (None, range(8), range(8), 0),
    "all performance cores are offline": ("", range(8), range(8), 0),
    "a container that hides the topology": ("0-11", [], range(20), 0),
}


@pytest.mark.parametrize(("performance", "siblings", "allowed", "expected"), LINUX.values(), ids=LINUX)
def test_linux(tmp_path, performance, siblings, allowed, expected):
    write_devices(tmp_path, performance, siblings)
    assert hybrid_cpu.on_linux(tmp_path, set(allowed)) == expected


MACOS = {
    "M4": ([("Performance", 4), ("Efficiency", 6)], 4),
    "M5": ([("Super", 4), ("Efficiency", 6)], 4),
    "M5 Pro": ([("Super", 6), ("Performance", 12)], 18),
    "levels without names": ([(None, 8), (None, 2)], 8),
    "no levels": ([], 0),
}


@pytest.mark.parametrize(("levels", "expected"), MACOS.values(), ids=MACOS)
def test_macos(monkeypatch, levels, expected):
    values = {"hw.nperflevels": bytes(ctypes.c_int(len(levels)))} if levels else {}
    for n, (name, cores) in enumerate(levels):
        values[f"hw.perflevel{n}.physicalcpu"] = bytes(ctypes.c_int(cores))
        if name:
            values[f"hw.perflevel{n}.name"] = f"{name}\0".encode()
    monkeypatch.setattr(hybrid_cpu, "_sysctl", lambda name: values.get(name, b""))
    assert hybrid_cpu.on_macos() == expected


class CpuSet(ctypes.LittleEndianStructure):
    _fields_ = (
        *((name, ctypes.c_uint32) for name in ("Size", "Type", "Id")),
        ("Group", ctypes.c_uint16),
        *((name, ctypes.c_uint8) for name in ("LogicalProcessorIndex", "CoreIndex", "LastLevelCacheIndex")),
        *((name, ctypes.c_uint8) for name in ("NumaNodeIndex", "EfficiencyClass", "AllFlags")),
        ("Reserved", ctypes.c_uint32),
        ("AllocationTag", ctypes.c_uint64),
    )


def cpu_sets(processors):
    return b"".join(
        bytes(CpuSet(Size=32, Id=256 + n, LogicalProcessorIndex=n, CoreIndex=core, EfficiencyClass=rank))
        for n, (core, rank) in enumerate(processors)
    )


def test_windows():
    hybrid = cpu_sets([(n - n % 2, 1) for n in range(12)] + [(n, 0) for n in range(12, 20)])
    assert hybrid_cpu.on_windows(hybrid) == 6
    assert hybrid_cpu.on_windows(bytes(CpuSet(Size=32, Type=7, CoreIndex=99, EfficiencyClass=9)) + hybrid) == 6
    assert hybrid_cpu.on_windows(cpu_sets([(n, 0) for n in range(8)])) == 0
    assert hybrid_cpu.on_windows(b"") == 0
