"""Counts the performance cores of Apple's and Intel's hybrid CPUs, which also have slower efficiency cores."""

import ctypes
import os
import struct
import sys
from pathlib import Path

_DEVICES = Path("/sys/devices")
# The start of Windows' SYSTEM_CPU_SET_INFORMATION: Size, Type, Group, CoreIndex and EfficiencyClass.
_CPU_SET = struct.Struct("<II4xHxB2xB")


def performance_cores() -> int:
    """Physical ones. 0 if the system does not tell them from other cores."""
    if sys.platform == "linux":
        count = on_linux(_DEVICES, os.sched_getaffinity(0))
    elif sys.platform == "darwin":
        count = on_macos()
    elif "GenuineIntel" in os.environ.get("PROCESSOR_IDENTIFIER", ""):  # Windows ranks AMD's compact cores too.
        count = on_windows(_cpu_sets())
    else:
        count = 0
    return count


def on_linux(devices: Path, allowed: set[int]) -> int:
    """Those that hold one of the `allowed` processors. Only a hybrid Intel CPU has a `cpu_core` device."""
    try:
        processors = _listed(devices / "cpu_core" / "cpus") & allowed
        siblings = (_listed(devices / f"system/cpu/cpu{n}/topology/thread_siblings_list") for n in processors)
        return len({min(core) for core in siblings})
    except (OSError, ValueError):
        return 0


def on_macos() -> int:
    """Levels are told by name, because an M5 Pro has a `Super` level above its `Performance` one."""
    levels = [f"hw.perflevel{n}" for n in range(int.from_bytes(_sysctl("hw.nperflevels"), "little"))]
    fast = levels[:1] + [level for level in levels[1:] if _sysctl(f"{level}.name") == b"Performance\0"]
    return sum(int.from_bytes(_sysctl(f"{level}.physicalcpu"), "little") for level in fast)


def on_windows(cpu_sets: bytes) -> int:
    """`cpu_sets` has a record for each logical processor. The fastest cores have the highest efficiency class."""
    classes: dict[tuple[int, int], int] = {}
    offset = 0
    while offset < len(cpu_sets):
        size, kind = struct.unpack_from("<II", cpu_sets, offset)
        if kind == 0:  # Other kinds of record are to be skipped.
            _, _, group, core, efficiency_class = _CPU_SET.unpack_from(cpu_sets, offset)
            classes[group, core] = efficiency_class
        offset += size
    ranks = list(classes.values())
    return ranks.count(max(ranks)) if len(set(ranks)) > 1 else 0


def _listed(path: Path) -> set[int]:
    """The processors in a list such as `0-3,8`."""
    processors: set[int] = set()
    for part in path.read_text(encoding="ascii").split(","):
        first, _, last = part.partition("-")
        processors.update(range(int(first), int(last or first) + 1))
    return processors


def _sysctl(name: str) -> bytes:
    """Empty if the system has no such value."""
    value = ctypes.create_string_buffer(64)
    size = ctypes.c_size_t(len(value))
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


def _cpu_sets() -> bytes:
    records, size = ctypes.create_string_buffer(2**16), ctypes.c_ulong()  # Room for 2,048 processors.
    if sys.platform == "win32":
        read = ctypes.WinDLL("kernel32").GetSystemCpuSetInformation
        if read(records, len(records), ctypes.byref(size), None, 0):
            return records.raw[: size.value]
    return b""
