"""Finds out whether CUDA works, and if not, what would mend it.

ONNX Runtime lists its CUDA provider on any machine, so the driver and the libraries are asked directly.
"""

import contextlib
import ctypes
import io
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata

import numpy as np
import onnxruntime

from engine.errors import EngineError
from engine.layers.builder import FLOAT, Builder
from engine.runtime.session import CUDA_PROVIDER, Session

_WINDOWS = sys.platform == "win32"
_WHEELS = ("onnxruntime", "onnxruntime-gpu", "onnxruntime-genai", "onnxruntime-genai-cuda")
NO_MEMORY, _NO_DEVICE = 2, 100


@dataclass(frozen=True)
class Cuda:
    works: bool
    has_driver: bool
    detail: str
    """The GPU's name, or what is wrong and how to mend it."""


class Driver:
    """The few calls to NVIDIA's driver that we need, for the first visible GPU. Each raises OSError."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("nvcuda.dll" if _WINDOWS else "libcuda.so.1")

    def version(self) -> int:
        """The newest CUDA that it can run: 13000 for 13.0."""
        version = ctypes.c_int()
        self._call("cuDriverGetVersion", ctypes.byref(version))
        return version.value

    def name(self) -> str:
        name = ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", name, len(name), self._device())
        return name.value.decode(errors="replace")

    def free_bytes(self) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        with self._current():
            self._call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value

    def allocate(self, size: int) -> int:
        address = ctypes.c_uint64()
        with self._current():
            self._call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
        return address.value

    def free(self, address: int) -> None:
        with self._current():
            self._call("cuMemFree_v2", ctypes.c_uint64(address))

    def copy(self, to: int, source: int, size: int) -> None:
        """Either address may be the host's. ONNX Runtime's streams do not wait for ours, so this call does."""
        with self._current():
            self._call("cuMemcpy", ctypes.c_uint64(to), ctypes.c_uint64(source), ctypes.c_size_t(size))
            self._call("cuStreamSynchronize", None)

    @cached_property
    def _context(self) -> ctypes.c_void_p:
        """The primary one, which ONNX Runtime uses too."""
        context = ctypes.c_void_p()
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self._device())
        return context

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    def _device(self) -> ctypes.c_int:
        device = ctypes.c_int()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", ctypes.byref(device), 0)
        return device

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise OSError(status, f"{function} gave error {status}")


def wheels() -> dict[str, str]:
    found = {}
    for name in _WHEELS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def missing_libraries() -> list[str]:
    """Load CUDA's libraries, from their wheels if those are installed, and name those that will not load."""
    with contextlib.redirect_stdout(io.StringIO()):  # It prints its complaints.
        onnxruntime.preload_dlls()
    missing = []
    for name in required_libraries(_WINDOWS):
        try:
            ctypes.CDLL(name, winmode=0)
        except OSError:
            missing.append(name)
    return missing


def required_libraries(windows: bool) -> list[str]:
    """Those that ONNX Runtime's provider imports, and cuDNN, which it loads for the encoders' convolutions."""
    major = _needed_major()
    versions = {"cudart": major, "cublas": major, "cublasLt": major, "cudnn": 9}
    if windows:
        return [f"{stem}64_{version}.dll" for stem, version in versions.items()]
    return [f"lib{stem}.so.{version}" for stem, version in (versions | {"curand": 10}).items()]


def inspect() -> Cuda:
    try:
        driver = Driver()
    except OSError:
        return Cuda(False, False, "no NVIDIA driver was found")
    try:
        name, version = driver.name(), driver.version()
    except OSError as error:
        if error.errno == _NO_DEVICE:
            return Cuda(False, False, "the NVIDIA driver sees no GPU")
        return Cuda(False, True, f"the NVIDIA driver does not start ({error.strerror}). Check it with `nvidia-smi`")
    problem = _problem(version)
    return Cuda(problem is None, True, problem or f"{name}, driver for CUDA {version // 1000}.{version % 1000 // 10}")


def _needed_major() -> int:
    return int((getattr(onnxruntime, "cuda_version", None) or "13").split(".")[0])


def _problem(driver_version: int) -> str | None:
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        if "onnxruntime-gpu" not in wheels():
            return "this ONNX Runtime has no CUDA; onnxruntime-gpu needs x86-64 Linux or Windows"
        return (
            "the onnxruntime package has overwritten onnxruntime-gpu. "
            "Run `uv sync --reinstall-package onnxruntime-gpu`, "
            "or `pip uninstall -y onnxruntime && pip install --force-reinstall onnxruntime-gpu`"
        )
    if driver_version // 1000 < (major := _needed_major()):
        return (
            f"the NVIDIA driver runs CUDA {driver_version // 1000}, and ONNX Runtime needs CUDA {major}. Update the "
            f"driver until `nvidia-smi` shows CUDA Version {major} or more"
        )
    if missing := missing_libraries():
        return (
            f"{', '.join(missing)} cannot be loaded. Run `uv sync --group cuda`, or `pip install 'gemma-server[cuda]'`"
        )
    b = Builder()
    x = b.input("x", FLOAT, [8, 8])
    b.output("y", b.op("Relu", b.op("MatMul", x, x)), FLOAT)
    try:
        Session("a trial run", b.finish(), "gpu").run({"x": np.ones((8, 8), np.float32)})
    except EngineError as error:
        return f"{str(error).rstrip('.')}. Check the GPU with `nvidia-smi`"
    return None
