"""Drives a runner that no scheduler has yet, for warm-ups, probes and measurements."""

from collections.abc import Sequence

import numpy as np

from engine.core.batch import Batch, Row
from engine.core.runner import RowResult, Runner
from engine.errors import GenerationFailed
from engine.kv_cache.manager import BlockTable, KVCacheManager
from engine.sampling.sampler import Logits
from engine.sampling.scores import Shortlist


class DummyRun:
    def __init__(self, runner: Runner) -> None:
        self._runner, self._manager = runner, KVCacheManager(runner.cache)

    def table(self) -> BlockTable:
        """For a new sequence."""
        return self._manager.empty_table()

    def step(self, rows: Sequence[Row]) -> Sequence[RowResult]:
        """The tuned and the published decoder also take several rows of one sequence, in order."""
        starts, ends = {row.table: row.start for row in reversed(rows)}, {row.table: row.end for row in rows}
        if not all(self._manager.extend(table, starts[table], end) for table, end in ends.items()):
            raise ValueError("The cache is too small for these rows.")
        return self._runner.execute(Batch(rows))

    def run(self, rows: Sequence[Row]) -> Logits:
        """The rows' logits, one after the other. Raises GenerationFailed if a shortlist disagrees with them."""
        results = self.step(rows)
        for result in results:
            for shortlist in result.shortlists:
                _verify(shortlist)
        parts = [result.all_logits() for result in results]
        return np.concatenate([part for part in parts if len(part)] or parts[:1])


def _verify(shortlist: Shortlist) -> None:
    row, ids, normalizer = shortlist.fetch(), shortlist.ids, shortlist.normalizer
    if not (
        0 <= ids.min() <= ids.max() < len(row)
        and len(set(ids)) == len(ids)
        and np.array_equal(row[ids], shortlist.logits)
        and np.array_equal(np.sort(row)[::-1][: len(ids)], shortlist.logits)
        and (normalizer is None or abs(np.logaddexp.reduce(row, dtype=np.float64) - normalizer) < 1e-3)
    ):
        raise GenerationFailed("the likeliest tokens that it picks are not those of its logits")
