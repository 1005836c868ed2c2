"""Stock operators that run anywhere: scatter, gather, two matmuls and a softmax. It is the reference and the fallback.

The queries of a ragged batch are cut into groups of one size, each within one sequence. Every group gathers the keys
that it sees. Padding repeats a real query or key, so nothing stale is ever read.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from engine.arrays import Feed
from engine.kv_cache.config import CacheTensor
from engine.layers.attention.backend import Attention, AttentionBackend, Layer, Queries, Span, slots
from engine.layers.builder import FLOAT, INT64, MICROSOFT, Builder, Value
from engine.layers.model import ModelBuilder

_GATHER_COST = 8
"""Gathering a key takes about as long as so many queries take to attend to it."""


class StandardAttention(AttentionBackend):
    def tensors(self, kind: Attention, name: str) -> list[CacheTensor]:
        """A row for each position and KV head."""
        shape = self.block_size * kind.kv_heads, kind.head_size
        return [CacheTensor(f"{name}.{part}", shape, self.dtype, kind.window) for part in ("keys", "values")]

    def attend(self, b: ModelBuilder, layer: Layer, cache: list[Value]) -> Value:
        kind, queries = layer.kind, layer.queries
        q, *new = (prepared(b, layer, n) for n in range(len(layer.qkv)))
        for n, x in enumerate(new):
            rows = b.cast(b.reshape(x, -1, kind.head_size), b.dtype, self.dtype)
            cache[n] = scatter(b, cache[n], b.input(f"slots.{kind.name}", INT64, [f"rows.{kind.name}", 1]), rows)

        def given(name: str, *shape: int | str) -> Value:
            dimensions = [size if isinstance(size, int) else f"{size}.{kind.name}.{queries}" for size in shape]
            return b.input(f"{name}.{kind.name}.{queries}", FLOAT if name == "mask" else INT64, dimensions)

        # ONNX Runtime merges equal nodes, so layers that share a cache gather it once.
        keys = given("keys", "groups", kind.kv_heads, "keys")
        k, v = (b.cast(b.op("Gather", x, keys), self.dtype, FLOAT) for x in cache)  # [groups, KV heads, keys, size]
        q = b.cast(b.reshape(q, -1, kind.head_size), b.dtype, FLOAT)
        q = b.op("Gather", q, given("queries", "groups", kind.kv_heads, "rows"))
        mask = b.op(
            "Tile", given("mask", "groups", 1, "size", "keys"), b.constant([1, 1, kind.heads // kind.kv_heads, 1])
        )
        scores = b.op("FusedMatMul", q, k, domain=MICROSOFT, transB=1, alpha=float(kind.scale))
        y = b.reshape(b.op("MatMul", b.op("Softmax", b.add(scores, mask), axis=-1), v), -1, kind.head_size)
        y = b.op("Gather", y, given("results", "results"))
        return b.cast(b.reshape(y, 1, -1, kind.heads * kind.head_size), FLOAT, b.dtype)

    def writing(self, kind: Attention, slots: NDArray[np.int64]) -> Feed:
        return {f"slots.{kind.name}": head_rows(slots, kind.kv_heads).T.reshape(-1, 1)}

    def reading(self, kind: Attention, queries: Queries, spans: Sequence[Span]) -> Feed:
        size, groups = _groups(kind, spans)
        longest = max(len(keys) for _, _, keys in groups)
        places = np.empty((len(groups), longest), np.int64)
        mask = np.empty((len(groups), 1, size, longest), np.float32)
        counts = np.array([len(asked) for _, asked, _ in groups])
        offsets = np.minimum(np.arange(size), counts[:, None] - 1)  # [groups, size]
        for n, (span, asked, keys) in enumerate(groups):
            places[n] = np.resize(slots(span.blocks, self.block_size, keys.start, keys.stop), longest)
            at, seen = asked.start + offsets[n, :, None], keys.start + np.arange(longest)
            visible = (seen <= (span.end - 1 if span.bidirectional else at)) & (at - seen < (kind.window or span.end))
            mask[n] = np.where(visible, np.float32(0), np.float32(-np.inf))
        rows = head_rows((counts.cumsum() - counts)[:, None] + offsets, kind.heads)  # [groups, heads, size]
        results = np.arange(rows.size).reshape(rows.shape).swapaxes(1, 2)[np.arange(size) < counts[:, None]]
        feed: Feed = {"keys": head_rows(places, kind.kv_heads), "queries": rows.reshape(len(groups), kind.kv_heads, -1)}
        feed |= {"mask": mask, "results": results.ravel()}
        return {f"{name}.{kind.name}.{queries}": array for name, array in feed.items()}

    def scratch_bytes(self, kind: Attention, spans: Sequence[Span]) -> int:
        size, groups = _groups(kind, spans)
        floats = 3 * kind.kv_heads * kind.head_size + 3 * kind.heads * size
        return 4 * floats * len(groups) * max(len(keys) for _, _, keys in groups)

    def position_scratch(self, kind: Attention) -> int:
        return 0 if kind.window else 4 * 3 * kind.kv_heads * kind.head_size


def prepared(b: ModelBuilder, layer: Layer, which: int) -> Value:
    """q, k or v, normed and rotated."""
    x, gain, queries = layer.qkv[which], layer.gains[which], "all" if which else layer.queries
    x = x if gain is None else b.norm(x, gain, heads=layer.kind.kv_heads if which else layer.kind.heads)
    if which == 2:
        return x
    rows = b.reshape(b.input(f"rows.{queries}", INT64, [queries]), 1, -1)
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


def _groups(kind: Attention, spans: Sequence[Span]) -> tuple[int, list[tuple[Span, range, range]]]:
    """The size that wastes least, and each group's queries and keys."""
    counts = [span.end - span.start for span in spans]
    sizes = {math.ceil(max(counts) / 2**n) for n in range(max(counts).bit_length() + 1)}
    size = min(sizes, key=lambda size: (size + _GATHER_COST) * sum(math.ceil(count / size) for count in counts))
    groups = []
    for span in spans:
        for start in range(span.start, span.end, size):
            end, first = min(start + size, span.end), max(0, start + 1 - kind.window) if kind.window else 0
            groups.append((span, range(start, end), range(first, span.end if span.bidirectional else end)))
    return size, groups
