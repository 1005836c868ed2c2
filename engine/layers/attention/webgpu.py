"""Standard attention, spelled for WebGPU and for its captured graphs.

The host sends a table of blocks and each query's bounds, from which the GPU makes the keys' rows and the mask. Lengths
are rounded up, so that many steps have the same shapes.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from engine.arrays import Feed
from engine.layers.attention.backend import Attention, Layer, Placement
from engine.layers.attention.standard import Group, StandardAttention, grouped, head_rows, layer_input
from engine.layers.attention.stock import spans_of
from engine.layers.builder import FLOAT, INT32, Value
from engine.layers.model import ModelBuilder

WEBGPU_BLOCK_SIZE = 64
_LEAST_STEP = 4
"""Blocks. Lengths grow by so many, or by a quarter of the last power of two."""
_HIDDEN = -1e30
"""WebGPU's shaders may assume that no number is infinite."""


class WebGpuAttention(StandardAttention):
    def scratch_bytes(self, kind: Attention, places: Sequence[Placement]) -> int:
        """The gathered keys and values, the mask, and the scores three times."""
        size, groups = grouped(kind, spans_of(places, kind))
        floats = 2 * kind.kv_heads * kind.head_size + 4 * kind.heads * size
        return 4 * floats * len(groups) * self._columns(kind, size, groups) * self.block_size

    def longest_context(self, kind: Attention, largest_tensor: int, queries: int) -> int | None:
        if kind.window:
            return None
        position = max(kind.kv_heads * kind.head_size * int(self.dtype.itemsize), 4 * kind.heads * queries)
        blocks = largest_tensor // position // self.block_size
        return blocks // _step(blocks) * _step(blocks) * self.block_size

    def _keys_and_mask(self, b: ModelBuilder, layer: Layer) -> tuple[Value, Value]:
        shape = "groups", layer.kind.kv_heads, "blocks", 1
        firsts, lasts = (layer_input(b, layer, name, INT32, *shape) for name in ("first_rows", "last_rows"))
        within = b.constant([n * layer.kind.kv_heads for n in range(self.block_size)], INT32)
        keys = b.reshape(b.op("Min", b.add(firsts, within), lasts), 0, 0, -1)
        places = layer_input(b, layer, "places", FLOAT, "keys")
        low, high = (layer_input(b, layer, name, FLOAT, "groups", 1, "rows", 1) for name in ("low", "high"))
        visible = b.op("And", b.op("GreaterOrEqual", places, low), b.op("LessOrEqual", places, high))
        return keys, b.op("Where", visible, b.constant(0.0, FLOAT), b.constant(_HIDDEN, FLOAT))

    def _scores(self, b: ModelBuilder, kind: Attention, q: Value, k: Value) -> Value:
        if kind.window:
            return b.scores(q, k, kind.scale)
        # In a decode, the whole context's keys are far more to transpose than their scores.
        q = q if kind.scale == 1 else b.mul(q, b.constant(kind.scale, FLOAT))
        return b.transposed(b.op("MatMul", k, b.transposed(q)))

    def _keys_and_mask_feed(self, kind: Attention, groups: Sequence[Group], offsets: NDArray[np.int64]) -> Feed:
        """Positions count from each group's first block."""
        size, columns = self.block_size, self._columns(kind, offsets.shape[1], groups)
        firsts, lasts = np.empty((2, len(groups), columns), np.int64)
        low, high = np.empty((2, *offsets.shape), np.float32)
        for n, (span, asked, keys) in enumerate(groups):
            passed, last = keys.start // size, (keys.stop - 1) // size
            firsts[n] = span.blocks[last] * size
            firsts[n, : last - passed] = np.array(span.blocks[passed:last], np.int64) * size
            lasts[n] = firsts[n] + size - 1
            lasts[n, last - passed :] = span.blocks[last] * size + (keys.stop - 1) % size
            at = asked.start + offsets[n] - passed * size
            low[n] = at + 1 - kind.window if kind.window else 0
            high[n] = span.end - 1 - passed * size if span.bidirectional else at
        sharing = kind.heads // kind.kv_heads
        return {
            "first_rows": head_rows(firsts, kind.kv_heads)[..., None],
            "last_rows": head_rows(lasts, kind.kv_heads)[..., None],
            "places": np.arange(columns * size, dtype=np.float32),
            "low": np.tile(low, sharing)[:, None, :, None],
            "high": np.tile(high, sharing)[:, None, :, None],
        }

    def _columns(self, kind: Attention, size: int, groups: Sequence[Group]) -> int:
        """The blocks that every group gathers."""
        needed = max((keys.stop - 1) // self.block_size - keys.start // self.block_size + 1 for *_, keys in groups)
        rounded = math.ceil(needed / _step(needed)) * _step(needed)
        if not kind.window:
            return rounded
        return max(needed, min(rounded, (kind.window + size - 2) // self.block_size + 2))


def _step(blocks: int) -> int:
    return max(_LEAST_STEP, (1 << blocks.bit_length()) // 8)
