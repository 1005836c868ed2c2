"""A published ONNX graph: run as it is, or used as a store of named weights."""

from functools import cached_property
from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import DecodeError

from engine.errors import StartupError
from engine.layers.builder import INT8_ACTIVATIONS
from engine.runtime.graph import Graph, Target, weight_files
from engine.weights.matrix import Dense, Matrix, Quantized, Tensor

_ATTENTION_BIAS = 10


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
            raise StartupError(
                f"{path} is truncated or not an ONNX file. Delete {path.resolve()} and download it again."
            )

    @property
    def weight_files(self) -> list[str]:
        return weight_files(self._model)

    @property
    def files(self) -> list[Path]:
        return [self._path, *(self._path.parent / name for name in self.weight_files)]

    def graph(self, target: Target, *, all_ones_mask: bool = False) -> Graph:
        """The graph itself."""
        model = ir.load(self._path)  # Afresh, since it is changed here.
        for node in model.graph.all_nodes():
            if node.op_type == "MatMulNBits":
                level = INT8_ACTIVATIONS if target.int8 else 0
                node.attributes["accuracy_level"] = ir.AttrInt64("accuracy_level", level)
            # CUDA refuses an attention bias, or takes a slow path for it. Under an all-ones mask it is all zeros.
            biased = node.op_type == "GroupQueryAttention" and len(node.inputs) > _ATTENTION_BIAS
            if biased and all_ones_mask and target.device == "gpu":
                node.replace_input_with(_ATTENTION_BIAS, None)
        return Graph.of(model)

    def vector(self, name: str) -> Tensor:
        value = self._model.graph.initializers.get(name)
        if value is None or value.const_value is None:
            raise UnknownLayout(f"{self._path.name} has no tensor named {name}")
        return value.const_value

    def matrix(self, scope: str) -> Matrix:
        """The weight of the product in `scope`. Nodes have steady names; their initializers do not."""
        node = self._nodes.get(f"{scope}/MatMul_Quant") or self._nodes.get(f"{scope}/MatMul")
        if node is None:
            raise UnknownLayout(f"{self._path.name} has no matrix product in {scope}")
        operands = [value.const_value if value is not None else None for value in node.inputs[1:]]
        codes, scales, zeros = [*operands, None, None][:3]
        if node.op_type == "MatMul" and codes is not None:
            return Dense(codes)
        extras = any(value is not None for value in node.inputs[4:])
        if node.op_type != "MatMulNBits" or codes is None or scales is None or extras:
            raise UnknownLayout(f"{node.name} in {self._path.name} is not a plain product with a stored weight")
        inputs, outputs, block = (node.attributes[key].as_int() for key in ("K", "N", "block_size"))
        return Quantized(codes, scales, zeros, inputs, outputs, node.attributes.get_int("bits", 4), block)

    @cached_property
    def _nodes(self) -> dict[str | None, ir.Node]:
        return {node.name: node for node in self._model.graph}
