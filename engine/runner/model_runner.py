"""Runs our own decoder graph: ragged batches over caches that are written in place."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from engine.kv_cache.buffers import Buffers, Extent, Layout
from engine.kv_cache.cache_binding import CacheBinding
from engine.kv_cache.pools import Pool, Pools, Slot
from engine.layers.decoder import DecoderShape
from engine.runner import feeds
from engine.runner.base import Logits, Row, Snapshot
from engine.runner.embedder import embed
from engine.runtime.memory import Budget, memory_on
from engine.runtime.session import Session

_MARGIN = 16
"""Positions kept before the window, so that a prompt which differs in its last few tokens can reuse a snapshot."""


@dataclass(frozen=True)
class SavedCaches:
    buffers: Buffers
    length: int
    earliest: int = 0
    first: int = 0

    @property
    def nbytes(self) -> int:
        return self.buffers.nbytes


class ModelRunner:
    batches = True

    def __init__(
        self,
        session: Session,
        shape: DecoderShape,
        embedder: Session,
        budget: int,
        context: int,
        chunk: int,
        bucket: int,
    ) -> None:
        self._session, self._shape, self._embedder = session, shape, embedder
        self._layout = Layout(shape.caches, int(shape.cache_dtype.itemsize))
        self._memory = memory_on(session.device)
        self._kept = shape.window - 1 + _MARGIN if shape.window else context
        self.budget, self.chunk = Budget(budget), chunk
        sliding = self._kept + max(chunk, shape.block)
        self._pools = Pools(self._layout, self._memory, self.budget, bucket, context, sliding, shape.scratch_bytes)
        self.context = self._pools.context
        self._slots: dict[int, Slot] = {}
        self._bindings: weakref.WeakKeyDictionary[Buffers, CacheBinding] = weakref.WeakKeyDictionary()

    def reserve(self, slot: int, length: int) -> bool:
        if placed := self._pools.place(self._slots.get(slot), length):
            self._slots[slot] = placed
        return placed is not None

    def release(self, slot: int) -> None:
        if slot in self._slots:
            self._pools.free(self._slots.pop(slot))

    def run(self, rows: Sequence[Row]) -> list[Logits]:
        groups: dict[Pool, list[Row]] = {}
        for row in rows:
            groups.setdefault(self._slots[row.slot].pool, []).append(row)
        results: dict[int, Logits] = {}
        for group in groups.values():
            self._pools.gather([self._slots[row.slot] for row in group])
            group.sort(key=lambda row: self._slots[row.slot].row)
            results |= zip((row.slot for row in group), self._step(group), strict=True)
        return [results[row.slot][len(results[row.slot]) - row.wanted :] for row in rows]

    def snapshot_bytes(self, slot: int, length: int) -> int:
        return self._layout.nbytes(1, Extent(length, length - self._slots[slot].first))

    def snapshot(self, slot: int, length: int) -> Snapshot:
        held = self._slots[slot]
        extent = Extent(length, length - held.first)
        buffers = Buffers(self._layout, self._memory, 1, extent)
        buffers.copy(0, held.buffers, held.row, extent)
        earliest = held.first + self._kept - _MARGIN if held.first else 0
        return SavedCaches(buffers, length, earliest, held.first)

    def restore(self, slot: int, snapshot: Snapshot, length: int) -> None:
        assert isinstance(snapshot, SavedCaches)
        held = self._slots[slot]
        held.first, held.length, held.written = max(snapshot.first, length - self._kept), length, length
        held.buffers.copy(held.row, snapshot.buffers, 0, held.held, skip=held.first - snapshot.first)

    def _step(self, rows: list[Row]) -> Logits:
        """[rows, wanted, vocabulary], for rows that are neighbors in one pool."""
        slots, new = [self._slots[row.slot] for row in rows], len(rows[0].ids)
        for slot, row in zip(slots, rows, strict=True):
            slot.length = row.start
            if slot.held.sliding + new > slot.pool.capacity.sliding:
                self._slide(slot)
            slot.length += new
            slot.written = max(slot.written, slot.length)
        caches, held = self._bound(slots), [slot.held for slot in slots]
        wanted = max(row.wanted for row in rows) or int("any_wanted" not in self._session.inputs)
        feed = {"first_wanted": np.array([new - wanted]), "any_wanted": np.array(wanted > 0)}
        if self._shape.block:
            feed |= feeds.masks(self._shape, rows[0], held[0])
        mask = caches.arrange(slots[0].length, new)
        feed |= {"tiled": np.array(mask is not None), "mask.tiles": np.zeros(0, np.float32) if mask is None else mask}
        feed |= feeds.lengths(held if mask is None else [held[0]._replace(full=1)])
        feed |= embed(self._embedder, rows) | feeds.angles(self._shape, rows)
        caches.binding.feed({name: array for name, array in feed.items() if name in self._session.inputs})
        logits = np.empty((len(rows), wanted, self._shape.vocab_size), np.float32)
        caches.binding.receive("logits", logits)
        self._session.run_bound(caches.binding)
        return logits

    def _slide(self, slot: Slot) -> None:
        """Drop what no later position can see. It happens before a step, so the step itself can be rolled back."""
        kept = Extent(0, self._kept)
        spare = Buffers(self._layout, self._memory, 1, kept)
        spare.copy(0, slot.buffers, slot.row, kept, skip=slot.held.sliding - self._kept)
        slot.buffers.copy(slot.row, spare, 0, kept)
        slot.first = slot.length - self._kept

    def _bound(self, slots: list[Slot]) -> CacheBinding:
        buffers, rows = slots[0].buffers, range(slots[0].row, slots[-1].row + 1)
        if buffers not in self._bindings or self._bindings[buffers].rows != rows:
            self._bindings[buffers] = CacheBinding(self._session, buffers, rows)
        return self._bindings[buffers]
