"""A published ONNX graph: run as it is, or used as a store of named weights."""

from functools import cached_property
from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import DecodeError

from engine.cache_files import replace_damaged
from engine.errors import StartupError
from engine.runtime.devices.base import Target
from engine.runtime.graph import INT8_ACTIVATIONS, check_whole, weight_files
from engine.weights.matrix import Dense, Matrix, Quantized, Tensor

_ATTENTION_BIAS = 10
_GAINS = {"SimplifiedLayerNormalization": 1, "RMSNormalization": 1, "SkipSimplifiedLayerNormalization": 2}
"""Which of an RMS norm's inputs is its gain."""


class UnknownLayout(StartupError):
    """The export does not hold a weight where the tuned decoder looks for it."""


class Export:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._model = ir.load(path)
            damaged = not self._model.graph.outputs
        except DecodeError:
            damaged = True
        if damaged:
            raise StartupError(f"{path} is truncated or not an ONNX file. {replace_damaged(path)}")

    @property
    def weight_files(self) -> list[str]:
        return weight_files(self._model)

    @cached_property
    def files(self) -> list[Path]:
        """Raises StartupError if one is cut short."""
        return [self._path, *check_whole(self._model)]

    def model(self, target: Target, *, all_ones_mask: bool = False) -> ir.Model:
        """A copy of the graph itself."""
        model = ir.load(self._path)
        for node in model.graph.all_nodes():
            if node.op_type == "MatMulNBits":
                node.attributes["accuracy_level"] = ir.AttrInt64("accuracy_level", INT8_ACTIVATIONS * target.int8)
            # A GPU's kernel refuses an attention bias, or is slow with it. Under an all-ones mask it is all zeros.
            biased = node.op_type == "GroupQueryAttention" and len(node.inputs) > _ATTENTION_BIAS
            if biased and all_ones_mask and target.device.type == "gpu":
                node.replace_input_with(_ATTENTION_BIAS, None)
        return model

    def vector(self, name: str) -> Tensor:
        value = self._model.graph.initializers.get(name)
        if value is None or value.const_value is None:
            raise UnknownLayout(f"{self._path.name} has no tensor named {name}")
        return value.const_value

    def gain(self, name: str, scopes: tuple[str, ...]) -> Tensor:
        """The tensor of that name or, if there is none, the gain of the one RMS norm under any of the scopes."""
        if name in self._model.graph.initializers:
            return self.vector(name)
        nodes = (node for path, node in self._nodes.items() if path and path.startswith(scopes))
        gains = [node.inputs[_GAINS[node.op_type]] for node in nodes if node.op_type in _GAINS]
        if len(gains) != 1 or gains[0] is None or gains[0].const_value is None:
            raise UnknownLayout(f"{self._path.name} has no tensor named {name}, and no norm with a gain in {scopes[0]}")
        return gains[0].const_value

    def matrix(self, scope: str) -> Matrix:
        """The weight of the matmul in `scope`. Nodes have steady names; their initializers do not."""
        node = self._nodes.get(f"{scope}/MatMul_Quant") or self._nodes.get(f"{scope}/MatMul")
        if node is None:
            raise UnknownLayout(f"{self._path.name} has no matmul in {scope}")
        if node.op_type == "MatMul" and (weight := node.inputs[1]) and weight.const_value is not None:
            return Dense(weight.const_value)
        if any(node.inputs[4:]) or not (matrix := quantized(node, scope)):
            raise UnknownLayout(f"{node.name} in {self._path.name} is not a plain matmul with a stored weight")
        return matrix

    @cached_property
    def _nodes(self) -> dict[str | None, ir.Node]:
        return {node.name: node for node in self._model.graph}


def quantized(node: ir.Node, key: str) -> Quantized | None:
    """The weight of a MatMulNBits node, if its operands are stored and its inputs are not reordered."""
    given = [value for value in node.inputs[1:4] if value]
    stored = [value.const_value for value in given if value.const_value is not None]
    if node.op_type != "MatMulNBits" or len(stored) < len(given) or any(node.inputs[4:5]):
        return None
    inputs, outputs, block = (node.attributes[name].as_int() for name in ("K", "N", "block_size"))
    return Quantized.of(key, stored, inputs, outputs, node.attributes.get_int("bits", 4), block)
