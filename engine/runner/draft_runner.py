"""Runs a drafter over the decoder's KV cache: one run for each drafted position, for all streams together."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from engine.arrays import Feed
from engine.core.runner import Runner
from engine.errors import GenerationFailed
from engine.kv_cache.config import CacheTensor
from engine.layers.attention.backend import Placement, angles
from engine.layers.drafter import DrafterSpec
from engine.runner.draft_capture import CapturedDrafts, Run, output_shapes
from engine.runner.model_runner import MOST_SCRATCH
from engine.runtime.devices.buffer import Buffer
from engine.runtime.session import Binding, Executable, Session
from engine.spec_decode.proposer import Stream


@dataclass(frozen=True)
class BuiltDrafter(Executable):
    spec: DrafterSpec


class DraftRunner:
    """It belongs to the core's thread."""

    def __init__(self, session: Session, spec: DrafterSpec, embedder: Session, decoder: Runner) -> None:
        self._session = session
        self._spec = spec
        self._embedder = embedder
        self._cache = decoder.cache
        self._buffers = _last_layers(spec, decoder.buffers())
        self._binding = self._bind_cache()
        self._graphs: CapturedDrafts | None = None

    def capture(self) -> None:
        """Capture graphs, if its target does. Call it on the thread that will draft."""
        if self._session.target.graph_capture:
            self._graphs = CapturedDrafts(self._session, self._spec, self._cache, self._bind_cache, self._feed)

    def draft(self, streams: Sequence[Stream], count: int) -> list[list[int]]:
        """Raises GenerationFailed."""
        backend, places = self._spec.backend, _placements(streams)
        if any(backend.scratch_bytes(kind, places) > MOST_SCRATCH for kind in self._spec.kinds):
            return [[] for _ in streams]
        tokens = [tokens for tokens, _ in islice(self.steps(streams), count)]
        return [list(draft) for draft in zip(*tokens, strict=True)]

    def steps(self, streams: Sequence[Stream]) -> Iterator[tuple[list[int], Feed]]:
        """Each stream's next draft token, and the graph's outputs, which the next run overwrites.

        The position does not advance, and drafts add no keys. So only the token and the state change between runs.
        """
        run = (self._graphs and self._graphs.prepare(streams)) or self._prepare(streams)
        tokens, rows = [stream.ids[-1] for stream in streams], np.arange(len(streams))
        state = np.array([[stream.hidden for stream in streams]])
        while True:
            embeddings = self._embedder.run_all({"input_ids": np.array([tokens])})["inputs_embeds"]
            outputs = run({"inputs_embeds": embeddings, "hidden": state})
            best = outputs["logits"].argmax(axis=1)  # It takes a NaN for the largest.
            if not np.isfinite(outputs["logits"][rows, best]).all():
                raise GenerationFailed("its logits are not finite")
            tokens, state = outputs["ids"][rows, best].tolist(), outputs["state"]
            yield tokens, outputs

    def _prepare(self, streams: Sequence[Stream]) -> Run:
        self._binding.feed(self._feed(streams, None))
        shapes = output_shapes(self._spec, len(streams))
        outputs: Feed = {name: np.empty(shape, dtype.numpy()) for name, (shape, dtype) in shapes.items()}
        for name, array in outputs.items():
            self._binding.receive(name, array)
        return partial(self._run, outputs)

    def _run(self, outputs: Feed, inputs: Feed) -> Feed:
        self._binding.feed(inputs)
        self._session.run_bound(self._binding)
        return outputs

    def _feed(self, streams: Sequence[Stream], lengths: range | None) -> Feed:
        """A query is rotated for the latest token's position, and sees what the position before it saw."""
        backend = replace(self._spec.backend, lengths=lengths) if lengths else self._spec.backend
        feed = angles(self._spec.kinds, [len(stream.ids) - 1 for stream in streams])
        feed |= backend.feed([(kind, "all") for kind in self._spec.kinds], _placements(streams))
        feed["rows.all"] = np.arange(len(streams))
        return {name: x for name, x in feed.items() if name in self._session.inputs}

    def _bind_cache(self) -> Binding:
        binding = self._session.binding()
        for name, buffer in self._buffers.items():
            binding.input(name, buffer)
        return binding


def _last_layers(spec: DrafterSpec, buffers: Mapping[CacheTensor, Buffer]) -> dict[str, Buffer]:
    """The cache of the decoder's last layer of each kind that has one, by the drafter's names for its inputs."""
    found: dict[str, Buffer] = {}
    for kind in spec.kinds:
        names = [tensor.name for tensor in spec.backend.tensors(kind, kind.name)]
        alike = [buffer for tensor, buffer in buffers.items() if tensor.window == kind.window]
        found |= dict(zip(names, alike[-len(names) :], strict=True))
    return found


def _placements(streams: Sequence[Stream]) -> list[Placement]:
    return [Placement(stream.blocks, len(stream.ids) - 2, len(stream.ids) - 1, 1) for stream in streams]
