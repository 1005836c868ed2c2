"""What a decoder asks of attention. A backend writes the nodes, and later fills the inputs that it gave them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from engine.arrays import Feed
from engine.kv_cache.config import CacheTensor
from engine.layers.builder import Value
from engine.layers.model import ModelBuilder

BLOCK_SIZE = 16
"""Positions in a block of the KV cache, unless a backend needs more. kernels.h calls it PAGE."""
Queries = Literal["all", "wanted"]
"""The tokens of a step that a layer runs on: every one, or those whose logits are wanted."""


@dataclass(frozen=True, eq=False)
class Attention:
    """A kind of layer."""

    name: str
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    frequencies: NDArray[np.float32]
    window: int = 0
    """0 for full attention."""


class Layer(NamedTuple):
    """One layer's operands, as they leave their projections."""

    kind: Attention
    queries: Queries
    qkv: Sequence[Value]
    """Only q, if the layer shares another's cache. k and v are those of all the step's tokens."""
    gains: Sequence[Value | None]
    """For the RMS norm of each one's heads."""

    def angles(self, b: ModelBuilder, dtype: ir.DataType | None = None) -> list[Value]:
        """The cosines and sines that rotate q and k, with a row for each of the step's tokens."""
        return [
            b.input(f"{name}.{self.kind.name}", dtype or b.dtype, ["tokens", self.kind.head_size // 2])
            for name in ("cos", "sin")
        ]


class Placement(NamedTuple):
    """Where one sequence's tokens of a step lie."""

    blocks: Mapping[int, Sequence[int]]
    """By window."""
    start: int
    end: int
    wanted: int
    bidirectional: bool = False


@dataclass(frozen=True)
class AttentionBackend(ABC):
    dtype: ir.DataType
    """That of the cache."""
    block_size: int = BLOCK_SIZE
    lengths: range | None = None
    """For a captured graph: the inputs' shapes and bounds then hold for every step whose longest sequence is in it."""

    @abstractmethod
    def tensors(self, kind: Attention, name: str) -> list[CacheTensor]:
        """One layer's cache."""

    @abstractmethod
    def attend(self, b: ModelBuilder, layer: Layer, cache: list[Value]) -> Value:
        """If writing gives the cache new values, they replace those in the list, for the layers that share it."""

    @abstractmethod
    def feed(self, layers: Sequence[tuple[Attention, Queries]], places: Sequence[Placement]) -> Feed:
        """The inputs that say where each token's key and value go, and what the queries see."""

    def scratch_bytes(self, kind: Attention, places: Sequence[Placement]) -> int:
        """What one layer takes while it runs, if that grows with the context."""
        return 0

    def position_scratch(self, kind: Attention) -> int:
        """Scratch bytes per token of context that remain even when the batch is split. The budget must hold them."""
        return 0

    def longest_context(self, kind: Attention, largest_tensor: int, queries: int) -> int | None:
        """On a device with a largest tensor, if a step may have so many queries that cannot be parted."""
        return None


def angles(kinds: Iterable[Attention], positions: Sequence[int]) -> Feed:
    """The inputs that `Layer.angles` declares."""
    feed, column = {}, np.array(positions, np.float32)[:, None]
    for kind in kinds:
        turned = column * kind.frequencies  # In float32, as in training.
        feed[f"cos.{kind.name}"], feed[f"sin.{kind.name}"] = np.cos(turned), np.sin(turned)
    return feed


def slots(blocks: Sequence[int], size: int, start: int, end: int) -> NDArray[np.int64]:
    """Where some positions lie, counting through the whole cache. `size` is that of a block."""
    if end - start < size:  # NumPy would take longer.
        return np.array([blocks[at // size] * size + at % size for at in range(start, end)], np.int64)
    first = start // size
    held = np.array(blocks[first : (end - 1) // size + 1], np.int64)
    return (held[:, None] * size + np.arange(size)).ravel()[start - first * size : end - first * size]
