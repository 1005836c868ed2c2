"""Replays small steps as CUDA graphs: one launch in place of a thousand.

A graph is fixed in its shapes and addresses. So there is one for each size of step and each range of context lengths,
and a step is padded to the next size by repeating its last token. Every token is a sequence to the operator, which
stores all new keys before it attends. So drafts and short prompts fit the same graphs as decodes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from engine.arrays import Feed, Floats
from engine.core.batch import Row
from engine.core.runner import RowResult
from engine.kv_cache.config import CacheConfig
from engine.kv_cache.manager import BlockTable
from engine.kv_cache.storage import Storage
from engine.layers.attention.paged import HOST_INPUTS
from engine.layers.builder import FLOAT
from engine.layers.shortlist import shortlist_shapes
from engine.runtime.devices.base import Target
from engine.runtime.devices.buffer import RawBuffer, Shape, size_in_bytes
from engine.runtime.devices.cuda import CUDA
from engine.runtime.session import Binding, Session
from engine.sampling.sampler import Logits
from engine.sampling.scores import Shortlist

_SIZES = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64
_LEAST_LARGEST = 16  # One stream's longest draft fits.
_REACHES = 512, 4096, 32768
"""FlashAttention divides a sequence among its threads by the longest that a graph allows, not by its own length."""
_ALIGNMENT = 256


def with_fast_rows(sizes: Sequence[int], target: Target) -> list[int]:
    """So that padding never takes a step past the fast kernels' rows."""
    return sorted({*sizes, target.device.fast_rows(target) or sizes[0]})


def step_sizes(target: Target, running: int) -> list[int]:
    """Those that have graphs."""
    most = max(_LEAST_LARGEST, running)
    return [size for before, size in pairwise((0, *with_fast_rows(_SIZES, target))) if before < most]


def context_ranges(context: int) -> list[range]:
    """The lengths that share a graph."""
    ends = [*(reach for reach in _REACHES if reach < context), context]
    return [range(shorter + 1, end + 1) for shorter, end in pairwise((0, *ends))]


def shortlisted(
    rows: Sequence[Row],
    ids: NDArray[np.int64],
    logits: Floats,
    normalizers: NDArray[np.float64],
    hidden: Floats | None,
    fetch: Callable[[int], Logits],
) -> list[RowResult]:
    """The arrays have a row for each of the step's tokens, and `fetch` copies all of one token's logits."""
    order = np.lexsort((ids, -logits))
    ids, logits = np.take_along_axis(ids, order, axis=1), np.take_along_axis(logits, order, axis=1)
    results = []
    for row, end in zip(rows, accumulate(len(row.ids) for row in rows), strict=True):
        wanted = range(end - row.wanted, end)
        if np.isfinite(normalizers[wanted.start : end]).all():
            shortlists = [Shortlist(ids[n], logits[n], normalizers[n], partial(fetch, n)) for n in wanted]
            results.append(RowResult(None, shortlists, None if hidden is None else hidden[wanted.start : end]))
        else:  # The sampler says what is wrong.
            results.append(RowResult(np.stack([fetch(n) for n in wanted])))
    return results


class Packed:
    """Arrays that lie end to end on the host, so that one copy moves them all."""

    def __init__(self, like: Mapping[str, tuple[Shape, ir.DataType]]) -> None:
        self._like = like
        self._offsets: dict[str, int] = {}
        size = 0
        for name, (shape, dtype) in like.items():
            self._offsets[name] = size
            size += math.ceil(size_in_bytes(shape, dtype) / _ALIGNMENT) * _ALIGNMENT
        self.data = np.zeros(size, np.uint8)
        self.arrays: dict[str, NDArray[Any]] = {
            name: np.ndarray(shape, dtype.numpy(), self.data, self._offsets[name])
            for name, (shape, dtype) in like.items()
        }

    def view(self, name: str, buffer: RawBuffer) -> RawBuffer:
        """Where an array lies in a copy of the data."""
        return buffer.view(self._offsets[name], *self._like[name])


@dataclass(frozen=True)
class _Graph:
    id: int
    size: int
    lengths: range
    binding: Binding
    inputs: Packed
    outputs: Packed
    twins: Mapping[str, str]


