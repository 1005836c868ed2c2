"""A checkpoint's tensors in the layout and precision that a graph needs."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from engine.runtime.devices.base import Target
from engine.weights.checkpoint import Checkpoint
from engine.weights.matrix import Dense, Derived, Matrix, Operands, Quantized, Tensor, row_ranges
from engine.weights.quantize import BLOCK, quantize, quantize_symmetric

PRECISIONS: dict[str, tuple[ir.DataType, int | None]] = {
    "fp32": (ir.DataType.FLOAT, None),
    "fp16": (ir.DataType.FLOAT16, None),
    "bf16": (ir.DataType.BFLOAT16, None),
    "quantized": (ir.DataType.FLOAT, 8),
    "q8f16": (ir.DataType.FLOAT16, 8),
    "q4": (ir.DataType.FLOAT, 4),
    "q4f16": (ir.DataType.FLOAT16, 4),
}
"""The type of the activations, and the bits of a quantized weight."""
Change = Callable[[NDArray[Any]], NDArray[Any]]
"""Rearranges a whole tensor."""


class Converted:
    """Nothing is read until a Store asks for it."""

    def __init__(self, checkpoint: Checkpoint, precision: str, symmetric: bool = False) -> None:
        self.checkpoint = checkpoint
        self._symmetric = symmetric
        self.dtype, self._bits = PRECISIONS[precision]

    @classmethod
    def for_encoder(cls, checkpoint: Checkpoint, target: Target) -> "Converted":
        """An encoder is bound by arithmetic, so at `quantized` it gets the weights that our kernels multiply fastest.

        AVX2 multiplies 7-bit weights as fast as 4-bit ones. The other variants gain a tenth without zero points.
        """
        if target.precision != "quantized" or not target.kernels:
            return cls(checkpoint, target.precision)
        if target.kernels.variant != "avx2":
            return cls(checkpoint, target.precision, symmetric=True)
        weights = cls(checkpoint, target.precision)
        weights._bits = 7
        return weights

    def vector(self, name: str) -> Tensor:
        return Derived(name, self.checkpoint.shape(name), ir.DataType.FLOAT, lambda: [self.checkpoint.read(name)])

    def table(self, name: str) -> Tensor:
        """A lookup table, in the checkpoint's own type."""
        shape, dtype = self.checkpoint.shape(name), ir.DataType.from_numpy(self.checkpoint.read(name, range(1)).dtype)
        return Derived(name, shape, dtype, lambda: (self.checkpoint.read(name, some) for some in row_ranges(*shape)))

    def dense(self, name: str, change: Change | None = None) -> Dense:
        """A weight that is never quantized. All its dimensions but the first count as inputs."""
        outputs, *rest = self.checkpoint.shape(name)
        inputs = math.prod(rest)

        def transposed() -> Iterator[NDArray[Any]]:
            whole = (change or np.asarray)(self.checkpoint.read(name)).reshape(outputs, inputs)
            return (whole[:, some.start : some.stop].T for some in row_ranges(inputs, outputs))

        return Dense(Derived(f"{name}:dense", (inputs, outputs), self.dtype, transposed))

    def matrix(self, name: str, change: Change | None = None) -> Matrix:
        if (bits := self._bits) is None:
            return self.dense(name, change)

        def read(some: range) -> Operands:
            read = self.checkpoint.read
            rows = (change(read(name))[some.start : some.stop] if change else read(name, some)).astype(np.float32)
            return (*quantize_symmetric(rows, bits), None) if self._symmetric else quantize(rows, bits)

        outputs, inputs = self.checkpoint.shape(name)
        key = f"{name}:symmetric" if self._symmetric else name
        return Quantized(key, inputs, outputs, bits, BLOCK, self.dtype, read, symmetric=self._symmetric)
