"""Runs the published decoder as it is: one sequence a step, and each step copies its caches."""

from collections.abc import Sequence

import numpy as np

from engine.errors import StartupError
from engine.kv_cache.buffers import Buffers, Extent, Layout
from engine.layers.decoder import CacheShape
from engine.runner.base import Logits, Row, Snapshot
from engine.runner.embedder import embed
from engine.runner.model_runner import SavedCaches
from engine.runtime.memory import Budget, memory_on
from engine.runtime.session import Session

_PAST = "past_key_values."


class PublishedRunner:
    batches = False

    def __init__(
        self, session: Session, embedder: Session, budget: int, context: int, chunk: int, vocab_size: int
    ) -> None:
        self._session, self._embedder, self._vocab_size = session, embedder, vocab_size
        ports = {name.removeprefix(_PAST): port for name, port in session.inputs.items() if name.startswith(_PAST)}
        caches = []
        for name, port in ports.items():
            _, heads, _, size = port.shape
            if not (isinstance(heads, int) and isinstance(size, int)):
                raise StartupError(f"The decoder does not state the shape of {_PAST}{name}. Use another export.")
            caches.append(CacheShape(heads, size, sliding=False))
        self._names = list(ports)
        self._layout = Layout(caches, int(next(iter(ports.values())).dtype.itemsize))
        self._memory = memory_on(session.device)
        # A step holds a sequence's caches twice: as past and as present.
        self._position_bytes = 2 * self._layout.nbytes(1, Extent(256, 0)) // 256
        self.budget, self.chunk = Budget(budget), chunk
        self.context = min(context, budget // self._position_bytes)
        self._reserved: dict[int, int] = {}
        self._caches: dict[int, Buffers] = {}

    def reserve(self, slot: int, length: int) -> bool:
        more = max(0, length - self._reserved.get(slot, 0))
        if not self.budget.allows(more * self._position_bytes):
            return False
        self.budget.used += more * self._position_bytes
        self._reserved[slot] = self._reserved.get(slot, 0) + more
        return True

    def release(self, slot: int) -> None:
        self.budget.used -= self._reserved.pop(slot, 0) * self._position_bytes
        self._caches.pop(slot, None)

    def run(self, rows: Sequence[Row]) -> list[Logits]:
        return [self._step(row) for row in rows]

    def snapshot_bytes(self, slot: int, length: int) -> int:
        return self._layout.nbytes(1, Extent(length, 0))

    def snapshot(self, slot: int, length: int) -> Snapshot:
        return SavedCaches(self._cut(self._caches[slot], length), length)

    def restore(self, slot: int, snapshot: Snapshot, length: int) -> None:
        assert isinstance(snapshot, SavedCaches)
        self._caches[slot] = self._cut(snapshot.buffers, length)

    def _new(self, length: int) -> Buffers:
        return Buffers(self._layout, self._memory, 1, Extent(length, 0))

    def _cut(self, caches: Buffers, length: int) -> Buffers:
        """Buffers are never written twice, so one of the right length is shared and not copied."""
        if caches.capacity.full == length:
            return caches
        cut = self._new(length)
        cut.copy(0, caches, 0, cut.capacity)
        return cut

    def _step(self, row: Row) -> Logits:
        end, kept = row.start + len(row.ids), max(1, row.wanted)
        past = self._cut(self._caches[row.slot], row.start) if row.start else self._new(0)
        present = self._new(end)
        binding = self._session.binding()
        for name, before, after in zip(self._names, past.views(0, 1), present.views(0, 1), strict=True):
            binding.input_at(_PAST + name, *before)
            binding.output_at(f"present.{name}", *after)
        # Most of its layers mask by position alone, so only this all-ones mask with plain positions is right.
        places = {"attention_mask": np.ones((1, end), np.int64), "position_ids": np.arange(row.start, end)[None]}
        binding.feed(embed(self._embedder, [row]) | places | {"num_logits_to_keep": np.array(kept)})
        logits = np.empty((1, kept, self._vocab_size), self._session.outputs["logits"].dtype.numpy())
        binding.receive("logits", logits)
        self._session.run_bound(binding)
        self._caches[row.slot] = present
        return logits[0, kept - row.wanted :].astype(np.float32, copy=False)
