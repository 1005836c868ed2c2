"""Raw memory on the decoder's device, and the budget that the caches draw on."""

import contextlib
import ctypes
import weakref
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import onnx_ir as ir
import onnxruntime

from engine.config import Device
from engine.layers.builder import Builder
from engine.runtime import cuda
from engine.runtime.session import DeviceLost, Session, out_of_memory, translated

_CACHE = "the attention cache"
_ZEROS = 4 << 20


@dataclass
class Budget:
    total: int
    used: int = 0

    def allows(self, size: int) -> bool:
        return self.used + size <= self.total


@dataclass(frozen=True)
class Block:
    address: int
    owner: object = None
    """The memory lives as long as the block does."""


class Memory(Protocol):
    def allocate(self, size: int, *, zeroed: bool) -> Block: ...

    def move(self, to: int, source: int, size: int) -> None:
        """The two ranges must not overlap."""

    def zero(self, address: int, size: int) -> None: ...


class HostMemory:
    def allocate(self, size: int, *, zeroed: bool) -> Block:
        with translated(_CACHE):
            array = (np.zeros if zeroed else np.empty)(max(size, 1), np.uint8)
        return Block(array.ctypes.data, array)

    def move(self, to: int, source: int, size: int) -> None:
        ctypes.memmove(to, source, size)

    def zero(self, address: int, size: int) -> None:
        ctypes.memset(address, 0, size)


class DeviceMemory:
    """Python cannot slice a device value, so bytes are moved by an Identity graph whose ends are bound by address.

    Blocks come from the driver. ONNX Runtime would take them from an arena that doubles and never gives anything back,
    and so would outgrow the budget and starve the sessions.
    """

    def __init__(self, device: Device) -> None:
        self._driver = cuda.Driver()
        b = Builder()
        b.output("to", b.op("Identity", b.input("source", ir.DataType.UINT8, ["size"])), ir.DataType.UINT8)
        self._session = Session(_CACHE, b.finish(), device)
        self._binding = self._session.binding()
        with translated(_CACHE):
            place = self._session.backend.memory
            self._zeros = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(_ZEROS, np.uint8), place, 0)

    def allocate(self, size: int, *, zeroed: bool) -> Block:
        try:
            block = Block(self._driver.allocate(max(size, 1)))
        except OSError as error:
            if error.errno == cuda.NO_MEMORY:
                raise out_of_memory(_CACHE) from error
            raise DeviceLost(f"The NVIDIA driver failed in {_CACHE}: {error.strerror}.") from error
        weakref.finalize(block, self._free, block.address).atexit = False
        if zeroed:
            self.zero(block.address, size)
        return block

    def move(self, to: int, source: int, size: int) -> None:
        if size:
            self._binding.input_at("source", source, (size,))
            self._binding.output_at("to", to, (size,))
            self._session.run_bound(self._binding)

    def zero(self, address: int, size: int) -> None:
        done = min(size, _ZEROS)
        self.move(address, self._zeros.data_ptr(), done)
        while done < size:  # Each move doubles the zeroed part.
            self.move(address + done, address, min(done, size - done))
            done *= 2

    def _free(self, address: int) -> None:
        with contextlib.suppress(OSError):  # The device is lost, and its memory with it.
            self._driver.free(address)


def memory_on(device: Device) -> Memory:
    return HostMemory() if device == "cpu" else DeviceMemory(device)
