"""Runs the tuned decoder: one pass over the weights for all the prompts, decodes and drafts of a batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from engine.arrays import Feed
from engine.config import Component
from engine.core.batch import Batch, Row
from engine.core.runner import Capabilities, RowResult, Runner
from engine.kv_cache.config import CacheConfig, CacheLimits, CacheTensor
from engine.kv_cache.storage import Storage
from engine.layers.attention.backend import AttentionBackend, Placement, angles
from engine.layers.decoder import DecoderSpec
from engine.layers.shortlist import shortlist_shapes
from engine.runner.decoder import Decoder
from engine.runner.embedder import embed
from engine.runner.graph_capture import CapturedGraphs, step_sizes
from engine.runner.webgpu_capture import MOST_TOKENS, WebGpuGraphs
from engine.runtime.devices.base import Target
from engine.runtime.devices.buffer import Buffer
from engine.runtime.session import Session
from engine.sampling.scores import Shortlist

MOST_SCRATCH = 256e6
"""A batch whose attention would take more bytes is run in parts. Our own operator never does."""
_FOR_OTHERS = 8
"""Reserve 1/8 of the budget for other requests, if the longest sequence's scratch would take all that is left."""


@dataclass(frozen=True)
class TunedDecoder(Decoder):
    spec: DecoderSpec

    def runner(self, sessions: Mapping[Component, Any], limits: CacheLimits) -> Runner:
        return ModelRunner(sessions["decoder"], self.spec, sessions["embed_tokens"], self.vocab_size, limits)

    def scratch_bytes(self, limits: CacheLimits) -> int:
        return ModelRunner.fit(self.spec, limits).scratch_bytes

    def attention_spec(self) -> DecoderSpec:
        return self.spec


