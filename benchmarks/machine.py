"""The hardware, in a line."""

import contextlib
import platform
import re
from importlib import metadata
from pathlib import Path

import psutil


def describe(threads: int) -> str:
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            processor = found[1]
    wheels = {wheel.name: wheel.version for wheel in metadata.distributions()}
    runtime = wheels.get("onnxruntime-gpu") or wheels.get("onnxruntime")
    memory = psutil.virtual_memory().total / 2**30
    return f"{processor}, {threads} threads, {memory:.0f} GiB, {platform.system()}, ONNX Runtime {runtime}"
