"""The hardware, and the limit that its memory puts on decoding."""

import contextlib
import platform
import re
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import numpy as np
import psutil

_SWEEP_BYTES = 2**30


def describe(threads: int) -> str:
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            processor = found[1]
    wheels = {wheel.name: wheel.version for wheel in metadata.distributions()}
    runtime = wheels.get("onnxruntime-gpu") or wheels.get("onnxruntime")
    memory = psutil.virtual_memory().total / 2**30
    return f"{processor}, {threads} threads, {memory:.0f} GiB, {platform.system()}, ONNX Runtime {runtime}"


def read_bandwidth(threads: int) -> float:
    """Bytes a second that `threads` threads read from memory far larger than any cache: the best of three sweeps."""
    shares = [np.ones(_SWEEP_BYTES // threads // 4, np.int32) for _ in range(threads)]
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(3):
            began = time.perf_counter()
            list(pool.map(np.max, shares))  # A vectorized loop that releases the GIL.
            seconds.append(time.perf_counter() - began)
    return sum(share.nbytes for share in shares) / min(seconds)