class ModelRunner(Runner):
    def __init__(
        self, session: Session, spec: DecoderSpec, embedder: Session, vocab_size: int, limits: CacheLimits
    ) -> None:
        self._session, self._spec, self._embedder, self._vocab_size = session, spec, embedder, vocab_size
        self._kinds = spec.kinds
        widths = {"logits": vocab_size}
        if spec.hidden_size:
            widths["hidden"] = spec.hidden_size
        if session.kernels:
            widths |= dict.fromkeys(("top.ids", "top.logits"), shortlist_shapes(vocab_size)["top.ids"])
        self._outputs = {name: (width, session.outputs[name].dtype.numpy()) for name, width in widths.items()}
        self.cache = self.fit(spec, limits)
        self.capabilities = Capabilities(edges=_edges(session.target, limits.running))
        self._storage = Storage(session, spec.caches, self.cache)
        self._binding = self._storage.binding()
        self._graphs: CapturedGraphs | WebGpuGraphs | None = None

    @staticmethod
    def fit(spec: DecoderSpec, limits: CacheLimits) -> CacheConfig:
        if largest := limits.largest_tensor:
            longest = (spec.backend.longest_context(kind, largest, limits.longest_item) for kind in spec.kinds)
            limits = replace(limits, context=min([limits.context, *filter(None, longest)]))
        scratch = max(spec.backend.position_scratch(kind) for kind in spec.kinds)
        fit, context = partial(CacheConfig.fit, spec.caches, spec.backend.block_size, scratch=scratch), limits.context
        if scratch and any(tensor.window for tensor in spec.caches):  # Or all streams would share one's window.
            context = fit(replace(limits, budget=limits.budget - limits.budget // _FOR_OTHERS)).context
        return replace(fit(replace(limits, context=context)), limits=limits)

    def capture(self) -> None:
        def feed(rows: Sequence[Row], lengths: range) -> Feed:
            return self._feed(rows, replace(self._spec.backend, lengths=lengths))

        session, sizes = self._session, (self._vocab_size, self._spec.hidden_size)
        if session.target.graph_capture and session.device.captures_on_demand:
            unpadded = partial(self._feed, backend=self._spec.backend)
            self._graphs = WebGpuGraphs(session, self._storage, *sizes, unpadded, self._scratch_bytes)
        elif session.target.graph_capture:
            self._graphs = CapturedGraphs(session, self._storage, self.cache, *sizes, feed)

    def buffers(self) -> Mapping[CacheTensor, Buffer]:
        return self._storage.buffers

    def execute(self, batch: Batch) -> Sequence[RowResult]:
        self._storage.copy(batch.copies)
        if self._graphs and (results := self._graphs.replay(batch.rows, batch.on_launch)):
            return results
        return self._run_in_parts(batch.rows, batch.on_launch)

    def _run_in_parts(self, rows: Sequence[Row], on_launch: Callable[[], None]) -> list[RowResult]:
        if (scratch := self._scratch_bytes(rows)) <= MOST_SCRATCH and self._logits_fit(rows):
            return self._run(rows, on_launch)
        if len(rows) > 1:
            half = len(rows) // 2
            return self._run_in_parts(rows[:half], on_launch) + self._run_in_parts(rows[half:], on_launch)
        (row,) = rows
        middle = (row.start + row.end) // 2
        first, second = row.part(row.start, middle), row.part(middle, row.end)
        # A lone row is cut only if that helps: its context may be what takes the memory.
        if len(row.ids) == 1 or row.bidirectional or self._scratch_bytes([second]) >= 0.75 * scratch:
            return self._run(rows, on_launch)
        halves = self._run_in_parts([first], on_launch) + self._run_in_parts([second], on_launch)
        hidden = [half.hidden for half in halves if half.hidden is not None]
        logits = np.concatenate([half.all_logits() for half in halves])
        return [RowResult(logits, hidden=np.concatenate(hidden) if hidden else None)]

    def _logits_fit(self, rows: Sequence[Row]) -> bool:
        largest = self._session.device.largest_tensor
        return not largest or 4 * self._vocab_size * sum(row.wanted for row in rows) <= largest

    def _scratch_bytes(self, rows: Sequence[Row]) -> int:
        places = _placements(rows)
        return max(self._spec.backend.scratch_bytes(kind, places) for kind in self._kinds)

    def _run(self, rows: Sequence[Row], on_launch: Callable[[], None]) -> list[RowResult]:
        edges = list(accumulate((row.wanted for row in rows), initial=0))
        if not edges[-1] and self._spec.always_wants:
            rows = [*rows[:-1], replace(rows[-1], wanted=1)]
        self._binding.feed(self._feed(rows, self._spec.backend))
        wanted, outputs = sum(row.wanted for row in rows), {}
        for name, (width, dtype) in self._outputs.items():
            outputs[name] = np.empty((wanted, width), dtype)
            self._binding.receive(name, outputs[name][None])
        on_launch()
        self._session.run_bound(self._binding)
        return _results(outputs, edges)

    def _feed(self, rows: Sequence[Row], backend: AttentionBackend) -> Feed:
        """The tokens' embeddings, and where they lie: in the batch, in their sequences and in the cache."""
        places = _placements(rows)
        positions: list[int] = []
        wanted: list[int] = []
        for place in places:
            positions += range(place.start, place.end)
            wanted += range(len(positions) - place.wanted, len(positions))
        feed = angles(self._kinds, positions) | backend.feed(self._spec.attention, places)
        feed["rows.wanted"] = np.array(wanted, np.int64)
        if "rows.all" in self._session.inputs:
            feed["rows.all"] = np.arange(len(positions))
        return embed(self._embedder, rows) | {name: x for name, x in feed.items() if name in self._session.inputs}


def _edges(target: Target, running: int) -> tuple[int, ...]:
    """The fast kernels' rows, and the largest captured graph."""
    edges = [rows] if (rows := target.device.fast_rows(target)) else []
    if target.graph_capture:
        edges.append(MOST_TOKENS if target.device.captures_on_demand else step_sizes(target, running)[-1])
    return tuple(edges)


def _results(outputs: Feed, edges: Sequence[int]) -> list[RowResult]:
    """`edges` part the wanted positions among the rows."""
    logits, shortlists = outputs["logits"], []
    if "top.ids" in outputs and np.isfinite(outputs["top.logits"]).all():  # Otherwise the sampler says what is wrong.
        lists = enumerate(zip(outputs["top.ids"], outputs["top.logits"], strict=True))
        shortlists = [Shortlist(ids, top, None, partial(logits.__getitem__, n)) for n, (ids, top) in lists]
    hidden = outputs["hidden"].astype(np.float32, copy=False) if "hidden" in outputs else None
    return [
        RowResult(logits[start:end], shortlists[start:end], None if hidden is None else hidden[start:end])
        for start, end in pairwise(edges)
    ]


def _placements(rows: Sequence[Row]) -> list[Placement]:
    return [Placement(row.table.blocks, row.start, row.end, row.wanted, row.bidirectional) for row in rows]
