"""A small vocabulary for writing ONNX graphs."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from engine.kernels import DOMAIN, Kernels
from engine.layers.chain import chain_kernels
from engine.runtime.graph import Graph
from engine.weights.matrix import Tensor

Value = ir.Value
MICROSOFT = "com.microsoft"
FLOAT, FLOAT16, INT32, INT64 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT32, ir.DataType.INT64


class Builder:
    def __init__(
        self, dtype: ir.DataType = FLOAT, kernels: Kernels | None = None, model: ir.Model | None = None
    ) -> None:
        """It adds to `model`, if one is given."""
        self.dtype, self.kernels = dtype, kernels
        """The type of the activations, and our kernels if the graph may use them."""
        imports = {"": 21, MICROSOFT: 1}
        self.model = model or ir.Model(ir.Graph([], [], nodes=[], opset_imports=imports, name="main"), ir_version=10)
        self._graph = self.model.graph
        self._inputs: dict[str, Value] = {}
        self._constants: dict[str, Value] = {}

    def input(self, name: str, dtype: ir.DataType, shape: Sequence[int | str]) -> Value:
        """The same value each time that the name is asked for."""
        if name not in self._inputs:
            self._inputs[name] = ir.val(name, dtype, shape)
            self._graph.inputs.append(self._inputs[name])
        return self._inputs[name]

    def output(self, name: str, value: Value, dtype: ir.DataType) -> None:
        value.name, value.dtype = name, dtype
        self._graph.outputs.append(value)

    def node(self, kind: str, *inputs: Value | None, outputs: int, domain: str = "", **attributes: Any) -> list[Value]:
        return list(ir.node(kind, inputs, attributes, domain=domain, num_outputs=outputs, graph=self._graph).outputs)

    def op(self, kind: str, *inputs: Value | None, domain: str = "", **attributes: Any) -> Value:
        return self.node(kind, *inputs, outputs=1, domain=domain, **attributes)[0]

    def kernel(self, kind: str, *inputs: Value | None, outputs: int = 1, **attributes: Any) -> list[Value]:
        """One of our operators. Its file in engine/kernels/ describes it."""
        assert self.kernels
        self._graph.opset_imports[DOMAIN], scratch = 1, kind not in ("Lookup", "Norm", "Select", "Shortlist")
        attributes |= {"domain": DOMAIN, "variant": self.kernels.variant}
        return self.node(kind, *inputs, outputs=scratch + outputs, **attributes)[scratch:]

    def weight(self, tensor: Tensor) -> Value:
        # A value renames its tensor, and one tensor may serve several values.
        value = ir.val(f"added_weight_{len(self._graph.initializers)}", const_value=copy.copy(tensor))
        self._graph.register_initializer(value)
        return value

    def constant(self, value: float | Sequence[float], dtype: ir.DataType | None = None) -> Value:
        """By default floats take the activations' type, and integers are int64."""
        array = np.array(value)
        dtype = dtype or (self.dtype if array.dtype.kind == "f" else INT64)
        if (key := f"{value!r} {dtype}") not in self._constants:
            self._constants[key] = self.weight(ir.tensor(array.astype(dtype.numpy())))
        return self._constants[key]

    def cast(self, x: Value, source: ir.DataType, to: ir.DataType) -> Value:
        return x if source == to else self.op("Cast", x, to=to.value)

    def reshape(self, x: Value, *shape: int) -> Value:
        """0 keeps a dimension and -1 takes the rest."""
        return self.op("Reshape", x, self.constant(shape))

    def slice(self, x: Value, part: range, axis: int) -> Value:
        return self.op("Slice", x, *(self.constant([number]) for number in (part.start, part.stop, axis)))

    def transposed(self, x: Value) -> Value:
        """The last two of four dimensions."""
        return self.op("Transpose", x, perm=[0, 1, 3, 2])

    def add(self, a: Value, b: Value) -> Value:
        return self.op("Add", a, b)

    def mul(self, a: Value, b: Value | float) -> Value:
        return self.op("Mul", a, b if isinstance(b, Value) else self.constant(float(b)))

    def finish(self) -> Graph:
        """For a graph whose weights all exist already. A Store finishes the others."""
        chain_kernels(self._graph)
        return Graph.of(self.model)
