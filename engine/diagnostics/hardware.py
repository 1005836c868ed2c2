"""The machine as the engine sees it, for a bug report."""

import platform

from engine.runtime.devices.cpu import CPU
from engine.runtime.devices.registry import GPUS
from engine.runtime.session import wheels


def hardware() -> dict[str, str]:
    installed = wheels()
    versions = ", ".join(f"{name} {version}" for name, version in installed.items())
    if {"onnxruntime", "onnxruntime-gpu"} <= installed.keys():
        versions += " (these overwrite each other)"
    system = f"{platform.platform()}, Python {platform.python_version()}"
    gpus = {name: line for gpu in GPUS for name, line in gpu.report().items()}
    return {"System": system, **CPU.report(), "Wheels": versions, **gpus}
