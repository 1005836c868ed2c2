"""Mesa's software Vulkan driver, behind spy.c. WebGPU's real shaders run on it, slowly."""

import ctypes.util
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import platformdirs

from tests.support.paths import CACHE
from tests.support.skips import need, on_x86_linux

PREFIX = platformdirs.user_cache_path("gemma-server-lavapipe")
LOSE_THE_DEVICE, REFUSE_MEMORY, CRASH = 1, 2, 3
FIELDS = "fault", "least_refused_bytes", "dispatches", "waits", "copied_bytes", "largest_buffer"


def build(folder):
    """The environment in which a process finds the driver. Shaders are compiled once in a run of the tests."""
    on_x86_linux()
    need(shutil.which("gcc") and ctypes.util.find_library("vulkan"), "gcc and libvulkan1")
    lavapipe = PREFIX / "lib" / "libvulkan_lvp.so"
    need(lavapipe.exists(), f"lavapipe: micromamba create -p {PREFIX} -c conda-forge mesa-lavapipe")
    library, manifest, counters = folder / "spy.so", folder / "spy.json", folder / "counters"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("spy.c")], check=True)
    driver = {"library_path": str(library), "api_version": "1.4.0"}
    manifest.write_text(json.dumps({"file_format_version": "1.0.1", "ICD": driver}))
    counters.write_bytes(bytes(8 * len(FIELDS)))
    return {
        "VK_DRIVER_FILES": str(manifest),
        "SPY_DRIVER": str(lavapipe),
        "SPY_FILE": str(counters),
        "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1",
        "MESA_SHADER_CACHE_DIR": str(CACHE / "shaders"),
    }


def spy_of(environment):
    """A record with spy.c's fields, which all processes share."""
    return np.memmap(environment["SPY_FILE"], [(name, np.int64) for name in FIELDS])[0]
