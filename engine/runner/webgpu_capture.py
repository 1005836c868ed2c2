"""Replays decodes as WebGPU's captured graphs, which spare the host a thousand operators' work in each step.

A graph is fixed in its shapes and buffers, and keeps its activations to itself. A capture costs only two runs, on any
thread. So a step is captured when its shapes come up for the second time, and the least recently used graphs give way.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from engine.arrays import Feed
from engine.core.batch import Row
from engine.core.runner import RowResult
from engine.kv_cache.storage import Storage
from engine.layers.builder import FLOAT
from engine.layers.shortlist import read_summary, summary_width
from engine.runner.graph_capture import shortlisted
from engine.runtime.devices.buffer import Shape
from engine.runtime.devices.webgpu import OpaqueBuffer
from engine.runtime.session import Binding, Session

MOST_TOKENS = 64
_MOST_GRAPHS = 32
_MOST_BYTES = 512e6
"""For the graphs' activations together."""
_LOGITS_COPIES = 6
"""The head's result, its soft cap and the shortlist's nodes each hold a row."""
_UNCAPTURED = -1


@dataclass
class _Graph:
    bytes: int
    binding: Binding
    inputs: dict[str, OpaqueBuffer]
    logits: OpaqueBuffer
    summary: OpaqueBuffer
    id: int = _UNCAPTURED
    sent: Feed = field(default_factory=dict)
    """What the inputs hold."""


class WebGpuGraphs:
    def __init__(
        self,
        session: Session,
        storage: Storage,
        vocab_size: int,
        hidden_size: int,
        feed: Callable[[Sequence[Row]], Feed],
        scratch_bytes: Callable[[Sequence[Row]], int],
    ) -> None:
        self._session = session
        self._storage = storage
        self._vocab_size = vocab_size
        self._hidden_size = hidden_size
        self._feed = feed
        self._scratch_bytes = scratch_bytes
        self._graphs: OrderedDict[tuple[Shape, ...], _Graph] = OrderedDict()
        self._ids = itertools.count(1)

    def replay(self, rows: Sequence[Row], on_launch: Callable[[], None]) -> list[RowResult] | None:
        """None for a step with a prompt in it, and for one that is too large."""
        tokens = sum(len(row.ids) for row in rows)
        if tokens > MOST_TOKENS or any(row.wanted < len(row.ids) for row in rows):
            return None
        scratch = self._scratch_bytes(rows)
        size = scratch + _LOGITS_COPIES * 4 * tokens * self._vocab_size
        if scratch > _MOST_BYTES / 2 or size > _MOST_BYTES:
            return None
        feed = self._feed(rows)
        on_launch()
        with self._session.device.calling(self._session.name):
            graph = self._graph(feed, tokens, size)
            for name, array in feed.items():
                if name not in graph.sent or not np.array_equal(array, graph.sent[name]):
                    graph.inputs[name].write(array)
                    graph.sent[name] = array
            self._session.run_bound(graph.binding, graph.id)
            summary = graph.summary.read()
        logits = cache(graph.logits.read)
        return shortlisted(rows, *read_summary(summary, self._vocab_size), lambda n: logits()[0, n].copy())

    def _graph(self, feed: Feed, tokens: int, size: int) -> _Graph:
        shapes = tuple(array.shape for array in feed.values())
        if graph := self._graphs.get(shapes):
            self._graphs.move_to_end(shapes)
            if graph.id == _UNCAPTURED:
                graph.id = next(self._ids)
            return graph
        self._make_room(size)
        graph = self._graphs[shapes] = _Graph(
            size,
            self._storage.binding(),
            {name: OpaqueBuffer(array.shape, self._session.inputs[name].dtype) for name, array in feed.items()},
            OpaqueBuffer((1, tokens, self._vocab_size), FLOAT),
            OpaqueBuffer((tokens, summary_width(self._vocab_size) + self._hidden_size), FLOAT),
        )
        for name, buffer in graph.inputs.items():
            graph.binding.input(name, buffer)
        graph.binding.output("logits", graph.logits)
        graph.binding.output("summary", graph.summary)
        return graph

    def _make_room(self, size: int) -> None:
        graphs = self._graphs
        while graphs and (len(graphs) >= _MOST_GRAPHS or size + sum(g.bytes for g in graphs.values()) > _MOST_BYTES):
            _, oldest = graphs.popitem(last=False)
            if oldest.id != _UNCAPTURED:
                self._session.release_graph(oldest.id)
