"""Our own operator, whose sums have one order whatever the batch. engine/kernels/attention.c describes its inputs."""

import math
from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from engine.arrays import Feed
from engine.kv_cache.config import CacheTensor
from engine.layers.attention.backend import Attention, AttentionBackend, Layer, Placement, Queries
from engine.layers.builder import INT32, Value
from engine.layers.model import ModelBuilder
from engine.weights.packing import TILE

LARGEST_HEAD = 512
_NO_BLOCK = array("i", [-1])


class CpuAttention(AttentionBackend):
    def tensors(self, kind: Attention, name: str) -> list[CacheTensor]:
        page = self.block_size * math.ceil(kind.head_size / TILE) * TILE
        return [CacheTensor(name, (1, kind.kv_heads, 2, page), self.dtype, kind.window)]

    def attend(self, b: ModelBuilder, layer: Layer, cache: list[Value]) -> Value:
        kind = layer.kind
        q, k, v = [*layer.qkv, None, None][:3]
        gains = [*layer.gains, None, None][:3]
        slots = k and b.input(f"slots.{kind.name}", INT32, ["tokens"])
        spans = b.input(f"spans.{layer.queries}", INT32, ["sequences", 4])
        table = b.input(f"table.{kind.name}", INT32, ["sequences", f"blocks.{kind.name}"])
        inputs = q, k, v, *layer.angles(b), *gains, *cache, slots, spans, table
        settings = {"size": kind.head_size, "window": kind.window, "scale": float(kind.scale), "epsilon": b.epsilon}
        return b.kernel("Attention", *inputs, outputs=1, **settings)[0]

    def feed(self, layers: Sequence[tuple[Attention, Queries]], places: Sequence[Placement]) -> Feed:
        every, wanted, tokens = [], [], 0
        for _, start, end, count, bidirectional in places:
            visible = end if bidirectional else 0
            every.append((end - start, start, visible, tokens))
            tokens += end - start
            wanted.append((count, end - count, visible, tokens - count))
        feed: Feed = {"spans.all": np.array(every, np.int32), "spans.wanted": np.array(wanted, np.int32)}
        for name, window in {kind.name: kind.window for kind, _ in layers}.items():
            feed[f"table.{name}"], feed[f"slots.{name}"] = self._table_and_slots(window, places)
        return feed

    def _table_and_slots(self, window: int, places: Sequence[Placement]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """A table's rows are padded with -1."""
        size, width = self.block_size, max(len(place.blocks[window]) for place in places)
        table, slots = array("i"), array("i")
        for place in places:
            blocks = place.blocks[window]
            table.extend(blocks)
            table += _NO_BLOCK * (width - len(blocks))
            for at in range(place.start, place.end):
                slots.append(blocks[at // size] * size + at % size)
        return np.frombuffer(table, np.int32).reshape(-1, width), np.frombuffer(slots, np.int32)
