"""ONNX Runtime's PagedAttention, which only CUDA has.

It picks a kernel for each step. FlashAttention takes heads of up to 256 from Ampere on, if no tile of keys straddles
two blocks. Otherwise a step of single tokens reads the blocks in place, and any other step first gathers its
sequences' keys and values, once for each query head.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from engine.arrays import Feed
from engine.kv_cache.config import CacheTensor
from engine.layers.attention.backend import Attention, Layer, Placement, Queries
from engine.layers.attention.standard import layer_input, prepared, scatter
from engine.layers.attention.stock import Span, StockAttention, spans_of
from engine.layers.builder import INT32, INT64, MICROSOFT, Value
from engine.layers.model import ModelBuilder

HOST_INPUTS = "bounds."
"""These are read when a kernel is chosen, not when it runs."""
_WIDEST_FLASH_HEAD = 256
_ARENA_SLACK = 3
"""The gathered keys' size is rounded up to a power of two, and the arena keeps each smaller size that it has seen."""


def flash_block_size(kinds: Sequence[Attention]) -> int:
    """The smallest block size that FlashAttention takes for these heads."""
    narrowest = min(kind.head_size for kind in kinds)
    if narrowest <= 64:
        return 256
    return 128 if narrowest <= 128 else 64


class PagedAttention(StockAttention):
    def tensors(self, kind: Attention, name: str) -> list[CacheTensor]:
        shape = 1, self.block_size, kind.kv_heads, kind.head_size
        return [CacheTensor(f"{name}.{part}", shape, self.dtype, kind.window) for part in ("keys", "values")]

    def attend(self, b: ModelBuilder, layer: Layer, cache: list[Value]) -> Value:
        kind, width = layer.kind, layer.kind.kv_heads * layer.kind.head_size

        def given(name: str, *shape: int | str) -> Value:
            return layer_input(b, layer, name, self.dtype if name == "unused" else INT32, *shape)

        q, *new = (b.cast(prepared(b, layer, n), b.dtype, self.dtype) for n in range(len(layer.qkv)))
        if writes := bool(new) and layer.queries == "all":
            k, v = (b.reshape(x, -1, width) for x in new)
            slots = b.input(f"slots.{kind.name}", INT32, ["tokens"])
        else:  # The operator wants a key and a value for each query. A slot of -1 leaves them unwritten.
            for n, x in enumerate(new):
                places = b.input(f"places.{kind.name}", INT64, ["tokens", 2])
                cache[n] = scatter(b, cache[n], places, b.reshape(x, -1, kind.kv_heads, kind.head_size))
            k = v = given("unused", "queries", width)
            slots = given("no_slots", "queries")
        lengths = given("starts", "edges"), given("past", "sequences"), given("table", "sequences", "blocks")
        y, *written = b.node(
            "PagedAttention",
            *(b.reshape(q, -1, kind.heads * kind.head_size), k, v, *cache, *lengths, None, None, slots),
            *(None, None, None, None, None, given("bounds", 3)),
            outputs=3 if writes else 1,
            domain=MICROSOFT,
            num_heads=kind.heads,
            kv_num_heads=kind.kv_heads,
            scale=float(kind.scale),
            local_window_size=kind.window or -1,
        )
        for n, value in enumerate(written):
            b.output(f"{cache[n].name}.written", value, self.dtype)
            cache[n] = value
        return b.cast(b.reshape(y, 1, -1, kind.heads * kind.head_size), self.dtype, b.dtype)

    def writing(self, kind: Attention, slots: NDArray[np.int64]) -> Feed:
        return {f"slots.{kind.name}": slots, f"places.{kind.name}": np.stack(np.divmod(slots, self.block_size), axis=1)}

    def reading(self, kind: Attention, queries: Queries, spans: Sequence[Span]) -> Feed:
        spans = [self._from_window(kind, span) for span in spans if span.end > span.start]
        counts, longest = [span.end - span.start for span in spans], max(span.end for span in spans)
        least, most = (self.lengths[0], self.lengths[-1]) if self.lengths else (longest, _rounded_up(longest))
        if self.lengths and kind.window:
            least, most = min(least, kind.window), min(most, kind.window + self.block_size)
        columns = -(-most // self.block_size)
        feed: Feed = {
            "starts": np.array(list(accumulate(counts, initial=0))),
            "past": np.array([span.start for span in spans]),
            "table": np.stack([np.resize(span.blocks, columns) for span in spans]),  # Padded with its own blocks.
            "bounds": np.array([max(counts), most, least]),  # Or each layer would wait for the GPU.
            "unused": np.zeros((sum(counts), kind.kv_heads * kind.head_size), self.dtype.numpy()),
            "no_slots": np.full(sum(counts), -1),
        }
        return {f"{name}.{kind.name}.{queries}": array for name, array in feed.items()}

    def scratch_bytes(self, kind: Attention, places: Sequence[Placement]) -> int:
        if all(place.end - place.start <= 1 for place in places):
            return 0
        longest = max(self._from_window(kind, span).end for span in spans_of(places, kind))
        return len(places) * _rounded_up(longest) * self._gathered_bytes(kind)

    def position_scratch(self, kind: Attention) -> int:
        return 0 if kind.window else _ARENA_SLACK * self._gathered_bytes(kind)

    def _gathered_bytes(self, kind: Attention) -> int:
        """For each position. On Turing, which gathers for all heads, small ones come out of the activations' share."""
        return 2 * kind.heads * kind.head_size * int(self.dtype.itemsize) * (kind.head_size > _WIDEST_FLASH_HEAD)

    def _from_window(self, kind: Attention, span: Span) -> Span:
        """Counted from the first block that it sees. Keys are rotated already, so only distances matter."""
        passed = max(0, span.start + 1 - kind.window) // self.block_size if kind.window else 0
        shift = passed * self.block_size
        return span._replace(blocks=span.blocks[passed:], start=span.start - shift, end=span.end - shift)


def _rounded_up(length: int) -> int:
    return 1 << (length - 1).bit_length()
