"""Raw memory on the decoder's device."""

import contextlib
import ctypes
import weakref
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import onnx_ir as ir

from engine.config import Device
from engine.layers.builder import Builder
from engine.runtime import cuda
from engine.runtime.session import DeviceLost, Session, out_of_memory, translated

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
        """The two ranges must not overlap."""


class HostMemory:
    def allocate(self, size: int) -> Allocation:
        with translated(_CACHE):
            array = np.empty(size + _ALIGNMENT, np.uint8)  # The system lends a page only once it is written.
        return Allocation(array.ctypes.data + -array.ctypes.data % _ALIGNMENT, array)

    def move(self, to: int, source: int, size: int) -> None:
        ctypes.memmove(to, source, size)


class DeviceMemory:
    """Python cannot slice a device value, so bytes are moved by an Identity graph whose ends are bound by address.

    Memory comes from the driver. ONNX Runtime would take it from an arena that doubles and never gives anything back,
    and so would outgrow the budget and starve the sessions.
    """

    def __init__(self, device: Device) -> None:
        self._driver = cuda.Driver()
        b = Builder()
        b.output("to", b.op("Identity", b.input("source", ir.DataType.UINT8, ["size"])), ir.DataType.UINT8)
        self._session = Session(_CACHE, b.finish(), device)
        self._binding = self._session.binding()

    def allocate(self, size: int) -> Allocation:
        try:
            allocation = Allocation(self._driver.allocate(max(size, 1)))
        except OSError as error:
            if error.errno == cuda.NO_MEMORY:
                raise out_of_memory(_CACHE) from error
            raise DeviceLost(f"The NVIDIA driver failed in {_CACHE}: {error.strerror}.") from error
        weakref.finalize(allocation, self._free, allocation.address).atexit = False
        return allocation

    def move(self, to: int, source: int, size: int) -> None:
        if size:
            self._binding.input_at("source", source, (size,))
            self._binding.output_at("to", to, (size,))
            self._session.run_bound(self._binding)

    def _free(self, address: int) -> None:
        with contextlib.suppress(OSError):  # The device is lost, and its memory with it.
            self._driver.free(address)


def memory_on(device: Device) -> Memory:
    return HostMemory() if device == "cpu" else DeviceMemory(device)
