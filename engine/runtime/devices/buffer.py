"""A tensor in a device's memory, outside ONNX Runtime's arenas."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import onnx_ir as ir
from numpy.typing import NDArray

from engine.runtime import host

Shape = tuple[int, ...]


def size_in_bytes(shape: Shape, dtype: ir.DataType) -> int:
    return math.prod(shape) * int(dtype.itemsize)


class Buffer(Protocol):
    """What the KV cache and a session's binding need. A back end with opaque handles can provide it too."""

    def bind_input(self, binding: Any, name: str) -> None: ...

    def bind_output(self, binding: Any, name: str) -> None: ...

    def copy_rows(self, destination: int, source: int, count: int) -> None:
        """Along the first dimension."""

    def discard_rows(self, rows: range) -> None:
        """They hold nothing, so their memory may go back to the system."""


@dataclass(frozen=True)
class RawBuffer:
    """A Buffer at an address, as on the CPU and in CUDA."""

    memory: str
    """ONNX Runtime's name for the kind of memory."""
    address: int
    shape: Shape
    dtype: ir.DataType
    copy: Callable[[int, int, int], object]
    """Takes the destination, the source and the size. Either may be on the host, and they must not overlap."""
    owner: object
    """The memory is freed when no buffer refers to this any more."""

    def view(self, offset: int, shape: Shape, dtype: ir.DataType) -> "RawBuffer":
        """`offset` is in bytes."""
        return replace(self, address=self.address + offset, shape=shape, dtype=dtype)

    def bind_input(self, binding: Any, name: str) -> None:
        binding.bind_input(name, self.memory, 0, self.dtype.value, self.shape, self.address)

    def bind_output(self, binding: Any, name: str) -> None:
        binding.bind_output(name, self.memory, 0, self.dtype.value, self.shape, self.address)

    def copy_rows(self, destination: int, source: int, count: int) -> None:
        row = size_in_bytes(self.shape[1:], self.dtype)
        self.copy(self.address + destination * row, self.address + source * row, count * row)

    def discard_rows(self, rows: range) -> None:
        if self.memory == "cpu":
            row = size_in_bytes(self.shape[1:], self.dtype)
            host.discard_pages(self.address + rows.start * row, len(rows) * row)

    def write(self, array: NDArray[Any]) -> None:
        """Copy a contiguous array to the buffer's start."""
        self.copy(self.address, array.ctypes.data, array.nbytes)

    def read(self, array: NDArray[Any]) -> None:
        """Fill a contiguous array from the buffer's start."""
        self.copy(array.ctypes.data, self.address, array.nbytes)
