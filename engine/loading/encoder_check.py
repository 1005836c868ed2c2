"""An encoder gets our kernels only if it then agrees with its untouched graph, on the media of its warm-up."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.config import Component
from engine.inputs.tokenizer import Tokenizer
from engine.loading import isolation
from engine.loading.probe import ROUNDED, within
from engine.loading.verdicts import Verdict, first_passing, verdict_path
from engine.models.family import Family
from engine.runner.base import Logits
from engine.runtime.graph import Graph, Target
from engine.runtime.session import Session

Feed = Mapping[str, NDArray[Any]]


class _Candidate(NamedTuple):
    component: Component
    target: Target

    def __str__(self) -> str:
        return f"{self.component} {self.target}"


@dataclass
class _Recorder:
    session: Session
    feeds: list[Feed] = field(default_factory=list)
    outputs: list[NDArray[Any]] = field(default_factory=list)

    def run(self, feed: Feed) -> NDArray[Any]:
        self.outputs.append(self.session.run(feed))
        self.feeds.append(feed)
        return self.outputs[-1]


def check_encoder(
    family: Family, component: Component, target: Target, tokenizer: Callable[[], Tokenizer], threads: int
) -> Verdict[Graph]:
    first = family.graph(component, target)
    if not first.kernels:
        return Verdict(first, ())

    def build(candidate: _Candidate) -> Graph:
        return first if candidate.target == target else family.graph(*candidate)

    def examine(graph: Graph) -> str:
        if graph is not first:
            return "it has the stock kernels"
        untouched = family.graph(component, Target("cpu", target.precision))
        recorder = _Recorder(Session(component, untouched, "cpu", threads))
        processor = family.multimodal(tokenizer(), {component: recorder})
        assert processor
        processor.warm_up()
        found = isolation.try_out(partial(_replay, component, graph, threads, recorder.feeds), graph, "cpu")
        return f"its kernels are within {within(found, _rows(recorder.outputs), ROUNDED):.1g} of the untouched graph"

    candidates = [_Candidate(component, target), _Candidate(component, replace(target, kernels=None))]
    return first_passing(verdict_path(family, component, target, ""), candidates, build, examine)


def _replay(component: Component, graph: Graph, threads: int, feeds: Sequence[Feed]) -> Logits:
    return _rows(list(map(Session(component, graph, "cpu", threads).run, feeds)))


def _rows(outputs: Sequence[NDArray[Any]]) -> Logits:
    """One row for each run, since a padded token's own row may be all zeros."""
    return np.concatenate([output.reshape(1, -1) for output in outputs], axis=1, dtype=np.float32)
