"""NVIDIA's driver, called directly."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from functools import cached_property

WINDOWS = sys.platform == "win32"
NO_MEMORY = 2
NO_DEVICE = 100


class Driver:
    """The few calls to NVIDIA's driver that we need, for the first visible GPU. Each raises OSError."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL("nvcuda.dll" if WINDOWS else "libcuda.so.1")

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
