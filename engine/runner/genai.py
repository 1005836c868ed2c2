"""Runs a folder through onnxruntime-genai, which owns its graph and caches: one generator for each sequence."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import onnx_ir as ir
import onnxruntime_genai

from engine.config import Component
from engine.core.batch import Batch, Row
from engine.core.runner import Capabilities, RowResult, Runner
from engine.kv_cache.config import CacheConfig, CacheLimits, CacheTensor
from engine.kv_cache.manager import BlockTable
from engine.layers.attention.backend import BLOCK_SIZE
from engine.runner.decoder import Decoder
from engine.runtime.session import BaseSession
from engine.sampling.sampler import Logits

_GROWTH = 4


@dataclass(frozen=True)
class GenaiDecoder(Decoder):
    folder: Path
    position_bytes: int
    """What one position takes in the caches."""
    bucket: int
    """The least capacity of a generator."""

    def open(self, threads: int, memory_limit: int | None = None) -> "GenaiSession":
        return GenaiSession(self, threads)

    def runner(self, sessions: Mapping[Component, Any], limits: CacheLimits) -> Runner:
        return GenaiRunner(sessions["decoder"], self.position_bytes, self.bucket, limits)


class GenaiSession(BaseSession):
    def __init__(self, decoder: GenaiDecoder, threads: int) -> None:
        super().__init__(decoder.name, decoder.graph, decoder.target)
        with self.device.calling(self.name):
            config = onnxruntime_genai.Config(str(decoder.folder))
            if self.device.type == "cpu":
                config.clear_providers()
            config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
            self._native = onnxruntime_genai.Model(config)

    def generator(self, capacity: int) -> Any:
        with self.device.calling(self.name):
            parameters = onnxruntime_genai.GeneratorParams(self._native)
            parameters.set_search_options(max_length=capacity, batch_size=1, num_beams=1)
            return onnxruntime_genai.Generator(self._native, parameters)

    def run(self, generator: Any, ids: Sequence[int]) -> Logits:
        """[1, vocabulary], for the last position. genai's own search is never called."""
        with self._running():
            generator.append_tokens(np.array(ids, np.int32))
            return np.array(generator.get_logits(), np.float32).reshape(1, -1)


@dataclass
class _Held:
    capacity: int = 0
    ids: list[int] = field(default_factory=list)
    generator: Any = None


class GenaiRunner(Runner):
    """genai cannot share a cache, and can rewind only some models'. So the blocks only count its memory."""

    capabilities = Capabilities(many_logits=False)

    def __init__(self, session: GenaiSession, position_bytes: int, bucket: int, limits: CacheLimits) -> None:
        self._session, self._bucket = session, bucket
        counted = CacheTensor("", (BLOCK_SIZE, position_bytes), ir.DataType.UINT8)
        cache = CacheConfig.fit([counted], BLOCK_SIZE, replace(limits, prefix_bytes=0))
        self.cache = replace(cache, reserve=self._capacity)
        self._held: WeakKeyDictionary[BlockTable, _Held] = WeakKeyDictionary()  # Each goes when its sequence leaves.

    def execute(self, batch: Batch) -> list[RowResult]:
        batch.on_launch()
        return [RowResult(self._run(row)) for row in batch.rows]

    def _capacity(self, length: int) -> int:
        capacity = self._bucket
        while capacity < length:
            capacity *= _GROWTH
        return min(capacity, self.cache.context)

    def _run(self, row: Row) -> Logits:
        """A generator's capacity is fixed, so a sequence that outgrows one is read again into a larger one."""
        held, chunk = self._held.setdefault(row.table, _Held()), self.cache.limits.chunk
        capacity = min(len(row.table.blocks[0]) * BLOCK_SIZE, self.cache.context)
        if capacity > held.capacity or len(held.ids) != row.start:
            held.capacity, held.ids, held.generator = 0, held.ids[: row.start], None
            held.generator = self._session.generator(capacity)
            for start in range(0, row.start, chunk):
                self._session.run(held.generator, held.ids[start : start + chunk])
        held.capacity, held.ids = capacity, [*held.ids, *row.ids]
        return self._session.run(held.generator, row.ids)[: row.wanted]
