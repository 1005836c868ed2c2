"""Compiles the CPU kernels whenever the project is built or installed."""

import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCES = Path(__file__).parent / "engine" / "kernels"
# The library lies beside the packages even in an editable install, so that it lasts as long as the install does.
PACKAGE = "gemma_server_kernels"
# `-ffp-contract=on` fuses only within an expression, so no sum depends on how a loop happened to be compiled.
FLAGS = ["-std=gnu11", "-O3", "-ffp-contract=on", "-fno-math-errno", "-Wall", "-Wextra", "-Wcomma"]
FLAGS += ["-Wframe-larger-than=215040"]  # OPERATOR_STACK in kernels.h, and 10 kB for the rest.
FLAGS += ["-Wno-unused-parameter", "-Wno-psabi"]  # Vectors are passed only to functions that are inlined.
_SYSTEMS = {"linux": ("linux-gnu.2.17", "so"), "darwin": ("macos.11.0", "dylib"), "win32": ("windows-gnu", "dll")}
_MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}


def compile_library(folder: Path, system: str, machine: str, *flags: str) -> Path:
    """For any CPU of that kind: the library picks its instruction set at run time."""
    name, suffix = _SYSTEMS[system]
    library, target = folder / f"kernels.{suffix}", f"{_MACHINES.get(machine, machine)}-{name}"
    command = [sys.executable, "-m", "ziglang", "cc", "-target", target, *FLAGS, *flags]
    command += ["-shared", "-s", "-fvisibility=hidden", "-o", str(library), *map(str, sorted(SOURCES.glob("*.c")))]
    caches = dict.fromkeys(["ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"], str(folder / "cache"))
    done = subprocess.run(command, env=caches | os.environ, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"the compiler ended with status {done.returncode}: {done.stderr.strip()}")
    return library


class KernelsHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        folder, strict = Path(self._folder.name), os.environ.get("CI", "").lower() in ("true", "1")
        try:
            made = compile_library(folder, sys.platform, platform.machine().lower(), *["-Werror"] * strict)
            tag = self.build_config.builder.get_best_matching_tag().rpartition("-")[2]
            build_data |= {"pure_python": False, "tag": f"py3-none-{tag}"}
        except (KeyError, OSError, RuntimeError) as error:
            if strict:
                raise
            # Installers hide the output of a build that succeeds, so the server repeats the reason when it starts.
            made = folder / "failure.txt"
            made.write_text(f"{type(error).__name__}: {error}", encoding="utf-8")
            self.app.display_warning(f"The CPU kernels could not be built, so the stock ones will be used: {error}")
        build_data["force_include"][str(made)] = f"{PACKAGE}/{made.name}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
