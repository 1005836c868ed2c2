"""Stock operators that run anywhere: scatter, gather, two matmuls and a softmax. It is the reference and the fallback.

The queries of a ragged batch are cut into groups of one size, each within one sequence. Every group gathers the keys
that it sees. Padding repeats a real query or key, so nothing stale is ever read.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from engine.arrays import Feed
from engine.kv_cache.config import CacheTensor
from engine.layers.attention.backend import Attention, Layer, Placement, Queries, slots
from engine.layers.attention.stock import Span, StockAttention, spans_of
from engine.layers.builder import FLOAT, FLOAT16, INT64, MICROSOFT, Builder, Value
from engine.layers.model import ModelBuilder

_GATHER_COST = 8
"""Gathering a key takes about as long as so many queries take to attend to it."""


class Group(NamedTuple):
    span: Span
    queries: range
    keys: range


class StandardAttention(StockAttention):
    def tensors(self, kind: Attention, name: str) -> list[CacheTensor]:
        """A row for each position and KV head."""
        shape = self.block_size * kind.kv_heads, kind.head_size
        return [CacheTensor(f"{name}.{part}", shape, self.dtype, kind.window) for part in ("keys", "values")]

    def attend(self, b: ModelBuilder, layer: Layer, cache: list[Value]) -> Value:
        kind = layer.kind
        q, *new = (prepared(b, layer, n) for n in range(len(layer.qkv)))
        for n, x in enumerate(new):
            rows = b.cast(b.reshape(x, -1, kind.head_size), b.dtype, self.dtype)
            cache[n] = scatter(b, cache[n], b.input(f"slots.{kind.name}", INT64, [f"rows.{kind.name}", 1]), rows)
        # ONNX Runtime merges equal nodes, so layers that share a cache gather it once.
        keys, mask = self._keys_and_mask(b, layer)
        k, v = (b.cast(b.op("Gather", x, keys), self.dtype, FLOAT) for x in cache)  # [groups, KV heads, keys, size]
        q = b.cast(b.reshape(q, -1, kind.head_size), b.dtype, FLOAT)
        q = b.op("Gather", q, layer_input(b, layer, "queries", INT64, "groups", kind.kv_heads, "rows"))
        weights = b.op("Softmax", b.add(self._scores(b, kind, q, k), mask), axis=-1)
        y = b.reshape(b.op("MatMul", weights, v), -1, kind.head_size)
        y = b.op("Gather", y, layer_input(b, layer, "results", INT64, "results"))
        return b.cast(b.reshape(y, 1, -1, kind.heads * kind.head_size), FLOAT, b.dtype)

    def writing(self, kind: Attention, slots: NDArray[np.int64]) -> Feed:
        return {f"slots.{kind.name}": head_rows(slots, kind.kv_heads).T.reshape(-1, 1)}

    def reading(self, kind: Attention, queries: Queries, spans: Sequence[Span]) -> Feed:
        size, groups = grouped(kind, spans)
        counts = np.array([len(group.queries) for group in groups])
        offsets = np.minimum(np.arange(size), counts[:, None] - 1)  # [groups, size]
        rows = head_rows((counts.cumsum() - counts)[:, None] + offsets, kind.heads)  # [groups, heads, size]
        results = np.arange(rows.size).reshape(rows.shape).swapaxes(1, 2)[np.arange(size) < counts[:, None]]
        feed: Feed = {"queries": rows.reshape(len(groups), kind.kv_heads, -1), "results": results.ravel()}
        feed |= self._keys_and_mask_feed(kind, groups, offsets)
        return {f"{name}.{kind.name}.{queries}": array for name, array in feed.items()}

    def scratch_bytes(self, kind: Attention, places: Sequence[Placement]) -> int:
        size, groups = grouped(kind, spans_of(places, kind))
        floats = 3 * kind.kv_heads * kind.head_size + 3 * kind.heads * size
        return 4 * floats * len(groups) * max(len(keys) for _, _, keys in groups)

    def position_scratch(self, kind: Attention) -> int:
        return 0 if kind.window else 4 * 3 * kind.kv_heads * kind.head_size

    def _keys_and_mask(self, b: ModelBuilder, layer: Layer) -> tuple[Value, Value]:
        """The cache's rows that each group gathers, and what is added to its scores."""
        kind = layer.kind
        keys = layer_input(b, layer, "keys", INT64, "groups", kind.kv_heads, "keys")
        mask = layer_input(b, layer, "mask", FLOAT, "groups", 1, "size", "keys")
        return keys, b.op("Tile", mask, b.constant([1, 1, kind.heads // kind.kv_heads, 1]))

    def _scores(self, b: ModelBuilder, kind: Attention, q: Value, k: Value) -> Value:
        return b.scores(q, k, kind.scale)

    def _keys_and_mask_feed(self, kind: Attention, groups: Sequence[Group], offsets: NDArray[np.int64]) -> Feed:
        """`offsets` is [groups, size]: where each query lies in its group."""
        longest = max(len(group.keys) for group in groups)
        places = np.empty((len(groups), longest), np.int64)
        mask = np.empty((len(groups), 1, offsets.shape[1], longest), np.float32)
        for n, (span, asked, keys) in enumerate(groups):
            places[n] = np.resize(slots(span.blocks, self.block_size, keys.start, keys.stop), longest)
            at, seen = asked.start + offsets[n, :, None], keys.start + np.arange(longest)
            visible = (seen <= (span.end - 1 if span.bidirectional else at)) & (at - seen < (kind.window or span.end))
            mask[n] = np.where(visible, np.float32(0), np.float32(-np.inf))
        return {"keys": head_rows(places, kind.kv_heads), "mask": mask}


def layer_input(b: ModelBuilder, layer: Layer, name: str, dtype: ir.DataType, *shape: int | str) -> Value:
    """One that all layers of the same kind and the same queries share."""
    suffix = f"{layer.kind.name}.{layer.queries}"
    return b.input(f"{name}.{suffix}", dtype, [size if isinstance(size, int) else f"{size}.{suffix}" for size in shape])


def prepared(b: ModelBuilder, layer: Layer, which: int) -> Value:
    """q, k or v, normed and rotated."""
    x, gain, size = layer.qkv[which], layer.gains[which], layer.kind.head_size
    queries, heads = ("all", layer.kind.kv_heads) if which else (layer.queries, layer.kind.heads)
    if which == 2:
        return x if gain is None else b.norm(x, gain, heads=heads)
    rows = b.reshape(b.input(f"rows.{queries}", INT64, [queries]), 1, -1)
    if gain is not None and b.target.fused and b.dtype == FLOAT16:
        operands = b.reshape(x, 0, 0, heads, size), b.cast(gain, FLOAT16, FLOAT), rows, *layer.angles(b, FLOAT)
        settings = {"rotary_embedding_dim": size, "epsilon": b.epsilon, "output_fp16": 1}
        return b.op("RMSNormRotary", *operands, domain=MICROSOFT, **settings)
    x = x if gain is None else b.norm(x, gain, heads=heads)
    return b.op("RotaryEmbedding", x, rows, *layer.angles(b), domain=MICROSOFT, interleaved=0)


def head_rows(slots: NDArray[np.int64], heads: int) -> NDArray[np.int64]:
    """[..., positions] to [..., heads, positions], in a tensor that has a row for each position and head."""
    return slots[..., None, :] * heads + np.arange(heads)[:, None]


def scatter(b: Builder, cache: Value, rows: Value, new: Value) -> Value:
    """The runner binds the result to the cache's own memory, and ONNX Runtime then copies nothing else."""
    assert cache.dtype
    written = b.op("ScatterND", cache, rows, new)
    b.output(f"{cache.name}.written", written, cache.dtype)
    return written


def grouped(kind: Attention, spans: Sequence[Span]) -> tuple[int, list[Group]]:
    """The size that wastes least, and the groups."""
    counts = [span.end - span.start for span in spans]
    sizes = {math.ceil(max(counts) / 2**n) for n in range(max(counts).bit_length() + 1)}
    size = min(sizes, key=lambda size: (size + _GATHER_COST) * sum(math.ceil(count / size) for count in counts))
    groups = []
    for span in spans:
        for start in range(span.start, span.end, size):
            end, first = min(start + size, span.end), max(0, start + 1 - kind.window) if kind.window else 0
            groups.append(Group(span, range(start, end), range(first, span.end if span.bidirectional else end)))
    return size, groups
