"""Our own operator, whose sums have one order whatever the batch. engine/kernels/attention.c describes its inputs."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from engine.arrays import Feed
from engine.kv_cache.config import CacheTensor
from engine.layers.attention.backend import Attention, AttentionBackend, Layer, Queries, Span, block_table
from engine.layers.builder import INT32, Value
from engine.layers.model import ModelBuilder
from engine.weights.packing import TILE

LARGEST_HEAD = 512


class CpuAttention(AttentionBackend):
    def tensors(self, kind: Attention, name: str) -> list[CacheTensor]:
        page = self.block_size * math.ceil(kind.head_size / TILE) * TILE
        return [CacheTensor(name, (1, kind.kv_heads, 2, page), self.dtype, kind.window)]

    def attend(self, b: ModelBuilder, layer: Layer, cache: list[Value]) -> Value:
        kind = layer.kind
        q, k, v = [*layer.qkv, None, None][:3]
        gains = [*layer.gains, None, None][:3]
        slots = k and b.input(f"slots.{kind.name}", INT32, ["tokens"])
        spans = b.input(f"spans.{kind.name}.{layer.queries}", INT32, ["sequences", 4])
        table = b.input(f"table.{kind.name}", INT32, ["sequences", f"blocks.{kind.name}"])
        inputs = q, k, v, *layer.angles(b), *gains, *cache, slots, spans, table
        settings = {"size": kind.head_size, "window": kind.window, "scale": float(kind.scale), "epsilon": b.epsilon}
        return b.kernel("Attention", *inputs, outputs=1, **settings)[0]

    def writing(self, kind: Attention, slots: NDArray[np.int64]) -> Feed:
        return {f"slots.{kind.name}": slots}

    def reading(self, kind: Attention, queries: Queries, spans: Sequence[Span]) -> Feed:
        rows = [(span.end - span.start, span.start, span.end * span.bidirectional, span.token) for span in spans]
        return {f"spans.{kind.name}.{queries}": np.array(rows), f"table.{kind.name}": block_table(spans)}
