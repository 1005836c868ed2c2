"""The frame of every tuned decoder: its inputs, its attention over in-place caches, and its logits.

A step holds B rows of S new positions each; S is 1 whenever B is over 1. Each cache is one buffer of shape
[B, kv heads, capacity, head size], bound as both past and present, and each row has its own length in it.
Rotation happens before attention, so a cache need not start at position 0: a sliding layer's cache is an ordinary
short one, from whose front the runner drops old positions.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from engine.layers.attention import TILE, Attention, masked, tiled
from engine.layers.builder import BOOL, FLOAT, INT32, INT64, MICROSOFT, Builder, Value
from engine.runtime.graph import Graph, Target

_WIDEST_FUSED_HEAD = 256


@dataclass(frozen=True)
class CacheShape:
    """One buffer: a layer's keys or its values."""

    heads: int
    head_size: int
    sliding: bool


@dataclass(frozen=True)
class DecoderShape:
    """What a runner must know to feed the graph."""

    caches: tuple[CacheShape, ...]
    cache_dtype: ir.DataType
    window: int | None
    frequencies: Mapping[str, NDArray[np.float32]]
    dtype: ir.DataType
    vocab_size: int
    scratch_bytes: int
    """What the attention kernel allocates for each position of a row's capacity."""
    block: int = 0
    """The most positions in a bidirectional row. 0 if the graph takes none."""


@dataclass(frozen=True)
class TunedGraph:
    graph: Graph
    shape: DecoderShape


@dataclass(frozen=True)
class Cache:
    """A layer's keys and values, once this step's are in them."""

    buffers: tuple[Value, Value]
    first_index: int


