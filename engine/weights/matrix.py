"""Weights as the builder takes them: tensors that lie in files, or that are made when they are stored."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

Tensor = ir.TensorProtocol
Operands = tuple[NDArray[np.uint8], NDArray[Any], NDArray[np.uint8] | None]
"""MatMulNBits' codes, scales and zero points, with a row for each output."""

PIECE = 4_000_000
"""Numbers that are converted at a time."""


class Derived(ir.LazyTensor):
    """Made piece by piece, and only if the cache folder lacks it. Tensors with one key have the same bytes."""

    def __init__(
        self, key: str, shape: Sequence[int], dtype: ir.DataType, pieces: Callable[[], Iterable[NDArray[Any]]]
    ) -> None:
        self.key, self._pieces = key, pieces
        super().__init__(
            lambda: ir.tensor(np.concatenate([*self.pieces()], None).reshape(shape)), dtype, ir.Shape(shape)
        )

    def pieces(self) -> Iterator[NDArray[Any]]:
        return (np.ascontiguousarray(piece, self.dtype.numpy()) for piece in self._pieces())


@dataclass(frozen=True)
class Dense:
    tensor: Tensor
    """[inputs, outputs]"""
    columns: range | None = None
    """The outputs that are wanted, if not all."""

    @property
    def dtype(self) -> ir.DataType:
        return self.tensor.dtype

    @property
    def outputs(self) -> int:
        return len(self.columns) if self.columns else self.tensor.shape.numpy()[1]

    def part(self, outputs: range) -> "Dense":
        return Dense(self.tensor, outputs)


@dataclass(frozen=True)
class Quantized:
    key: str
    inputs: int
    outputs: int
    bits: int
    block: int
    dtype: ir.DataType
    """That of the scales, and so of the activations."""
    read: Callable[[range], Operands] | None
    """Some outputs' operands. None if they are of a kind that only ONNX Runtime reads."""
    stored: tuple[Tensor, ...] = ()
    """The operands, if a file holds them already."""
    symmetric: bool = False
    """Whether `read` gives no zero points."""

    @classmethod
    def of(cls, key: str, stored: Sequence[Tensor], inputs: int, outputs: int, bits: int, block: int) -> "Quantized":
        def read(some: range) -> Operands:
            codes, scales, *zeros = (numbers(_rows(part, outputs, some)).reshape(len(some), -1) for part in stored)
            return codes, scales, zeros[0] if zeros else None

        plain = all(part.dtype == ir.DataType.UINT8 for part in stored[::2])  # Zero points may be floats.
        return cls(key, inputs, outputs, bits, block, stored[1].dtype, read if plain else None, tuple(stored))

    def part(self, outputs: range) -> "Quantized":
        """Some of the outputs, as a matrix of its own over the same bytes."""
        read = self.read
        return replace(
            self,
            key=f"{self.key}[{outputs.start}:{outputs.stop}]",
            outputs=len(outputs),
            read=read and (lambda some: read(outputs[some.start : some.stop])),
            stored=tuple(_rows(tensor, self.outputs, outputs) for tensor in self.stored),
        )

    def operands(self) -> Sequence[Tensor]:
        if self.stored or not (read := self.read):
            return self.stored
        blocks, byte = math.ceil(self.inputs / self.block), ir.DataType.UINT8
        rest: list[tuple[Any, ...]] = []  # The codes are stored first, and leave the other two here.

        def codes() -> Iterator[NDArray[Any]]:
            for some in row_ranges(self.outputs, self.inputs):
                piece = read(some)
                rest.append(piece[1:])
                yield piece[0]

        zeros = self.outputs, math.ceil(blocks * self.bits / 8)
        operands = (
            Derived(f"{self.key}:codes", (self.outputs, blocks, self.block * self.bits // 8), byte, codes),
            Derived(f"{self.key}:scales", (self.outputs, blocks), self.dtype, lambda: (both[0] for both in rest)),
            Derived(f"{self.key}:zeros", zeros, byte, lambda: (rest.pop(0)[1] for _ in range(len(rest)))),
        )
        return operands[:2] if self.symmetric else operands


Matrix = Dense | Quantized


class Weights(Protocol):
    """A model's tensors, by the names that they have in a Hugging Face checkpoint."""

    @property
    def dtype(self) -> ir.DataType:
        """That of the activations."""

    def vector(self, name: str) -> Tensor:
        """Any small tensor."""

    def matrix(self, name: str) -> Matrix:
        """The weight of a linear layer."""


def row_ranges(rows: int, width: int, multiple: int = 1) -> Iterator[range]:
    step = multiple * max(1, PIECE // width // multiple)
    return (range(start, min(start + step, rows)) for start in range(0, rows, step))


def numbers(tensor: Tensor) -> NDArray[Any]:
    """onnx_ir's own reader refuses the links of a hub cache."""
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor.numpy()
    path = Path(tensor.base_dir, tensor.location)
    return np.fromfile(path, tensor.dtype.numpy(), tensor.size, offset=tensor.offset or 0).reshape(tensor.shape.numpy())


def _rows(tensor: Tensor, outputs: int, some: range) -> Tensor:
    first, *rest = tensor.shape.numpy()
    each = first // outputs  # Over 1 if the tensor is stored flat.
    if not isinstance(tensor, ir.ExternalTensor):
        return ir.tensor(tensor.numpy()[some.start * each : some.stop * each])
    stride, shape = tensor.nbytes // outputs, ir.Shape([len(some) * each, *rest])
    place = tensor.location, (tensor.offset or 0) + some.start * stride, len(some) * stride
    return ir.ExternalTensor(*place, tensor.dtype, shape=shape, name="part", base_dir=tensor.base_dir)
