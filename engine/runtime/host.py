"""How much of the machine this process may really use. In a container that is less than the machine has."""

import contextlib
import ctypes
import gc
import math
import mmap
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from engine.runtime.hybrid_cpu import performance_cores

_PROCESS = Path("/proc/self")
_FEWEST_PERFORMANCE_CORES = 3  # A chip with two has most of its speed in its four to ten efficiency cores.
# A line of mountinfo: the root, the mount point, the file system's type and its options.
_CGROUP_MOUNT = re.compile(r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$", re.MULTILINE)


def cores(process: Path = _PROCESS) -> int:
    """Physical cores, within the process's affinity and CPU quota.

    A hybrid CPU's efficiency cores are left out, because every parallel section waits for its slowest thread.
    """
    physical = performance_cores()
    if physical < _FEWEST_PERFORMANCE_CORES:
        physical = psutil.cpu_count(logical=False) or _processors()
    return max(1, math.floor(min(physical, _processors(), *_quotas(process))))


def threads(asked: int | None, process: Path = _PROCESS) -> int:
    """A pool's size. Its threads spin while they wait for each other, so one that has no processor stalls all."""
    if asked is None:
        return cores(process)
    return math.ceil(min(asked, _processors(), *_quotas(process)))


def memory(process: Path = _PROCESS) -> int:
    """Bytes in all."""
    limits = [psutil.virtual_memory().total]
    for group in _cgroups("memory", process):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            limits += _numbers(group / name)
        # In version 1, this also covers the ancestors that a container cannot see.
        limits += map(int, re.findall(r"^hierarchical_memory_limit (\d+)", _read(group / "memory.stat"), re.MULTILINE))
    return min(limits)


class Memory(NamedTuple):
    total: int
    available: int


def host_memory() -> Memory:
    total = memory()
    return Memory(total, min(psutil.virtual_memory().available, total))


def give_back_memory() -> None:
    """glibc keeps what was freed, which after a first-start check is a gigabyte."""
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    with contextlib.suppress(AttributeError, OSError, TypeError):  # Another C library.
        ctypes.CDLL(None).malloc_trim(0)


def discard_pages(address: int, size: int) -> None:
    """Give back the whole pages within this memory. What they held is lost. On Windows it does nothing."""
    start, end = address + -address % mmap.PAGESIZE, address + size - (address + size) % mmap.PAGESIZE
    if sys.platform != "win32" and start < end:
        advice = mmap.MADV_DONTNEED if sys.platform == "linux" else mmap.MADV_FREE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), advice)


def _processors() -> int:
    """The logical ones that the process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _quotas(process: Path) -> Iterator[float]:
    """In processors."""
    for group in _cgroups("cpu", process):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        numbers = [number for name in names for number in _numbers(group / name)]
        if len(numbers) == 2:
            yield numbers[0] / numbers[1]


def _cgroups(controller: str, process: Path) -> Iterator[Path]:
    """The folders of the process's cgroup and of its ancestors, whose limits bind it too. Versions 1 and 2 may mix."""
    paths: dict[str, PurePosixPath] = {}
    for line in _read(process / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            paths["cgroup"] = PurePosixPath(path)

    for root, mount_point, kind, options in _CGROUP_MOUNT.findall(_read(process / "mountinfo")):
        if kind not in paths or (kind == "cgroup" and controller not in options.split(",")):
            continue
        folder, root = Path(_unescaped(mount_point)), _unescaped(root)
        yield folder
        if paths[kind].is_relative_to(root):  # A container's mount often starts at its own cgroup.
            for name in paths[kind].relative_to(root).parts:
                folder /= name
                yield folder


def _unescaped(path: str) -> str:
    """mountinfo writes spaces and backslashes in octal, and systemd's names are full of backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _numbers(path: Path) -> list[int]:
    """A cgroup file's numbers. "max" and -1 mean no limit, and are left out."""
    return [int(word) for word in _read(path).split() if word.isdigit()]


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