class DecoderBuilder(Builder):
    def __init__(self, target: Target, dtype: ir.DataType, hidden_size: int, block: int = 0) -> None:
        super().__init__(dtype, target.int8)
        self._block, self._tail = block, 0
        self._on_gpu = target.device == "gpu"
        # GroupQueryAttention has no float32 kernel on CUDA.
        self._cache_dtype = ir.DataType.FLOAT16 if self._on_gpu and dtype == FLOAT else dtype
        self._caches: list[CacheShape] = []
        self._kinds: dict[str, Attention] = {}
        self._inputs: dict[str, Value] = {}
        self.embeddings = self.activations("inputs_embeds", hidden_size)
        # [B, S], counting through the step: each position's row in the step's own table of angles.
        self._angle_rows = self.input("angle_rows", INT64, ["batch", "new"])
        self._first_wanted = self.input("first_wanted", INT64, [1])

    def activations(self, name: str, *shape: int) -> Value:
        """An input that embed_tokens makes, always in float32: [B, S, *shape]."""
        return self.cast(self.input(name, FLOAT, ["batch", "new", *shape]), FLOAT, self.dtype)

    def rotate(self, x: Value, kind: Attention) -> Value:
        """[B, S, heads * head size], the same out."""
        shape: list[int | str] = ["positions", kind.head_size // 2]
        tables = [self._shared_input(f"{name}.{kind.name}", self.dtype, shape) for name in ("cos", "sin")]
        return self.op("RotaryEmbedding", x, self._angle_rows, *tables, domain=MICROSOFT, interleaved=0)

    def attend(self, kind: Attention, q: Value, k: Value, v: Value) -> tuple[Value, Cache]:
        """Append k and v to a cache of this layer's own, and attend over it."""
        first = len(self._caches)
        self._caches += [CacheShape(kind.kv_heads, kind.head_size, kind.window is not None)] * 2
        shape: list[int | str] = ["batch", kind.kv_heads, f"capacity.{kind.name}", kind.head_size]
        past = [self.input(f"past.{first + n}", self._cache_dtype, shape) for n in (0, 1)]
        result, *present = self._attention(kind, [self._for_cache(x) for x in (q, k, v)] + past, outputs=3)
        for n, value in enumerate(present):
            self.output(f"present.{first + n}", value, self._cache_dtype)
        cache = Cache((present[0], present[1]), first)
        if self._block:
            result = self._unless_bidirectional(result, kind, q, cache)
        return self._unless_tiled(result, kind, q, cache), cache

    def attend_to(self, kind: Attention, q: Value, cache: Cache) -> Value:
        """Attend over another layer's cache, whose last positions are q's."""
        width = kind.kv_heads * kind.head_size
        empty = self._shared_input(f"empty.{kind.name}", self._cache_dtype, ["batch", 0, width])
        (result,) = self._attention(kind, [self._for_cache(q), empty, empty, *cache.buffers], outputs=1)
        return self._unless_tiled(result, kind, q, cache)

    def narrow(self, *xs: Value) -> list[Value]:
        """Keep the positions whose logits are wanted. Call it once, as soon as no more caches are written."""
        self._tail = self.length
        bounds = self._first_wanted, self.constant([2**62]), self.constant([1])
        self._angle_rows, *kept = [self.op("Slice", x, *bounds) for x in (self._angle_rows, *xs)]
        return kept

    def finish_with(self, logits: Value, vocab_size: int) -> TunedGraph:
        logits = self.cast(logits, self.dtype, FLOAT)
        if not self._on_gpu:  # There the layers after `narrow` cost next to nothing, and a branch stalls the stream.
            nothing = ir.tensor(np.zeros((1, 0, vocab_size), np.float32))
            logits = self.only_if(self.input("any_wanted", BOOL, []), self._tail, logits, nothing)
        self.output("logits", logits, FLOAT)
        kinds = self._kinds.values()
        # On CUDA, wider heads take a kernel that spreads keys and values over all query heads, at full capacity.
        spread = [kind.heads * kind.head_size for kind in kinds if self._on_gpu and kind.head_size > _WIDEST_FUSED_HEAD]
        shape = DecoderShape(
            caches=tuple(self._caches),
            cache_dtype=self._cache_dtype,
            window=next((kind.window for kind in kinds if kind.window), None),
            frequencies={kind.name: kind.frequencies for kind in kinds},
            dtype=self.dtype,
            vocab_size=vocab_size,
            scratch_bytes=2 * max(spread, default=0) * int(self._cache_dtype.itemsize),
            block=self._block,
        )
        return TunedGraph(self.finish(), shape)

    def _unless_bidirectional(self, causal: Value, kind: Attention, q: Value, cache: Cache) -> Value:
        """In a bidirectional step, attend again over the cache that the causal kernel has just written.

        A mask on the kernel itself would put every step on its slow path. This branch runs for images alone.
        """
        mask = self._shared_input(f"mask.{kind.extent}", FLOAT, [f"queries.{kind.extent}", f"keys.{kind.extent}"])

        def again(b: Builder) -> Value:
            held = b.constant([0]), b.op("Shape", mask, start=1), b.constant([2])
            k, v = (b.cast(b.op("Slice", x, *held), self._cache_dtype, FLOAT) for x in cache.buffers)
            return b.cast(masked(b, kind, b.cast(q, self.dtype, FLOAT), k, v, mask), FLOAT, self._cache_dtype)

        return self.choose(self._shared_input("bidirectional", BOOL, []), again, lambda b: b.op("Identity", causal))

    def _unless_tiled(self, plain: Value, kind: Attention, q: Value, cache: Cache) -> Value:
        """In a tiled step the kernel is shown only the cache's new position, which it writes, and this branch attends.

        The branch reads the same memory through inputs of its own. It runs after the kernel, whose result it replaces.
        """
        if self._on_gpu or self.dtype != FLOAT or kind.window or kind.kv_heads > 1:
            return self.cast(plain, self._cache_dtype, self.dtype)
        shape: list[int | str] = ["tiles", 1, TILE, kind.head_size]
        k, v = (self._shared_input(f"tiles.{cache.first_index + n}", FLOAT, shape) for n in (0, 1))
        flag, mask = self._shared_input("tiled", BOOL, []), self._shared_input("mask.tiles", FLOAT, ["tiled_positions"])
        return self.choose(flag, lambda b: tiled(b, kind, q, k, v, mask), lambda b: b.op("Identity", plain))

    def _attention(self, kind: Attention, operands: list[Value], outputs: int) -> list[Value]:
        self._kinds[kind.name] = kind
        return self.node(
            "GroupQueryAttention",
            *operands,
            self._shared_input(f"last.{kind.extent}", INT32, ["batch"]),
            self._shared_input(f"longest.{kind.extent}", INT32, []),
            outputs=outputs,
            domain=MICROSOFT,
            num_heads=kind.heads,
            kv_num_heads=kind.kv_heads,
            scale=float(kind.scale),
            local_window_size=kind.window or -1,
        )

    def _for_cache(self, x: Value) -> Value:
        return self.cast(x, self.dtype, self._cache_dtype)

    def _shared_input(self, name: str, dtype: ir.DataType, shape: list[int | str]) -> Value:
        if name not in self._inputs:
            self._inputs[name] = self.input(name, dtype, shape)
        return self._inputs[name]
