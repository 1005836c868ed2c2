"""Runs a folder through onnxruntime-genai, which owns its graph and caches: one generator a sequence, one a step."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime_genai

from engine.config import Device
from engine.runner.base import Logits, Row, Snapshot
from engine.runtime.memory import Budget
from engine.runtime.session import translated

_GROWTH = 4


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
class _Slot:
    capacity: int = 0
    ids: list[int] = field(default_factory=list)
    generator: Any = None


class GenaiRunner:
    batches = False

    def __init__(
        self, session: GenaiSession, position_bytes: int, budget: int, context: int, chunk: int, bucket: int
    ) -> None:
        self._session, self._position_bytes, self._bucket = session, position_bytes, bucket
        self.budget, self.chunk = Budget(budget), chunk
        self.context = min(context, budget // position_bytes)
        self._slots: dict[int, _Slot] = {}

    def reserve(self, slot: int, length: int) -> bool:
        """A generator's capacity is fixed, so a sequence that outgrows one is read again into a larger one."""
        held = self._slots.get(slot, _Slot())
        if length <= held.capacity:
            return True
        capacity = self._bucket
        while capacity < length:
            capacity *= _GROWTH
        capacity = min(capacity, self.context)
        if not self.budget.allows(more := (capacity - held.capacity) * self._position_bytes):
            return False
        self.budget.used += more
        self._slots[slot] = _Slot(capacity, held.ids)
        return True

    def release(self, slot: int) -> None:
        self.budget.used -= self._slots.pop(slot, _Slot()).capacity * self._position_bytes

    def run(self, rows: Sequence[Row]) -> list[Logits]:
        return [self._step(row) for row in rows]

    def snapshot_bytes(self, slot: int, length: int) -> None:
        """genai cannot copy a cache, and can rewind only some models'."""

    def snapshot(self, slot: int, length: int) -> Snapshot:
        raise NotImplementedError

    def restore(self, slot: int, snapshot: Snapshot, length: int) -> None:
        raise NotImplementedError

    def _step(self, row: Row) -> Logits:
        held = self._slots[row.slot]
        assert row.start == len(held.ids) and row.wanted <= 1
        if held.generator is None:
            held.generator = self._session.generator(held.capacity)
            for start in range(0, row.start, self.chunk):
                self._session.run(held.generator, held.ids[start : start + self.chunk])
        held.ids += row.ids
        return self._session.run(held.generator, row.ids)[: row.wanted]
