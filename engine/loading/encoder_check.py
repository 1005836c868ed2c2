"""An encoder gets our kernels, or a GPU, only if it then agrees with its untouched graph on its warm-up's media."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.config import Component, Device
from engine.inputs.tokenizer import Tokenizer
from engine.loading import isolation
from engine.loading.placement import exact
from engine.loading.plan import Plan
from engine.loading.probe import ROUNDED, within
from engine.loading.verdicts import Verdict, first_passing, verdict_path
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


def check_encoder(plan: Plan, component: Component, tokenizer: Callable[[], Tokenizer]) -> Verdict[Graph]:
    """On the CPU the stock kernels are always left. On a GPU none may be chosen."""
    family, target = plan.family, plan.targets[component]
    try:
        first = family.graph(component, target)
    except (KeyError, TypeError, ValueError) as error:
        if not target.kernels:
            raise
        note = f"Passed over the {component} {target}: its graph is not as expected ({error!r})."
        return Verdict(family.graph(component, replace(target, kernels=None)), (note,))
    if component not in family.encoders or not (first.kernels or target.device == "gpu"):
        return Verdict(first, ())

    def build(candidate: _Candidate) -> Graph:
        return first if candidate.target == target else family.graph(*candidate)

    def examine(graph: Graph) -> str:
        if graph is not first:
            return "it has the stock kernels"
        recorder = _Recorder(Session(component, family.graph(component, exact(target)), "cpu", plan.threads))
        processor = family.multimodal(tokenizer(), {component: recorder})
        assert processor
        processor.warm_up()
        replay = partial(_replay, component, graph, target.device, plan.threads, recorder.feeds)
        gap = within(isolation.try_out(replay, graph, target.device), _rows(recorder.outputs), ROUNDED)
        return f"its kernels are within {gap:.1g} of the untouched graph's on the CPU"

    candidates = [_Candidate(component, each) for each in dict.fromkeys([target, replace(target, kernels=None)])]
    return first_passing(verdict_path(family, component, target, plan.gpu), candidates, build, examine)


def _replay(component: Component, graph: Graph, device: Device, threads: int, feeds: Sequence[Feed]) -> Logits:
    return _rows(list(map(Session(component, graph, device, threads).run, feeds)))


def _rows(outputs: Sequence[NDArray[Any]]) -> Logits:
    """One row in all, since a padded token's own row may be all zeros."""
    return np.concatenate([output.reshape(1, -1) for output in outputs], axis=1, dtype=np.float32)
