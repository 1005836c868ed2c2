"""Replays a drafter's runs as CUDA graphs: one for each number of streams and each range of context lengths."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import onnx_ir as ir

from engine.arrays import Feed
from engine.kv_cache.config import CacheConfig
from engine.layers.attention.paged import HOST_INPUTS
from engine.layers.builder import FLOAT, INT32
from engine.layers.drafter import DrafterSpec
from engine.runner.graph_capture import Packed, context_ranges, with_fast_rows
from engine.runtime.devices.buffer import Shape
from engine.runtime.devices.cuda import CUDA
from engine.runtime.session import Binding, Session
from engine.spec_decode.proposer import Stream

Run = Callable[[Feed], Feed]
"""Takes the inputs that change from one drafted position to the next, and gives the outputs."""
_SIZES = 1, 2, 4, 8, 16


def output_shapes(spec: DrafterSpec, streams: int) -> dict[str, tuple[Shape, ir.DataType]]:
    candidates = streams, spec.candidates
    return {"state": ((1, streams, spec.hidden_size), FLOAT), "logits": (candidates, FLOAT), "ids": (candidates, INT32)}


@dataclass(frozen=True)
class _Graph:
    id: int
    size: int
    lengths: range
    binding: Binding
    inputs: Packed
    outputs: Packed


class CapturedDrafts:
    """As with the decoder's graphs, only the thread that captured them may replay them."""

    def __init__(
        self,
        session: Session,
        spec: DrafterSpec,
        cache: CacheConfig,
        bind_cache: Callable[[], Binding],
        feed: Callable[[Sequence[Stream], range], Feed],
    ) -> None:
        self._session = session
        self._spec = spec
        self._feed = feed
        self._graphs: list[_Graph] = []
        stream = Stream(None, [0, 0], 1, {window: [0] for window in cache.blocks})
        for size in (size for size in with_fast_rows(_SIZES, session.target) if size < 2 * cache.limits.running):
            for lengths in context_ranges(cache.context):
                self._graphs.append(self._planned(bind_cache(), [stream] * size, lengths))
        allocate = CUDA.allocate
        self._inputs = allocate((max(graph.inputs.data.size for graph in self._graphs),), ir.DataType.UINT8)
        self._outputs = allocate((max(graph.outputs.data.size for graph in self._graphs),), ir.DataType.UINT8)
        for graph in reversed(self._graphs):  # The largest first, so that the arena grows once.
            for name in graph.inputs.arrays:
                graph.binding.input(name, graph.inputs.view(name, self._inputs))
            for name in graph.outputs.arrays:
                graph.binding.output(name, graph.outputs.view(name, self._outputs))
            self._lay_out(graph, [stream])
            self._replay(graph, 1, {})

    def prepare(self, streams: Sequence[Stream]) -> Run | None:
        """None if no graph takes so many streams."""
        longest = max(len(stream.ids) - 1 for stream in streams)
        for graph in self._graphs:
            if len(streams) <= graph.size and longest in graph.lengths:
                self._lay_out(graph, streams)
                return partial(self._replay, graph, len(streams))
        return None

    def _planned(self, binding: Binding, streams: Sequence[Stream], lengths: range) -> _Graph:
        feed = self._feed(streams, lengths)
        binding.feed({name: feed.pop(name) for name in list(feed) if name.startswith(HOST_INPUTS)})
        outputs = output_shapes(self._spec, len(streams))
        inputs = dict.fromkeys(("inputs_embeds", "hidden"), outputs["state"])
        inputs |= {name: (x.shape, self._session.inputs[name].dtype) for name, x in feed.items()}
        return _Graph(len(self._graphs) + 1, len(streams), lengths, binding, Packed(inputs), Packed(outputs))

    def _lay_out(self, graph: _Graph, streams: Sequence[Stream]) -> None:
        padded = [*streams, *[streams[-1]] * (graph.size - len(streams))]
        for name, array in self._feed(padded, graph.lengths).items():
            if name in graph.inputs.arrays:
                graph.inputs.arrays[name][...] = array

    def _replay(self, graph: _Graph, streams: int, inputs: Feed) -> Feed:
        for name, array in inputs.items():
            graph.inputs.arrays[name][:, :streams] = array
        self._inputs.write(graph.inputs.data)
        self._session.run_bound(graph.binding, graph.id)
        self._outputs.read(graph.outputs.data)
        return {name: array[..., :streams, :] for name, array in graph.outputs.arrays.items()}