class CapturedGraphs:
    """ONNX Runtime keeps graphs for the thread that captured them, and no other may use CUDA during a capture."""

    def __init__(
        self,
        session: Session,
        storage: Storage,
        cache: CacheConfig,
        vocab_size: int,
        hidden_size: int,
        feed: Callable[[Sequence[Row], range], Feed],
    ) -> None:
        """It overwrites the cache's first block. `feed` gives the inputs of one shape for a range of lengths."""
        self._session, self._storage, self._feed, self._vocab_size = session, storage, feed, vocab_size
        self._hidden_size = hidden_size
        sizes = step_sizes(session.target, cache.limits.running)
        row = Row(BlockTable({window: [0] for window in cache.blocks}), 0, [0], 1)
        kinds = [(size, lengths) for size in sizes for lengths in context_ranges(cache.context)]
        self._graphs = [self._planned(id, [row] * size, lengths) for id, (size, lengths) in enumerate(kinds, 1)]
        allocate = CUDA.allocate
        self._inputs = allocate((max(graph.inputs.data.size for graph in self._graphs),), ir.DataType.UINT8)
        self._outputs = allocate((max(graph.outputs.data.size for graph in self._graphs),), ir.DataType.UINT8)
        self._logits = allocate((sizes[-1], vocab_size), FLOAT)
        for graph in reversed(self._graphs):  # The largest first, so that the arena grows once.
            self._bind(graph)
            self._write_inputs(graph, [row] * graph.size)
            session.run_bound(graph.binding, graph.id)

    def replay(self, rows: Sequence[Row], on_launch: Callable[[], None]) -> list[RowResult] | None:
        """None if no graph takes so many tokens."""
        count, longest = sum(len(row.ids) for row in rows), max(row.end for row in rows)
        if not (graph := next((g for g in self._graphs if count <= g.size and longest in g.lengths), None)):
            return None
        tokens = [replace(row.part(at, at + 1), wanted=1) for row in rows for at in range(row.start, row.end)]
        self._write_inputs(graph, tokens + tokens[-1:] * (graph.size - count))
        on_launch()
        self._session.run_bound(graph.binding, graph.id)
        self._outputs.read(graph.outputs.data)
        outputs = graph.outputs.arrays
        ids, logits, normalizers = (outputs[name][:count] for name in ("top.ids", "top.logits", "normalizers"))
        hidden = outputs["hidden"][0].astype(np.float32) if self._hidden_size else None
        normalizers = np.logaddexp.reduce(normalizers, axis=1, dtype=np.float64)
        return shortlisted(rows, ids, logits, normalizers, hidden, self._row)

    def _planned(self, id: int, rows: Sequence[Row], lengths: range) -> _Graph:
        session, binding, feed = self._session, self._storage.binding(), self._feed(rows, lengths)
        binding.feed({name: feed.pop(name) for name in list(feed) if name.startswith(HOST_INPUTS)})
        # Here every token is wanted, so such inputs are copied only once.
        twins = {name: twin for name in feed if (twin := name.replace(".wanted", ".all")) != name and twin in feed}
        inputs = {name: (x.shape, session.inputs[name].dtype) for name, x in feed.items() if name not in twins}
        outputs: dict[str, tuple[Shape, ir.DataType]] = {
            name: ((len(rows), width), session.outputs[name].dtype)
            for name, width in shortlist_shapes(self._vocab_size).items()
        }
        if self._hidden_size:
            outputs["hidden"] = (1, len(rows), self._hidden_size), session.outputs["hidden"].dtype
        return _Graph(id, len(rows), lengths, binding, Packed(inputs), Packed(outputs), twins)

    def _bind(self, graph: _Graph) -> None:
        for name in graph.inputs.arrays:
            graph.binding.input(name, graph.inputs.view(name, self._inputs))
        for name, twin in graph.twins.items():
            graph.binding.input(name, graph.inputs.view(twin, self._inputs))
        for name in graph.outputs.arrays:
            graph.binding.output(name, graph.outputs.view(name, self._outputs))
        graph.binding.output("logits", self._logits.view(0, (1, graph.size, self._vocab_size), FLOAT))

    def _write_inputs(self, graph: _Graph, tokens: Sequence[Row]) -> None:
        feed = self._feed(tokens, graph.lengths)
        for name, array in graph.inputs.arrays.items():
            array[...] = feed[name]
        self._inputs.write(graph.inputs.data)

    def _row(self, index: int) -> Logits:
        row = np.empty(self._vocab_size, np.float32)
        self._logits.view(index * row.nbytes, row.shape, FLOAT).read(row)
        return row
