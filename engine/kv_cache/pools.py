"""Slots in pools by capacity, so that memory follows use and one long chat does not enlarge every slot.

Sequences in one pool share buffers, and so can share a step. Every row that no slot holds is all zeros: a kernel may
read past a row's length, and a stale NaN there would spread.
"""

import contextlib
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field

from engine.errors import OutOfMemory
from engine.kv_cache.buffers import Buffers, Extent, Layout
from engine.runtime.memory import Budget, Memory

_GROWTH = 4


@dataclass(eq=False)
class Pool:
    capacity: Extent
    row_bytes: int
    buffers: Buffers | None = None
    rows: list["Slot | None"] = field(default_factory=list)

    @property
    def slots(self) -> list["Slot"]:
        return [slot for slot in self.rows if slot]


@dataclass(eq=False)
class Slot:
    pool: Pool
    row: int
    length: int = 0
    first: int = 0
    """The position at the front of the sliding caches."""
    written: int = 0
    """The greatest length so far."""

    @property
    def buffers(self) -> Buffers:
        assert self.pool.buffers
        return self.pool.buffers

    @property
    def held(self) -> Extent:
        return Extent(self.length, self.length - self.first)


class Pools:
    def __init__(
        self, layout: Layout, memory: Memory, budget: Budget, smallest: int, context: int, sliding: int, scratch: int
    ) -> None:
        """`sliding` is the most that a sliding cache holds, and `scratch` the bytes to count beside each position."""
        self._layout, self._memory, self._budget = layout, memory, budget

        def pool(capacity: int) -> Pool:
            extent = Extent(capacity, min(sliding, capacity))
            return Pool(extent, layout.nbytes(1, extent) + scratch * capacity)

        self.context = bisect_right(range(1, context + 1), budget.total, key=lambda size: pool(size).row_bytes)
        self._pools = []
        while smallest < self.context:
            self._pools.append(pool(smallest))
            smallest *= _GROWTH
        self._pools.append(pool(self.context))

    def place(self, slot: Slot | None, length: int) -> Slot | None:
        """A new slot, or the given one, in a pool that holds `length`. None if the budget has no room."""
        if slot and length <= slot.pool.capacity.full:
            return slot
        pool = self._pools[bisect_left(self._pools, length, key=lambda pool: pool.capacity.full)]
        if None not in pool.rows and not self._grow(pool):
            return None
        row = pool.rows.index(None)
        if slot is None:
            slot = pool.rows[row] = Slot(pool, row)
        else:
            left = slot.pool
            self._move(slot, pool, row)
            self._shrink(left)
        return slot

    def free(self, slot: Slot) -> None:
        if len(slot.pool.slots) > 1:
            self._vacate(slot)
        slot.pool.rows[slot.row] = None
        self._shrink(slot.pool)

    def gather(self, slots: Sequence[Slot]) -> None:
        """Make slots of one pool neighbors, so that one view holds them all and no other."""
        pool, rows = slots[0].pool, [slot.row for slot in slots]
        if max(rows) - min(rows) < len(slots):
            return
        places = [row for row in range(len(slots)) if row not in rows]
        for slot, row in zip((slot for slot in slots if slot.row >= len(slots)), places, strict=True):
            if other := pool.rows[row]:
                spare, vacated = (
                    Pool(other.held, 0, Buffers(self._layout, self._memory, 1, other.held), [None]),
                    slot.row,
                )
                self._move(other, spare, 0)
                self._move(slot, pool, row)
                self._move(other, pool, vacated)
            else:
                self._move(slot, pool, row)

    def _grow(self, pool: Pool) -> bool:
        # The old buffers live until the new ones are filled, so the budget must hold both.
        least = len(pool.rows) + 1
        if not self._budget.allows(least * pool.row_bytes):
            for other in self._pools:
                self._shrink(other, tight=True)
        for rows in (max(least, 2 * len(pool.rows)), least):
            if self._budget.allows(rows * pool.row_bytes):
                self._resize(pool, rows)
                return True
        return False

    def _shrink(self, pool: Pool, *, tight: bool = False) -> None:
        used = len(pool.slots)
        worthwhile = used < len(pool.rows) if tight else 4 * used <= len(pool.rows)
        if worthwhile and self._budget.allows(used * pool.row_bytes):
            with contextlib.suppress(OutOfMemory):  # Then it stays as large as it is.
                self._resize(pool, used)

    def _resize(self, pool: Pool, rows: int) -> None:
        slots, buffers = pool.slots, None
        if rows:
            buffers = Buffers(self._layout, self._memory, rows, pool.capacity, zeroed=True)
            for row, slot in enumerate(slots):
                buffers.copy(row, slot.buffers, slot.row, slot.held)
        for row, slot in enumerate(slots):
            slot.row = row
        self._budget.used += (rows - len(pool.rows)) * pool.row_bytes
        pool.buffers, pool.rows = buffers, [*slots, *[None] * (rows - len(slots))]

    def _move(self, slot: Slot, pool: Pool, row: int) -> None:
        assert pool.buffers
        pool.buffers.copy(row, slot.buffers, slot.row, slot.held)
        self._vacate(slot)
        slot.pool.rows[slot.row], pool.rows[row] = None, slot
        slot.pool, slot.row = pool, row

    def _vacate(self, slot: Slot) -> None:
        slot.buffers.zero(slot.row, Extent(*(min(slot.written, size) for size in slot.pool.capacity)))
