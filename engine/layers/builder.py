"""A small vocabulary for writing ONNX graphs."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from engine.runtime.graph import Graph
from engine.weights.matrix import Dense, Matrix, Quantized, Tensor

Value = ir.Value
MICROSOFT = "com.microsoft"
BOOL, FLOAT, INT32, INT64 = ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64
INT8_ACTIVATIONS = 4
"""MatMulNBits' `accuracy_level` that rounds its input to int8, block by block."""


class Builder:
    def __init__(self, dtype: ir.DataType = FLOAT, int8: bool = False) -> None:
        self.dtype = dtype
        """The type of the activations."""
        self._int8 = int8
        self._graph = ir.Graph([], [], nodes=[], opset_imports={"": 21, MICROSOFT: 1}, name="main")
        self._constants: dict[str, Value] = {}

    def input(self, name: str, dtype: ir.DataType, shape: Sequence[int | str]) -> Value:
        value = ir.val(name, dtype, shape)
        self._graph.inputs.append(value)
        return value

    def output(self, name: str, value: Value, dtype: ir.DataType) -> None:
        value.name, value.dtype = name, dtype
        self._graph.outputs.append(value)

    def node(self, kind: str, *inputs: Value | None, outputs: int, domain: str = "", **attributes: Any) -> list[Value]:
        return list(ir.node(kind, inputs, attributes, domain=domain, num_outputs=outputs, graph=self._graph).outputs)

    def op(self, kind: str, *inputs: Value | None, domain: str = "", **attributes: Any) -> Value:
        return self.node(kind, *inputs, outputs=1, domain=domain, **attributes)[0]

    def weight(self, tensor: Tensor) -> Value:
        # A value renames its tensor, and one tensor may serve several values.
        value = ir.val(f"weight_{len(self._graph.initializers)}", const_value=copy.copy(tensor))
        self._graph.register_initializer(value)
        return value

    def constant(self, value: float | Sequence[float]) -> Value:
        """Floats take the activations' type, and integers are int64."""
        if (key := repr(value)) not in self._constants:
            array = np.array(value)
            dtype = self.dtype if array.dtype.kind == "f" else INT64
            self._constants[key] = self.weight(ir.tensor(array.astype(dtype.numpy())))
        return self._constants[key]

    def cast(self, x: Value, source: ir.DataType, to: ir.DataType) -> Value:
        return x if source == to else self.op("Cast", x, to=to.value)

    def reshape(self, x: Value, *shape: int) -> Value:
        """0 keeps a dimension and -1 takes the rest."""
        return self.op("Reshape", x, self.constant(shape))

    def add(self, a: Value, b: Value) -> Value:
        return self.op("Add", a, b)

    def mul(self, a: Value, b: Value | float) -> Value:
        return self.op("Mul", a, b if isinstance(b, Value) else self.constant(float(b)))

    def gelu(self, x: Value) -> Value:
        """The tanh approximation."""
        return self.op("FastGelu", x, domain=MICROSOFT)

    def silu(self, x: Value) -> Value:
        return self.op("QuickGelu", x, domain=MICROSOFT, alpha=1.0)

    def rms_norm(self, x: Value, gain: Value, epsilon: float) -> Value:
        # One fused node that sums in float32: Gemma's activations overflow fp16 when squared.
        return self.op("SimplifiedLayerNormalization", x, gain, axis=-1, epsilon=float(epsilon), stash_type=1)

    def linear(self, x: Value, matrix: Matrix) -> Value:
        if isinstance(matrix, Dense):
            return self.op("MatMul", x, self.weight(matrix.tensor))
        operands = [self.weight(part) for part in (matrix.codes, matrix.scales, matrix.zeros) if part is not None]
        return self.op(
            "MatMulNBits",
            x,
            *operands,
            domain=MICROSOFT,
            K=matrix.inputs,
            N=matrix.outputs,
            bits=matrix.bits,
            block_size=matrix.block,
            accuracy_level=INT8_ACTIVATIONS if self._int8 else 0,
        )

    def linear_part(self, x: Value, matrix: Matrix, outputs: range) -> Value:
        """Some of a product's outputs. Where the layout allows, the others are not computed."""
        if isinstance(matrix, Quantized):
            return self.linear(x, matrix.part(outputs))
        bounds = (self.constant([number]) for number in (outputs.start, outputs.stop, -1))
        return self.op("Slice", self.linear(x, matrix), *bounds)

    def linear_halves(self, x: Value, matrix: Matrix) -> list[Value]:
        """Both halves of a fused product, without the copy that Split makes where the layout allows."""
        if isinstance(matrix, Quantized):
            half = matrix.outputs // 2
            return [self.linear_part(x, matrix, range(start, start + half)) for start in (0, half)]
        return self.node("Split", self.linear(x, matrix), outputs=2, axis=-1, num_outputs=2)

    def choose(self, condition: Value, then: "Branch", otherwise: "Branch") -> Value:
        """Run one of two branches. Each is written with a builder of its own, and may read this graph's values."""
        graphs = {}
        for key, write in (("then_branch", then), ("else_branch", otherwise)):
            inner = Builder(self.dtype, self._int8)
            graph = graphs[key] = inner._graph
            graph.outputs.append(write(inner))
            for value in [*graph.initializers.values(), *(value for node in graph for value in node.outputs)]:
                value.name = f"{key}_{len(self._graph)}.{value.name}"  # No name may hide one of the outer graph.
        return self.op("If", condition, domain="", **graphs)

    @property
    def length(self) -> int:
        """The number of nodes so far."""
        return len(self._graph)

    def only_if(self, condition: Value, start: int, result: Value, otherwise: Tensor) -> Value:
        """Have the nodes from number `start` on, which make `result` and nothing else, run only on a condition."""
        nodes = list(self._graph)[start:]
        self._graph.remove(nodes)
        # ONNX Runtime loads a branch's weights much sooner if the branch itself holds them.
        inside = set(nodes)
        weights = [value for value in self._graph.initializers.values() if inside.issuperset(value.consumers())]
        for value in weights:
            del self._graph.initializers[str(value.name)]
        then = ir.Graph([], [result], nodes=nodes, initializers=weights, name="then")
        skip = ir.node("Constant", [], {"value": otherwise}, outputs=[ir.val("skipped")])
        return self.op(
            "If", condition, then_branch=then, else_branch=ir.Graph([], skip.outputs, nodes=[skip], name="else")
        )

    def finish(self) -> Graph:
        return Graph.of(ir.Model(self._graph, ir_version=10))


Branch = Callable[[Builder], Value]
