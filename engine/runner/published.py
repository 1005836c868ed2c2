"""Runs the published decoder: one sequence at a time, and each run copies that sequence's caches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.config import Component
from engine.core.batch import Batch, Row
from engine.core.runner import RowResult, Runner
from engine.kv_cache.config import CacheConfig, CacheLimits, CacheTensor
from engine.kv_cache.storage import Storage
from engine.layers.attention.backend import BLOCK_SIZE, slots
from engine.layers.attention.standard import head_rows
from engine.runner.decoder import Decoder
from engine.runner.embedder import embed
from engine.runtime.devices.buffer import Buffer
from engine.runtime.session import Session
from engine.sampling.sampler import Logits


@dataclass(frozen=True)
class PublishedDecoder(Decoder):
    caches: tuple[CacheTensor, ...]

    def runner(self, sessions: Mapping[Component, Any], limits: CacheLimits) -> Runner:
        return PublishedRunner(sessions["decoder"], self.caches, sessions["embed_tokens"], self.vocab_size, limits)

    def scratch_bytes(self, limits: CacheLimits) -> int:
        return PublishedRunner.fit(self.caches, limits).scratch_bytes


class PublishedRunner(Runner):
    def __init__(
        self, session: Session, caches: Sequence[CacheTensor], embedder: Session, vocab_size: int, limits: CacheLimits
    ) -> None:
        self._session, self._embedder, self._vocab_size = session, embedder, vocab_size
        self._heads = {tensor.shape[0] // BLOCK_SIZE for tensor in caches}
        self.cache = self.fit(caches, limits)
        self._storage = Storage(session, caches, self.cache)
        self._binding = self._storage.binding()

    @staticmethod
    def fit(caches: Sequence[CacheTensor], limits: CacheLimits) -> CacheConfig:
        copied = sum(tensor.block_bytes for tensor in caches) // BLOCK_SIZE
        return CacheConfig.fit(caches, BLOCK_SIZE, limits, scratch=copied)

    def buffers(self) -> Mapping[CacheTensor, Buffer]:
        return self._storage.buffers

    def execute(self, batch: Batch) -> list[RowResult]:
        self._storage.copy(batch.copies)
        batch.on_launch()
        return [RowResult(self._run(row)) for row in batch.rows]

    def _run(self, row: Row) -> Logits:
        kept, places = max(1, row.wanted), slots(row.table.blocks[0], BLOCK_SIZE, 0, row.end)[None]
        # Most of its layers mask by position alone, so only this all-ones mask with plain positions is right.
        feed = {"attention_mask": np.ones_like(places), "position_ids": np.arange(row.start, row.end)[None]}
        feed |= {"num_logits_to_keep": np.array(kept), "past_length": np.array([row.start])}
        for heads in self._heads:
            rows = head_rows(places, heads)
            feed |= {f"past_rows.{heads}": rows[..., : row.start], f"new_rows.{heads}": rows[..., row.start :, None]}
        self._binding.feed(embed(self._embedder, [row]) | feed)
        logits = np.empty((1, kept, self._vocab_size), self._session.outputs["logits"].dtype.numpy())
        self._binding.receive("logits", logits)
        self._session.run_bound(self._binding)
        return logits[0, kept - row.wanted :].astype(np.float32, copy=False)
