"""Joins each run of our operators into one node, which engine/kernels/ort.c then steps through by itself."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import onnx_ir as ir

from engine.kernels import DOMAIN

CHAIN = "Chain"
_MAX_INPUTS, _MAX_OUTPUTS, _MATRICES = 12, 4, 3


def chain_kernels(graph: ir.Graph) -> None:
    """The graph must be in topological order."""
    for nodes in runs(graph):
        _replace(graph, nodes)


def runs(graph: ir.Graph) -> list[list[ir.Node]]:
    groups = groupby(graph, lambda node: node.domain == DOMAIN and node.op_type != CHAIN)
    return [list(nodes) for ours, nodes in groups if ours]


def _replace(graph: ir.Graph, nodes: Sequence[ir.Node]) -> None:
    members = set(nodes)
    made = [value for node in nodes for value in node.outputs]
    read = dict.fromkeys(value for node in nodes for value in node.inputs if value)
    inputs = [value for value in read if value.producer() not in members]
    outputs = [value for value in made if value.is_graph_output() or not members.issuperset(value.consumers())]
    inner = [value for value in made if value not in outputs]
    numbers = {value: number for number, value in enumerate([*inputs, *outputs, *inner], 1)}  # 0 is the steps.

    last_use = {value: node for node in nodes for value in (*node.inputs, *node.outputs)}
    dead: dict[ir.Node, list[ir.Value]] = {node: [] for node in nodes}
    for value in inner:
        dead[last_use[value]].append(value)

    def numbered(values: Iterable[ir.Value | None], room: int) -> bytes:
        found = [numbers[value] if value else -1 for value in values]
        return struct.pack(f"{room}i", *found, *[-1] * (room - len(found)))

    data = b"".join(
        struct.pack("24s", node.op_type.encode())
        + attribute_bytes({name: each.value for name, each in node.attributes.items()})
        + numbered(node.inputs, _MAX_INPUTS)
        + numbered(node.outputs, _MAX_OUTPUTS)
        + numbered(dead[node], _MAX_INPUTS + _MAX_OUTPUTS)
        for node in nodes
    )
    name = f"{nodes[0].op_type}.{len(graph.initializers)}"
    steps = ir.val(f"{name}.steps", const_value=ir.tensor(np.frombuffer(data, np.uint8)))
    graph.register_initializer(steps)
    variant = {"variant": nodes[0].attributes["variant"].value}
    chain = ir.node(CHAIN, [steps, *inputs], variant, domain=DOMAIN, num_outputs=len(outputs), name=name)
    graph.insert_before(nodes[0], chain)
    for old, new in zip(outputs, chain.outputs, strict=True):
        new.type, new.shape = old.type or ir.TensorType(ir.DataType.FLOAT), old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        new.name = old.name
    graph.remove(nodes, safe=True)


def attribute_bytes(attributes: Mapping[str, Any]) -> bytes:
    """As `Attributes` in operators.h, with a null pointer for its variant."""
    widths = [*attributes.get("widths", ()), *[0] * _MATRICES][:_MATRICES]
    integers = (attributes.get(name, 0) for name in ("activation", "symmetric", "size", "offset", "window"))
    floats = (attributes.get(name, 0) for name in ("epsilon", "scale", "cap"))
    return struct.pack("8x9q3f4x", attributes.get("bits", 0), *widths, *integers, *floats)
