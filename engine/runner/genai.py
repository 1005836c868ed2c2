"""Runs a folder through onnxruntime-genai, which owns its graph and caches: one generator for each sequence."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import onnx_ir as ir
import onnxruntime_genai

from engine.config import Device
from engine.core.batch import Batch, Row
from engine.kv_cache.config import CacheConfig, CacheTensor, Limits
from engine.kv_cache.manager import BlockTable
from engine.runner.base import Logits
from engine.runtime.session import translated

_GROWTH = 4
_BLOCK_SIZE = 16


class GenaiSession:
    """The loaded model. It keeps the same accounts as a Session."""

    def __init__(self, folder: Path, device: Device, threads: int, weight_bytes: int) -> None:
        self.device, self.weight_bytes = device, weight_bytes
        self.seconds, self.runs = 0.0, 0
        with translated("decoder"):
            config = onnxruntime_genai.Config(str(folder))
            if device == "cpu":
                config.clear_providers()
            config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
            self._model = onnxruntime_genai.Model(config)

    def generator(self, capacity: int) -> Any:
        with translated("decoder"):
            parameters = onnxruntime_genai.GeneratorParams(self._model)
            parameters.set_search_options(max_length=capacity, batch_size=1, num_beams=1)
            return onnxruntime_genai.Generator(self._model, parameters)

    def run(self, generator: Any, ids: Sequence[int]) -> Logits:
        """[1, vocabulary], for the last position. genai's own search is never called."""
        start = time.perf_counter()
        with translated("decoder"):
            generator.append_tokens(np.array(ids, np.int32))
            logits = np.array(generator.get_logits(), np.float32).reshape(1, -1)
        self.seconds += time.perf_counter() - start
        self.runs += 1
        return logits


@dataclass
class _Held:
    capacity: int = 0
    ids: list[int] = field(default_factory=list)
    generator: Any = None


class GenaiRunner:
    """genai cannot share a cache, and can rewind only some models'. So the blocks only count its memory."""

    def __init__(self, session: GenaiSession, position_bytes: int, bucket: int, limits: Limits) -> None:
        self._session, self._bucket = session, bucket
        counted = CacheTensor("", (_BLOCK_SIZE, position_bytes), ir.DataType.UINT8)
        self.cache = replace(CacheConfig.fit([counted], _BLOCK_SIZE, limits), capacity=self._capacity)
        self._held: WeakKeyDictionary[BlockTable, _Held] = WeakKeyDictionary()  # Each goes when its sequence leaves.

    def execute(self, batch: Batch) -> list[Logits]:
        return [self._run(row) for row in batch.rows]

    def _capacity(self, length: int) -> int:
        capacity = self._bucket
        while capacity < length:
            capacity *= _GROWTH
        return min(capacity, self.cache.context)

    def _run(self, row: Row) -> Logits:
        """A generator's capacity is fixed, so a sequence that outgrows one is read again into a larger one."""
        held, chunk = self._held.setdefault(row.table, _Held()), self.cache.limits.chunk
        capacity = min(len(row.table.blocks[0]) * _BLOCK_SIZE, self.cache.context)
        if capacity > held.capacity or len(held.ids) != row.start:
            held.capacity, held.ids, held.generator = 0, held.ids[: row.start], None
            held.generator = self._session.generator(capacity)
            for start in range(0, row.start, chunk):
                self._session.run(held.generator, held.ids[start : start + chunk])
        held.capacity, held.ids = capacity, [*held.ids, *row.ids]
        return self._session.run(held.generator, row.ids)[: row.wanted]
