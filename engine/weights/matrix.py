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
class Quantized:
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

    def part(self, outputs: range) -> "Quantized":
        """Some of the outputs, as a matrix of its own over the same bytes."""

        def cut(tensor: Tensor) -> Tensor:
            first, *rest = tensor.shape.numpy()
            each = first // self.outputs  # Over 1 if the tensor is stored flat.
            if not isinstance(tensor, ir.ExternalTensor):
                return ir.tensor(tensor.numpy()[outputs.start * each : outputs.stop * each])
            stride, shape = tensor.nbytes // self.outputs, ir.Shape([len(outputs) * each, *rest])
            place = tensor.location, (tensor.offset or 0) + outputs.start * stride, len(outputs) * stride
            return ir.ExternalTensor(*place, tensor.dtype, shape=shape, name="part", base_dir=tensor.base_dir)

        zeros = None if self.zeros is None else cut(self.zeros)
        return replace(self, codes=cut(self.codes), scales=cut(self.scales), zeros=zeros, outputs=len(outputs))


Matrix = Dense | Quantized


def values(tensor: Tensor) -> NDArray[np.float32]:
    """A small tensor's numbers. onnx_ir's own reader refuses the links of a hub cache."""
    if not isinstance(tensor, ir.ExternalTensor):
        return np.asarray(tensor.numpy(), np.float32)
    path = Path(tensor.base_dir, tensor.location)
    flat = np.fromfile(path, tensor.dtype.numpy(), tensor.size, offset=tensor.offset or 0)
    return flat.astype(np.float32).reshape(tensor.shape.numpy())
