"""Weights as the builder takes them: tensors that point into files."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

Tensor = ir.TensorProtocol


@dataclass(frozen=True)
class Dense:
    tensor: Tensor
    """[inputs, outputs]"""

    @property
    def dtype(self) -> ir.DataType:
        return self.tensor.dtype


@dataclass(frozen=True)
class Quantised:
    """The operands of MatMulNBits. All three tensors are laid out output by output."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    inputs: int
    outputs: int
    bits: int
    block: int

    @property
    def dtype(self) -> ir.DataType:
        return self.scales.dtype

    def half(self, index: int) -> "Quantised":
        """The first or second half of the outputs, as a matrix of its own over the same bytes."""
        codes, scales = _half(self.codes, index), _half(self.scales, index)
        zeros = None if self.zeros is None else _half(self.zeros, index)
        return replace(self, codes=codes, scales=scales, zeros=zeros, outputs=self.outputs // 2)


Matrix = Dense | Quantised


def _half(tensor: Tensor, index: int) -> Tensor:
    first, *rest = tensor.shape.numpy()
    if not isinstance(tensor, ir.ExternalTensor):
        return ir.tensor(np.split(tensor.numpy(), 2)[index])
    length, shape = tensor.nbytes // 2, ir.Shape([first // 2, *rest])
    offset = (tensor.offset or 0) + index * length
    return ir.ExternalTensor(
        tensor.location, offset, length, tensor.dtype, shape=shape, name="half", base_dir=tensor.base_dir
    )


def values(tensor: Tensor) -> NDArray[np.float32]:
    """A small tensor's numbers. onnx_ir's own reader refuses the links of a hub cache."""
    if not isinstance(tensor, ir.ExternalTensor):
        return np.asarray(tensor.numpy(), np.float32)
    path = Path(tensor.base_dir, tensor.location)
    flat = np.fromfile(path, tensor.dtype.numpy(), tensor.size, offset=tensor.offset or 0)
    return flat.astype(np.float32).reshape(tensor.shape.numpy())
