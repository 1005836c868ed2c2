"""The seam between the engine's core and a decoder."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from engine.core.batch import Batch, Row
from engine.kv_cache.config import CacheConfig
from engine.kv_cache.manager import BlockTable, KVCacheManager

Logits = NDArray[np.float32]


class Runner(Protocol):
    """It belongs to the core's thread."""

    cache: CacheConfig

    def execute(self, batch: Batch) -> list[Logits]:
        """[wanted, vocabulary] for each row. After a failure, the same rows may be run again."""


class Rehearsal:
    """Drives a runner that no scheduler has yet, for warm-ups, probes and measurements."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._manager = runner, KVCacheManager(runner.cache)

    def table(self) -> BlockTable:
        """For a new sequence."""
        return BlockTable({window: [] for window in self._manager.pools})

    def run(self, rows: Sequence[Row]) -> Logits:
        """The rows' logits, one after the other."""
        if not all(self._manager.extend(row.table, row.start, row.end) for row in rows):
            raise ValueError("The cache is too small for these rows.")
        return np.concatenate(self._runner.execute(Batch(rows)))
