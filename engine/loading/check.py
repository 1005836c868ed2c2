"""The first-start check: does a candidate agree with a reference on the CPU?

No one tolerance both catches a misplaced weight and admits int8 or fp16 kernels. So where the reference is a graph
that we did not write, there are two comparisons. First our graph runs with the reference's own arithmetic, and must
agree closely. Then it runs with the candidate's kernels, and must agree as well as rounding allows.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Generic

from engine.arrays import Floats
from engine.errors import GenerationFailed, OutOfMemory
from engine.loading import isolation
from engine.loading.plan import Plan
from engine.loading.probes import E, Probe, within
from engine.loading.verdicts import Outcome, Verdict, VerdictFile
from engine.models.family import Candidate
from engine.runtime.devices.cpu import CPU
from engine.weights.export import UnknownLayout

log = logging.getLogger(__name__)

# Limits on `distance`. docs/development/architecture.md has the measurements behind them.
SAME_FLOAT32 = 0.002
SAME_FLOAT16 = 0.05
ROUNDED = 0.25
"""For int8 and bfloat16 activations."""
HALF = 0.1
"""For float16 on a GPU: ten times what honest rounding is known to give on Gemma 4's weights."""
_LOOKUP = 0.02
_FAITHFUL = 0.1
"""For an embedding model against its full weights. Between two vectors it is a cosine of 0.995."""
_PASSING = OutOfMemory, isolation.Inconclusive
"""Errors that another start may not meet, and that are therefore not remembered."""


@dataclass
class _Reference(Generic[E]):
    candidate: Candidate
    probe: Probe[E] | None = None
    results: Floats | None = None
    failure: str = ""
    lasting: bool = True
    graphs: dict[Candidate, float | str] = field(default_factory=dict)
    """Of our graphs that were run with its arithmetic: the distance, or why they failed."""


class Check(Generic[E]):
    """For the candidates of one component."""

    def __init__(
        self, plan: Plan, threads: int, build: Callable[[Candidate], E], probe: Callable[[E], Probe[E]]
    ) -> None:
        """`probe` is given the reference. It is not called while the verdicts are remembered."""
        self._plan = plan
        self._threads = threads
        self._build = build
        self._make_probe = probe
        self._references: dict[Candidate, _Reference[E]] = {}

    def verdict(self, candidate: Candidate) -> Verdict:
        file = VerdictFile(self._plan.family, candidate, self._plan.gpu_identity)
        if remembered := file.read():
            return remembered
        exact = self._plan.family.reference(candidate)
        if candidate == exact and exact not in self._references:
            return Verdict(outcome=Outcome.NO_REFERENCE, finding="")  # Its warm-up will show that it runs.
        log.info("Checking the %s against a reference. This happens once, and can take a minute or two.", candidate)
        try:
            executable = self._build(candidate)
            verdict = self._examine(candidate, executable, self._reference(exact))
        except (GenerationFailed, UnknownLayout) as error:
            verdict = Verdict(outcome=Outcome.FAILED, finding=str(error).rstrip("."))
            if isinstance(error, _PASSING):
                return verdict
        if exact not in self._references or self._references[exact].lasting:
            file.write(verdict)
        return verdict

    def _examine(self, candidate: Candidate, executable: E, reference: _Reference[E]) -> Verdict:
        """Raises GenerationFailed."""
        probe = reference.probe
        if candidate == reference.candidate:
            if reference.failure:
                raise GenerationFailed(reference.failure)
            return Verdict(outcome=Outcome.NO_REFERENCE, finding="it is the reference")

        if probe is None or reference.results is None:
            if probe:
                probe.judge_alone(self._run(probe, executable))
                probe.try_operators(executable, self._threads)
            finding = f"it runs, but has no reference, since the {reference.candidate} failed: {reference.failure}"
            return Verdict(outcome=Outcome.NO_REFERENCE, finding=finding)

        findings = []
        if candidate.decoder != reference.candidate.decoder:
            gap = self._compare_graph(replace(candidate, target=reference.candidate.target), reference)
            findings.append(f"its graph is within {gap:.1g} of the reference")
        if candidate.target != reference.candidate.target:
            gap = within(self._run(probe, executable), reference.results, limit(candidate, reference.candidate))
            findings.append(f"its kernels are within {gap:.1g} of the reference")
            findings += probe.try_operators(executable, self._threads)
        return Verdict(outcome=Outcome.PASSED, finding=", and ".join(findings))

    def _compare_graph(self, ours: Candidate, reference: _Reference[E]) -> float:
        assert reference.probe and reference.results is not None
        if ours not in reference.graphs:
            most = SAME_FLOAT16 if "16" in ours.target.precision else SAME_FLOAT32
            try:
                reference.graphs[ours] = within(self._run(reference.probe, self._build(ours)), reference.results, most)
            except GenerationFailed as error:
                reference.graphs[ours] = f"on the CPU with no fast path, {error}"
                reference.lasting &= not isinstance(error, _PASSING)
        if isinstance(found := reference.graphs[ours], str):
            raise GenerationFailed(found)
        return found

    def _reference(self, candidate: Candidate) -> _Reference[E]:
        if candidate not in self._references:
            reference = self._references[candidate] = _Reference(candidate)
            try:
                executable = self._build(candidate)
                reference.probe = self._make_probe(executable)
                run = partial(reference.probe.run_reference, executable, self._threads)
                reference.results = isolation.try_out(run, executable)
            except (GenerationFailed, UnknownLayout) as error:
                reference.failure = str(error).rstrip(".")
                reference.lasting = not isinstance(error, _PASSING)
        return self._references[candidate]

    def _run(self, probe: Probe[E], executable: E) -> Floats:
        return isolation.try_out(partial(probe.run, executable, self._threads), executable)


def limit(candidate: Candidate, reference: Candidate) -> float:
    """By the coarsest arithmetic that the candidate uses."""
    target = candidate.target
    if candidate.component == "embed_tokens":
        return _LOOKUP
    same_weights = target.precision == reference.target.precision
    if candidate.component in ("embedding", "rerank") and not same_weights:
        return _FAITHFUL
    if target.device == CPU or not same_weights:
        return ROUNDED
    half_cache = candidate.decoder and not target.device.plain_attention and target.precision != "fp32"
    if "16" in target.precision or half_cache or (candidate.component == "drafter" and target.device.prefers_half):
        return HALF
    return SAME_FLOAT32
