"""The machine as the engine sees it, for a bug report."""

import platform

import psutil

from engine.runtime import cuda, host


def hardware() -> dict[str, str]:
    found, wheels = cuda.inspect(), cuda.wheels()
    clash = " (these overwrite each other)" if {"onnxruntime", "onnxruntime-gpu"} <= wheels.keys() else ""
    report = {
        "System": f"{platform.platform()}, Python {platform.python_version()}",
        "CPU": f"{host.cores()} usable cores",
        "Memory": f"{host.memory() / 1e9:.1f} GB, {psutil.virtual_memory().available / 1e9:.1f} GB available",
        "Wheels": ", ".join(f"{name} {version}" for name, version in wheels.items()) + clash,
        "CUDA": found.detail if found.works else f"not usable: {found.detail}",
    }
    if found.has_driver:
        missing = cuda.missing_libraries()
        report["CUDA libraries"] = f"missing {', '.join(missing)}" if missing else "all load"
    if found.works:
        report["GPU memory"] = f"{cuda.Driver().free_bytes() / 1e9:.1f} GB free"
    return report
