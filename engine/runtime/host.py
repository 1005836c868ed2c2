"""How much of the machine this process may really use. In a container that is less than the machine has."""

import contextlib
import ctypes
import gc
import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def cores(cgroup: Path = _CGROUP) -> int:
    """Physical cores, within the process's affinity and CPU quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    quota = _numbers(cgroup / "cpu.max") or [
        *_numbers(cgroup / "cpu/cpu.cfs_quota_us"),
        *_numbers(cgroup / "cpu/cpu.cfs_period_us"),
    ]
    if len(quota) == 2:
        limits.append(math.floor(quota[0] / quota[1]))
    return max(1, min(limits))


def memory(cgroup: Path = _CGROUP) -> int:
    """Bytes in all."""
    limit = _numbers(cgroup / "memory.max") or _numbers(cgroup / "memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *limit])


def give_back_memory() -> None:
    """glibc keeps what was freed, which after a first-start check is a gigabyte."""
    gc.collect()
    with contextlib.suppress(AttributeError, OSError, TypeError):  # Another C library.
        ctypes.CDLL(None).malloc_trim(0)


def _numbers(path: Path) -> list[int]:
    """A cgroup file's numbers. "max" and -1 mean no limit, and are left out."""
    try:
        return [int(word) for word in path.read_text().split() if word.isdigit()]
    except OSError:
        return []
