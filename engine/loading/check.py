"""The first-start check: take the first decoder whose logits agree with a reference's on the CPU.

The reference is the published decoder, or else the tuned one on stock kernels that round nothing. No one tolerance both
catches a misplaced weight and admits int8 or fp16 kernels, so there are two parts. First the tuned graph runs with the
reference's own arithmetic, and must agree closely. Then each candidate runs with its own kernels, and must agree as
well as rounding allows.
"""

from collections.abc import Callable
from functools import cached_property, partial

from engine.errors import EngineError, GenerationFailed
from engine.loading import isolation
from engine.loading.candidate import Built, Candidate
from engine.loading.placement import exact, tuned_targets
from engine.loading.probe import ROUNDED, Probe, within
from engine.loading.verdicts import Verdict, first_passing, verdict_path
from engine.models.family import Family
from engine.runner.base import Logits
from engine.runtime.graph import Target

# Limits on `distance`. docs/architecture.md has the measurements behind them.
SAME_FLOAT32 = 0.002
SAME_FLOAT16 = 0.05


class Check:
    """For one device and precision."""

    def __init__(self, family: Family, target: Target, probe: Callable[[], Probe], kind: str = "auto") -> None:
        """`kind` limits the candidates, as Options.decoder does."""
        self._family, self._target, self._kind = family, target, kind
        self._probe = probe  # A remembered verdict needs none.
        self._exact = exact(target)
        self._reference = Candidate("published" if family.has_published_decoder else "tuned", self._exact)

    def candidates(self) -> list[Candidate]:
        plain = Target(self._target.device, self._target.precision)
        tuned = [Candidate("tuned", target) for target in tuned_targets(self._target, self._family.longest_item > 0)]
        published = [Candidate("published", plain)] if self._family.has_published_decoder else []
        return [candidate for candidate in dict.fromkeys(tuned + published) if self._kind in ("auto", candidate.kind)]

    def verdict(self, gpu: str) -> Verdict[Built]:
        family, candidates = self._family, self.candidates()
        if candidates == [self._reference]:
            return Verdict(self._reference.build(family), ())  # There is nothing else to compare it with.
        path = verdict_path(family, "decoder", self._target, gpu, self._kind)
        return first_passing(path, candidates, lambda candidate: candidate.build(family), self._examine)

    def _examine(self, built: Built) -> str:
        candidate = built.candidate
        if candidate == self._reference:
            return "it is the reference"
        findings = []
        if candidate.kind != self._reference.kind:
            if isinstance(wiring := self._wiring, EngineError):
                raise wiring
            findings.append(f"its graph is within {wiring:.1g} of the reference")
        if candidate.target != self._exact:
            findings.append(f"its kernels are within {self._compare(built, ROUNDED):.1g} of the reference")
        return ", and ".join(findings)

    @cached_property
    def _wiring(self) -> float | EngineError:
        limit = SAME_FLOAT16 if "16" in self._exact.precision else SAME_FLOAT32
        try:
            return self._compare(Candidate("tuned", self._exact).build(self._family), limit)
        except GenerationFailed as error:
            return type(error)(f"run exactly on the CPU, {error}")

    @cached_property
    def _expected(self) -> Logits | EngineError:
        try:
            return self._logits(self._reference.build(self._family))
        except GenerationFailed as error:
            return type(error)(f"the reference, the {self._reference}, failed: {error}")

    def _compare(self, built: Built, limit: float) -> float:
        if isinstance(expected := self._expected, EngineError):
            raise expected
        return within(self._logits(built), expected, limit)

    def _logits(self, built: Built) -> Logits:
        probe = partial(self._probe().run, built, at_once=built.candidate == self._reference)
        return isolation.try_out(probe, built.graph, built.candidate.target.device)
