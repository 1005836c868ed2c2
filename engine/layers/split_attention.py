"""Rewrites a published encoder's attention to take a few queries at a time, as encoder_attention.py writes ours."""

from collections.abc import Mapping
from functools import partial

import onnx_ir as ir

from engine.layers.builder import FLOAT, Builder, Value
from engine.layers.encoder_attention import QUERIES, LargestRun, joined, plain_attention, some_queries
from engine.runtime.devices.base import Device
from engine.weights.export import UnknownLayout

_ELEMENTWISE = {"Add", "Cast", "Div", "Identity", "IsNaN", "Mul", "Sub", "Tanh", "Where"}
_FUSED = {"Attention", "GroupQueryAttention", "MultiHeadAttention", "PackedAttention", "PackedMultiHeadAttention"}
_BIAS = 5  # An input of MultiHeadAttention.
_LONGEST_CHAIN = 8


def split_attention(model: ir.Model, largest: LargestRun, device: Device) -> None:
    """Attention of another form is left as it is. Raises UnknownLayout if the device cannot be trusted with that."""
    if not largest.mask_fits(device):
        raise UnknownLayout(f"a mask over its {largest.length} tokens is too large for this GPU's operators")
    b, whole = Builder(model=model), True
    for node in list(model.graph.all_nodes()):
        if node.op_type == "Softmax":
            whole &= node.graph is model.graph and _split_softmax(b, node, largest)
        elif node.op_type in _FUSED and (device.plain_attention or any(node.inputs[_BIAS : _BIAS + 1])):
            # CUDA's fused kernels keep no scores, but give way to ones that do for a bias of most lengths.
            whole &= node.graph is model.graph and _spell_out(b, node, largest)
    if device.plain_attention and not whole:
        raise UnknownLayout("its attention has a form that cannot be rewritten for this GPU")
    model.graph.sort()


def _spell_out(b: Builder, node: ir.Node, largest: LargestRun) -> bool:
    """For a MultiHeadAttention of q, k, v and at most a bias on its scores."""
    operands = {number: value for number, value in enumerate(node.inputs) if value}
    bias = operands.pop(_BIAS, None)
    if node.op_type != "MultiHeadAttention" or list(operands) != [0, 1, 2] or node.attributes.get_int("unidirectional"):
        return False
    if any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        return False
    if any(value.shape is not None and len(value.shape) != 3 for value in operands.values()):
        return False
    q, heads = operands[0], node.attributes["num_heads"].as_int()
    scale = node.attributes.get_float("scale")
    if not scale and q.shape and isinstance(width := q.shape[-1], int):
        scale = (width // heads) ** -0.5
    if not scale:
        return False
    factor = b.op("CastLike", b.constant(scale, FLOAT), q)
    bias_of = partial(_rows_for, b, bias) if bias else None
    _replace([node], plain_attention(b, list(operands.values()), factor, largest._replace(heads=heads), bias_of))
    return True


def _split_softmax(b: Builder, softmax: ir.Node, largest: LargestRun) -> bool:
    """For MatMul, Softmax and MatMul, with only elementwise nodes between them."""
    before, after = _from_matmul(softmax.inputs[0]), _to_matmul(softmax)
    if not (before and after) or softmax.attributes.get_int("axis", -1) not in (-1, 3):
        return False
    nodes = [*before, softmax, *after]
    inner = [node.outputs[0] for node in nodes[:-1]]
    if any(value.is_graph_output() or not set(value.consumers()) <= set(nodes) for value in inner):
        return False
    results = []
    for part in largest.parts():
        copies: dict[Value, Value] = {}
        for node in nodes:
            inputs = _operands(b, node, copies, part)
            attributes = {name: each.value for name, each in node.attributes.items()}
            copies[node.outputs[0]] = b.op(node.op_type, *inputs, **attributes)
        results.append(copies[nodes[-1].outputs[0]])
    _replace(nodes, joined(b, results))
    return True


def _from_matmul(value: Value | None, room: int = _LONGEST_CHAIN) -> list[ir.Node]:
    """The nodes from a MatMul to this value. Empty if there is no such chain."""
    if not (room and value and (node := value.producer())):
        return []
    if node.op_type == "MatMul":
        return [node]
    if node.op_type not in _ELEMENTWISE:
        return []
    chains = (_from_matmul(operand, room - 1) for operand in node.inputs)
    return next(([*chain, node] for chain in chains if chain), [])


def _to_matmul(node: ir.Node) -> list[ir.Node]:
    """The nodes after this one, up to the MatMul that weighs the values. Empty if there is no such chain."""
    chain: list[ir.Node] = []
    while len(chain) < _LONGEST_CHAIN:
        consumers = node.outputs[0].consumers()
        chain += [each for each in consumers if each.op_type == "IsNaN"]  # PyTorch clears a wholly masked row.
        following = [each for each in consumers if each.op_type != "IsNaN"]
        if len(following) != 1:
            return []
        if following[0].op_type == "MatMul" and following[0].inputs[0] is node.outputs[0]:
            return [*chain, *following]
        if following[0].op_type not in _ELEMENTWISE:
            return []
        chain.append(node := following[0])
    return []


def _operands(b: Builder, node: ir.Node, copies: Mapping[Value, Value], part: range) -> list[Value]:
    given = [value for value in node.inputs if value]
    if node.op_type == "MatMul":
        return [copies.get(given[0]) or some_queries(b, given[0], part), given[1]]
    return [copies.get(value) or _rows_for(b, value, part) for value in given]


def _rows_for(b: Builder, x: Value, part: range) -> Value:
    """The share of a mask or a factor that some queries need."""
    constant = ir.convenience.get_const_tensor(x)
    shape = constant.shape if constant is not None else x.shape
    if shape is not None and (len(shape) < 2 or shape[QUERIES] == 1):
        return x
    return some_queries(b, x, part)


def _replace(nodes: list[ir.Node], result: Value) -> None:
    old, graph = nodes[-1].outputs[0], nodes[-1].graph
    assert graph is not None
    result.type, result.shape = old.type, old.shape
    old.replace_all_uses_with(result, replace_graph_outputs=True)
    graph.remove(nodes, safe=True)
    result.name = old.name
