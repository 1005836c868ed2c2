"""Our CPU kernels: C operators for ONNX Runtime, which hatch_build.py compiles. This loads them."""

import ctypes
import hashlib
import importlib.util
import itertools
import logging
from dataclasses import dataclass
from pathlib import Path

from engine.errors import StartupError

log = logging.getLogger(__name__)

DOMAIN = "gemma_server"
STOCK = "stock"
_REFERENCE = "portable"  # Slower than the stock kernels, so it runs only when it is asked for.
_REBUILD = "To build them, run `uv sync --reinstall-package gemma-server`, or install the package again with pip"


@dataclass(frozen=True)
class Kernels:
    library: Path
    variant: str
    identity: str
    """Changes with the library's bytes and with the instruction sets that the CPU has."""

    def use_threads(self, count: int) -> None:
        """All sessions share one pool, of the largest size that any has asked for. This keeps the library loaded."""
        ctypes.CDLL(str(self.library)).grow_pool(ctypes.c_size_t(count))


def choose(wanted: str) -> Kernels | None:
    """`wanted` is engine_config.json's `kernels`. None means the stock ones. Raises StartupError."""
    if wanted == STOCK:
        return None
    try:
        library, variants = installed()
    except OSError as error:
        problem = f"the server's own CPU kernels are missing ({str(error).strip()[:500]}). {_REBUILD}"
    else:
        variant = variants[0] if wanted == "auto" else wanted
        if variant in variants and (variant != _REFERENCE or wanted == _REFERENCE):
            return Kernels(library, variant, f"{hashlib.sha256(library.read_bytes()).hexdigest()} {variants}")
        problem = f"this CPU can run only {', '.join(variants)}"
    if wanted != "auto":
        raise StartupError(f'kernels is "{wanted}" in engine_config.json, but {problem}. Or set it to "auto".')
    log.warning("Using ONNX Runtime's stock kernels, which are about half as fast: %s.", problem)
    return None


def installed() -> tuple[Path, list[str]]:
    """The library, and the variants that this CPU can run, best first. Raises OSError."""
    package = importlib.util.find_spec("gemma_server_kernels")
    folders = (package and package.submodule_search_locations) or ()
    files = [file for folder in folders for file in Path(folder).iterdir()]
    library = next((file for file in files if file.stem == "kernels"), None)
    if library is None:
        failures = (file.read_text(encoding="utf-8") for file in files if file.stem == "failure")
        raise OSError(next(failures, "no library is installed"))
    name = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_size_t)(("variant_name", ctypes.CDLL(str(library))))
    return library, [found.decode() for found in itertools.takewhile(bool, map(name, itertools.count()))]
