"""A kind of attention layer, and two ways to attend that GroupQueryAttention lacks. Both take one row, in float32."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from engine.layers.builder import FLOAT, Builder, Value

TILE = 128
"""Positions of a cache that fit a core's own memory cache while every head reads them."""


@dataclass(frozen=True)
class Attention:
    name: str
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    frequencies: NDArray[np.float32]
    window: int | None = None

    @property
    def extent(self) -> str:
        return "sliding" if self.window else "full"


def masked(b: Builder, kind: Attention, q: Value, k: Value, v: Value, mask: Value) -> Value:
    """q is [1, S, heads * size], k and v are [1, kv heads, T, size], and `mask`, [S, T], is added to the scores."""
    x = b.reshape(q, -1, kind.kv_heads, kind.heads // kind.kv_heads, kind.head_size)
    x = b.op("Transpose", x, perm=[1, 2, 0, 3])  # [kv heads, heads to each, S, size]
    x = _weights(b, kind, b.op("MatMul", x, b.op("Transpose", k, perm=[1, 0, 3, 2])), mask)
    x = b.op("Transpose", b.op("MatMul", x, b.op("Transpose", v, perm=[1, 0, 2, 3])), perm=[2, 0, 1, 3])
    return b.reshape(x, 1, -1, kind.heads * kind.head_size)


def tiled(b: Builder, kind: Attention, q: Value, k: Value, v: Value, mask: Value) -> Value:
    """One position over one key and value head, reading each byte of the cache from memory once.

    The CPU kernel reads all of it again for each query head. q is [1, 1, heads * size]; k and v are
    [tiles, 1, TILE, size]; `mask`, [tiles * TILE], hides the unused end of the last tile.
    """
    queries = b.op("Transpose", b.reshape(q, kind.heads, kind.head_size))
    x = b.reshape(b.op("MatMul", k, queries), -1, kind.heads)  # With k on the left, it is not repacked.
    x = _weights(b, kind, b.op("Transpose", x), mask)
    x = b.op("Transpose", b.reshape(x, kind.heads, -1, 1, TILE), perm=[1, 0, 2, 3])  # [tiles, heads, 1, TILE]
    return b.reshape(b.op("ReduceSum", b.op("MatMul", x, v), b.constant([0])), 1, 1, -1)


def _weights(b: Builder, kind: Attention, scores: Value, mask: Value) -> Value:
    return b.op("Softmax", b.add(b.op("Mul", scores, b.weight(ir.tensor(kind.scale, FLOAT))), mask), axis=-1)
