"""One ONNX file and its data files, named and split as in the published export."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import helper, numpy_helper

from benchmarks.standin.weights import BLOCK, Matrix

_CONTRIB_OPS = frozenset({"GatherBlockQuantized", "GroupQueryAttention", "MatMulNBits", "RotaryEmbedding"})
_INLINE_BYTES = 1024


@dataclass(frozen=True)
class Format:
    suffix: str
    bits: int | None
    real: type[np.float16] | type[np.float32]


FORMATS: Mapping[str, Format] = {
    "q4": Format("_q4", 4, np.float32),
    "q4f16": Format("_q4f16", 4, np.float16),
    "quantized": Format("_quantized", 8, np.float32),
    "fp16": Format("_fp16", None, np.float16),
    "fp32": Format("", None, np.float32),
}


def element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Writer:
    """Weights go to disk as they are added, so a model larger than memory can be written."""

    def __init__(self, folder: Path, component: str, precision: str, max_file_bytes: int) -> None:
        self.format = FORMATS[precision]
        self.path = folder / f"{component}{self.format.suffix}.onnx"
        self.data_files: list[Path] = []
        self._max_file_bytes = max_file_bytes
        self._graph = onnx.GraphProto(name="main_graph")
        self._literals: dict[str, str] = {}
        for stale in folder.glob(f"{self.path.name}_data*"):
            stale.unlink()

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, element_type(dtype), shape))
        return name

    def output(self, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> str:
        self._graph.output.append(helper.make_tensor_value_info(name, element_type(dtype), shape))
        return name

    def node(self, kind: str, *inputs: str, name: str = "", outputs: Sequence[str] = (), **attributes: Any) -> str:
        """Returns the first output. A node whose published name is unknown gets a number."""
        name = name or f"/model/{kind}_{len(self._graph.node)}"
        outputs = outputs or [f"{name}/output_0"]
        domain = "com.microsoft" if kind in _CONTRIB_OPS else ""
        self._graph.node.append(helper.make_node(kind, inputs, outputs, name, domain=domain, **attributes))
        return outputs[0]

    def literal(self, value: float | list[int]) -> str:
        """An int or a list as int64, a float as the graph's float type."""
        key = repr(value)
        if key not in self._literals:
            array = np.array(value, np.float32 if isinstance(value, float) else np.int64)
            self._literals[key] = self.weight(f"/model/constants/{len(self._literals)}", array)
        return self._literals[key]

    def weight(self, name: str, array: NDArray[Any]) -> str:
        if array.dtype.kind == "f":
            array = array.astype(self.format.real, copy=False)
        if array.nbytes < _INLINE_BYTES:
            self._graph.initializer.append(numpy_helper.from_array(array, name))
            return name
        tensor = self._graph.initializer.add(name=name, dims=array.shape, data_type=element_type(array.dtype))
        tensor.data_location = onnx.TensorProto.EXTERNAL
        path = self._file_with_room(array.nbytes)
        with path.open("ab") as file:
            for key, value in (("location", path.name), ("offset", file.tell()), ("length", array.nbytes)):
                tensor.external_data.add(key=key, value=str(value))
            file.write(np.ascontiguousarray(array).data)
        return name

    def _file_with_room(self, size: int) -> Path:
        """A tensor is never split: one that is larger than the limit gets a file to itself."""
        if not self.data_files or self.data_files[-1].stat().st_size + size > self._max_file_bytes:
            number = f"_{len(self.data_files)}" if self.data_files else ""
            self.data_files.append(self.path.with_name(f"{self.path.name}_data{number}"))
        return self.data_files[-1]

    def project(self, scope: str, x: str, matrix: Matrix) -> str:
        """x @ matrix.T. The export is read by these nodes' names, so the tensors' own names say nothing."""
        stem, bits = f"weight_{len(self._graph.initializer)}", self.format.bits
        if bits is None:
            return self.node("MatMul", x, self.weight(stem, matrix.dense(self.format.real).T), name=f"{scope}/MatMul")
        operands = [self.weight(f"{stem}.{n}", part) for n, part in enumerate(matrix.quantized(bits))]
        rows, blocks = matrix.scales.shape
        sizes: dict[str, Any] = {"N": rows, "K": blocks * BLOCK, "bits": bits, "block_size": BLOCK}
        return self.node("MatMulNBits", x, *operands, name=f"{scope}/MatMul_Quant", **sizes)

    def look_up(self, ids: str, table: Matrix) -> str:
        stem, bits = f"table_{len(self._graph.initializer)}", self.format.bits
        if bits is None:
            return self.node("Gather", self.weight(stem, table.dense(self.format.real)), ids)
        codes, scales, zeros = table.quantized(bits)
        return self.node(
            "GatherBlockQuantized",
            self.weight(f"{stem}.codes", codes.reshape(len(codes), -1)),
            ids,
            self.weight(f"{stem}.scales", scales),
            self.weight(f"{stem}.zeros", zeros),
            bits=bits,
            block_size=BLOCK,
            gather_axis=0,
            quantize_axis=1,
        )

    def reshape(self, x: str, *shape: int) -> str:
        return self.node("Reshape", x, self.literal(list(shape)))

    def scale(self, x: str, factor: float) -> str:
        return self.node("Mul", x, self.literal(float(factor)))

    def cast(self, x: str, dtype: DTypeLike, outputs: Sequence[str] = ()) -> str:
        return self.node("Cast", x, to=element_type(dtype), outputs=outputs)

    def save(self) -> None:
        opsets = [helper.make_opsetid(domain, version) for domain, version in (("", 21), ("com.microsoft", 1))]
        model = helper.make_model(self._graph, ir_version=10, opset_imports=opsets)
        self.path.write_bytes(model.SerializeToString())
