"""Changes to a published graph: our kernels for its matmuls and lookups, and the paged KV cache for its past."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from engine.errors import StartupError
from engine.kernels import Kernels
from engine.kv_cache.config import CacheTensor
from engine.layers.attention.backend import BLOCK_SIZE
from engine.layers.attention.standard import scatter
from engine.layers.builder import FLOAT, INT64, Builder
from engine.runtime.graph import SPARSELY_READ
from engine.weights.export import quantized
from engine.weights.matrix import Tensor, numbers
from engine.weights.packing import packed
from engine.weights.quantize import BLOCK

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
        _replace([node], b.cast(y, FLOAT, matrix.dtype))
    _tidy(graph)


def swap_lookups(model: ir.Model, kernels: Kernels) -> None:
    """Give our kernels every quantized table that they take, with the scaling and the cutting of its rows."""
    b = Builder(FLOAT, kernels, model)
    for gather in list(model.graph):
        if not _is_plain_lookup(gather):
            continue
        codes, ids, *rest = gather.inputs
        nodes, scale, size = [gather], 1.0, 0
        match _next(nodes[-1], "Mul"):
            case mul, [factor]:
                nodes.append(mul)
                scale = factor
        match _next(nodes[-1], "Reshape"):
            case reshape, [0, 0, _, last] if last > 0:
                nodes.append(reshape)
                size = last
        for table in filter(None, (codes, *rest)):
            table.meta[SPARSELY_READ] = True
        bits = gather.attributes.get_int("bits", 4)
        _replace(nodes, b.kernel("Lookup", ids, codes, *rest, bits=bits, scale=scale, size=size)[0])
    _tidy(model.graph)


def _is_plain_lookup(node: ir.Node) -> bool:
    """Whether it gathers rows of whole blocks, from a table of bytes with float32 scales."""
    if node.op_type != "GatherBlockQuantized":
        return False
    codes, _, scales, *_ = map(_constant, node.inputs)
    if codes is None or scales is None or (codes.dtype, scales.dtype) != (ir.DataType.UINT8, FLOAT):
        return False
    number = node.attributes.get_int
    if (number("gather_axis", 0), number("quantize_axis", 1), number("block_size", 128)) != (0, 1, BLOCK):
        return False
    bits, (rows, *_, blocks) = number("bits", 4), scales.shape.numpy()
    return bits in (4, 8) and codes.shape.numpy() == (rows, blocks * BLOCK * bits // 8)


def _next(node: ir.Node, op_type: str) -> tuple[ir.Node, list[Any]] | None:
    """The only reader of a node's result, if it is of that type and its second input is constant, with its numbers."""
    (result,) = node.outputs
    match result.consumers():
        case [reader] if reader.op_type == op_type and not result.is_graph_output():
            constant = _constant(reader.inputs[1])
            return None if constant is None else (reader, numbers(constant).ravel().tolist())
    return None


def _constant(value: ir.Value | None) -> Tensor | None:
    return None if value is None else ir.convenience.get_const_tensor(value)


def _replace(nodes: Sequence[ir.Node], new: ir.Value) -> None:
    """`new` takes the place of the last node's result."""
    (old,) = nodes[-1].outputs
    new.type, new.shape = old.type, old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    assert new.graph is not None
    new.graph.remove(nodes, safe=True)
    new.name = old.name


def _tidy(graph: ir.Graph) -> None:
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
