"""All of a decoder's key and value caches for some number of sequences, in one allocation."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from engine.layers.decoder import CacheShape
from engine.runtime.memory import Memory

_ALIGNMENT = 256


class Extent(NamedTuple):
    """A number of positions: one for the full-attention caches, one for the sliding ones."""

    full: int
    sliding: int


@dataclass(frozen=True)
class Layout:
    caches: Sequence[CacheShape]
    item_bytes: int

    def sizes(self, rows: int, capacity: Extent) -> list[int]:
        sizes = (rows * c.heads * capacity[c.sliding] * c.head_size * self.item_bytes for c in self.caches)
        return [math.ceil(size / _ALIGNMENT) * _ALIGNMENT for size in sizes]

    def nbytes(self, rows: int, capacity: Extent) -> int:
        return sum(self.sizes(rows, capacity))


class Buffers:
    """Each cache is [rows, heads, capacity, head size]."""

    def __init__(self, layout: Layout, memory: Memory, rows: int, capacity: Extent, *, zeroed: bool = False) -> None:
        self.layout, self.capacity, self._memory = layout, capacity, memory
        *self._offsets, self.nbytes = accumulate(layout.sizes(rows, capacity), initial=0)
        self._block = memory.allocate(self.nbytes, zeroed=zeroed)

    def views(self, row: int, rows: int) -> Iterator[tuple[int, tuple[int, ...]]]:
        """The address and shape of a run of rows in each cache."""
        for offset, cache in zip(self._offsets, self.layout.caches, strict=True):
            shape = cache.heads, self.capacity[cache.sliding], cache.head_size
            yield self._block.address + offset + row * math.prod(shape) * self.layout.item_bytes, (rows, *shape)

    def copy(self, row: int, source: "Buffers", source_row: int, count: Extent, skip: int = 0) -> None:
        """Fill the front of a row from another, passing over the first `skip` positions of its sliding caches."""
        for (to, width, sliding), (start, _, _) in zip(self._heads(row), source._heads(source_row), strict=True):
            self._memory.move(to, start + skip * width * sliding, count[sliding] * width)

    def zero(self, row: int, count: Extent) -> None:
        for address, width, sliding in self._heads(row):
            self._memory.zero(address, count[sliding] * width)

    def _heads(self, row: int) -> Iterator[tuple[int, int, bool]]:
        """For each head of a row: its address, the bytes of one position, and whether it slides."""
        for (address, (_, heads, capacity, size)), cache in zip(self.views(row, 1), self.layout.caches, strict=True):
            width = size * self.layout.item_bytes
            for head in range(heads):
                yield address + head * capacity * width, width, cache.sliding
