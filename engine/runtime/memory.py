"""Raw memory on the decoder's device."""

import contextlib
import ctypes
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from engine.config import Device
from engine.runtime import cuda
from engine.runtime.session import DeviceLost, out_of_memory, translated

_CACHE = "the KV cache"
_ALIGNMENT = 64


@dataclass(frozen=True)
class Allocation:
    address: int
    owner: object = None
    """The memory lives as long as the allocation does."""


class Memory(Protocol):
    def allocate(self, size: int) -> Allocation: ...

    def move(self, to: int, source: int, size: int) -> None:
        """The two ranges must not overlap. Either may be on the host."""


class HostMemory:
    def allocate(self, size: int) -> Allocation:
        with translated(_CACHE):
            array = np.empty(size + _ALIGNMENT, np.uint8)  # The system lends a page only once it is written.
        return Allocation(array.ctypes.data + -array.ctypes.data % _ALIGNMENT, array)

    def move(self, to: int, source: int, size: int) -> None:
        ctypes.memmove(to, source, size)


class DeviceMemory:
    """From the driver. ONNX Runtime's arena doubles and gives nothing back, so it would outgrow the budget."""

    def __init__(self) -> None:
        self._driver = cuda.Driver()

    def allocate(self, size: int) -> Allocation:
        with _translated():
            allocation = Allocation(self._driver.allocate(max(size, 1)))
        weakref.finalize(allocation, self._free, allocation.address).atexit = False
        return allocation

    def move(self, to: int, source: int, size: int) -> None:
        with _translated():
            self._driver.copy(to, source, size)

    def _free(self, address: int) -> None:
        with contextlib.suppress(OSError):  # The device is lost, and its memory with it.
            self._driver.free(address)


def memory_on(device: Device) -> Memory:
    return HostMemory() if device == "cpu" else DeviceMemory()


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == cuda.NO_MEMORY:
            raise out_of_memory(_CACHE) from error
        raise DeviceLost(f"The NVIDIA driver failed: {error.strerror}.") from error
