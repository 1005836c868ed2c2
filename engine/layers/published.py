"""Changes to a published graph: our kernels for its matmuls, and the paged KV cache for its past."""

import onnx_ir as ir

from engine.errors import StartupError
from engine.kernels import Kernels
from engine.kv_cache.config import CacheTensor
from engine.layers.attention.backend import BLOCK_SIZE
from engine.layers.attention.standard import scatter
from engine.layers.builder import FLOAT, INT64, Builder
from engine.weights.export import quantized
from engine.weights.packing import packed

_PAST = "past_key_values."
_BIAS = 5


def swap_matmuls(model: ir.Model, kernels: Kernels) -> None:
    """Give our kernels every quantized matmul that they take."""
    b, graph = Builder(FLOAT, kernels, model), model.graph
    for number, node in enumerate(list(graph)):
        if not (matrix := quantized(node, f"node {number}")) or not (tiles := packed(matrix)):
            continue
        operands = node.inputs[0], node.inputs[_BIAS] if len(node.inputs) > _BIAS else None
        x, bias = (value and b.cast(value, matrix.dtype, FLOAT) for value in operands)
        (y,) = b.kernel("Linear", x, None, None, None, b.weight(tiles), bias, bits=matrix.bits, widths=[matrix.outputs])
        y, (old,) = b.cast(y, FLOAT, matrix.dtype), node.outputs
        y.type, y.shape = old.type, old.shape
        old.replace_all_uses_with(y, replace_graph_outputs=True)
        graph.remove(node, safe=True)
        y.name = old.name
    for name, value in list(graph.initializers.items()):
        if not value.uses() and not value.is_graph_output() and not value.is_graph_input():
            del graph.initializers[name]
    graph.sort()


def page_caches(model: ir.Model) -> tuple[CacheTensor, ...]:
    """Have a decoder gather its past from the paged KV cache, and scatter its new positions back."""
    b, graph, tensors = Builder(model=model), model.graph, []
    outputs = {value.name: value for value in graph.outputs}
    for past in [value for value in graph.inputs if str(value.name).startswith(_PAST)]:
        name, (_, heads, _, size) = str(past.name).removeprefix(_PAST), past.shape or [None] * 4
        if not (isinstance(heads, int) and isinstance(size, int) and past.dtype):
            raise StartupError(f"The decoder does not state the shape of {past.name}. Use another export.")
        tensors.append(CacheTensor(f"cache.{name}", (BLOCK_SIZE * heads, size), past.dtype))
        cache = b.input(f"cache.{name}", past.dtype, [f"cache.{name}.size", size])
        past.replace_all_uses_with(b.op("Gather", cache, b.input(f"past_rows.{heads}", INT64, [1, heads, "gathered"])))
        graph.inputs.remove(past)
        graph.outputs.remove(present := outputs[f"present.{name}"])
        new = b.op("Slice", present, b.input("past_length", INT64, [1]), b.constant([2**62]), b.constant([2]))
        scatter(b, cache, b.input(f"new_rows.{heads}", INT64, [1, heads, "scattered", 1]), new)
    graph.sort()
    return tuple(tensors)
