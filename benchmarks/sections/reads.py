"""The bytes that a decode step reads, counted in the graph that is built for our kernels."""

import math
from collections import Counter
from collections.abc import Iterator

import onnx_ir as ir

from benchmarks.figures import Figure
from benchmarks.plan import Plan, Skipped
from engine import EngineConfig, Options
from engine.layers.decoder import DecoderSpec
from engine.models.registry import open_family
from engine.runtime.devices.cpu import CPU
from engine.weights.packing import TILE
from engine.weights.quantize import BLOCK

_ROLES = ("Attention", "MLP", "Per-layer inputs", "Head")
_KINDS = ("codes", "scales", "zero points")


def step_bytes(plan: Plan) -> Iterator[Figure | str]:
    """The bytes that a decode step reads: codes, scales and zero points by part of the model, and the KV cache."""
    if plan.url:
        raise Skipped("It builds the graph itself, so it does not run with --url.")
    config = EngineConfig(**plan.config)
    family = open_family(Options(plan.model, precision=plan.precision, cache_dir=plan.cache_dir, config=config))
    target = family.target(CPU, family.precision("decoder", CPU))
    if not target.kernels:
        raise Skipped("It needs a quantized model and our CPU kernels.")
    yield f"{plan.model}, {target.precision}, one stream."
    built = family.tuned(target)
    graph, sizes = built.model.graph, Counter[tuple[str, str]]()
    for node in graph:
        if node.op_type in ("Linear", "Mlp"):
            for kind, size in _packed_bytes(node).items():
                sizes[_role(node, family.text.vocab_size), kind] += size
    total = sum(value.const_value.nbytes for value in graph.initializers.values() if value.const_value)

    for role in _ROLES:
        yield from (Figure(f"{role}: {kind}", "MB", [sizes[role, kind] / 1e6]) for kind in _KINDS if sizes[role, kind])
    yield Figure("Gains and other constants", "MB", [(total - sizes.total()) / 1e6])
    yield Figure("All weights", "MB", [total / 1e6])
    for context in (plan.sizes.short_prompt, plan.sizes.long_context):
        yield Figure(f"KV cache after {context} tokens", "MB", [_cache_bytes(graph, built.spec, context) / 1e6])


def _role(linear: ir.Node, vocab_size: int) -> str:
    """The graph names no node, so a matmul is known by its neighbors."""
    source = linear.inputs[0].producer() if linear.inputs[0] else None
    before = [source] if source else []
    if any(node.op_type == "Attention" for node in (*before, *linear.successors())):
        return "Attention"
    if linear.op_type == "Mlp":
        return "MLP"
    if vocab_size in linear.attributes["widths"].as_ints():
        return "Head"
    return "Per-layer inputs"


def _packed_bytes(linear: ir.Node) -> Counter[str]:
    """By the layout in engine/kernels/kernels.h. An output's float32 factor counts among its scales."""
    bits = 4 if linear.attributes.get_int("bits") == 4 else 8
    block = {"codes": TILE * BLOCK * bits // 8, "scales": TILE * 2, "zero points": TILE * bits // 8}
    sizes = Counter[str]()
    for value in linear.inputs:
        if value and value.const_value and value.const_value.dtype == ir.DataType.UINT8:
            tiles, tile_bytes = value.const_value.shape.numpy()
            blocks = (tile_bytes - TILE * 4) // sum(block.values())
            sizes.update({kind: tiles * blocks * size for kind, size in block.items()})
            sizes["scales"] += tiles * TILE * 4
    return sizes


def _cache_bytes(graph: ir.Graph, spec: DecoderSpec, context: int) -> int:
    """A cache that several layers share is read by each of them."""
    total = 0
    for cache in spec.caches:
        readers = next(len(value.uses()) for value in graph.inputs if value.name == cache.name)
        position = math.prod(cache.shape[1:]) * cache.dtype.bitwidth // 8 // spec.backend.block_size
        total += readers * position * min(context, cache.window or context)
    return total
