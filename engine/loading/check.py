"""The first-start check: take the first decoder whose logits agree with the published decoder's on the CPU.

It has two parts, because no one tolerance both catches a misplaced weight and admits int8 or fp16 kernels. First the
tuned graph runs on the CPU with the reference's own arithmetic, and must agree closely. Then each candidate runs with
its own kernels, and must agree as well as rounding allows.
"""

import contextlib
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from engine.errors import EngineError, GenerationFailed, OutOfMemory, StartupError
from engine.loading import isolation
from engine.loading.candidate import Built, Candidate
from engine.loading.placement import FOR_GPU_ONLY, GPU_ONLY
from engine.loading.probe import Probe, distance
from engine.models.family import Family
from engine.runner.base import Logits
from engine.runtime import cuda
from engine.runtime.graph import Target
from engine.stamps import stamp
from engine.weights.export import UnknownLayout

log = logging.getLogger(__name__)

# Limits on `distance`. docs/architecture.md has the measurements behind them.
SAME_FLOAT32 = 0.002
SAME_FLOAT16 = 0.05
ROUNDED = 0.25

_CODE = Path(__file__).parents[1]


@dataclass(frozen=True)
class Verdict:
    chosen: Built | None
    notes: tuple[str, ...]


class Check:
    """For one device and precision."""

    def __init__(self, family: Family, target: Target, probe: Callable[[], Probe]) -> None:
        self._family, self._target = family, target
        self._probe = probe  # A remembered verdict needs none.
        self._exact = Target("cpu", FOR_GPU_ONLY if target.precision == GPU_ONLY else target.precision)
        self._reference = Candidate("published" if family.has_published_decoder else "tuned", self._exact)
        self._conclusive = True

    def candidates(self) -> list[Candidate]:
        target, plain = self._target, replace(self._target, int8=False)
        tuned = [Candidate("tuned", target), Candidate("tuned", plain, plain_attention=target.device == "gpu")]
        published = [Candidate("published", plain)] if self._family.has_published_decoder else []
        wanted = self._family.options.decoder
        return [candidate for candidate in dict.fromkeys(tuned + published) if wanted in ("auto", candidate.kind)]

    def verdict(self, hardware: str) -> Verdict:
        candidates = self.candidates()
        if self._target.device == "cpu" and {candidate.kind for candidate in candidates} == {self._reference.kind}:
            return Verdict(candidates[0].build(self._family), ())  # There is nothing else to compare it with.
        files = [*self._family.sources("decoder", self._target.precision), self._family.files.folder / "config.json"]
        code = sorted(
            path
            for part in ("kv_cache", "layers", "loading", "models", "runner", "runtime", "weights")
            for path in (_CODE / part).rglob("*.py")
        )
        key = stamp([*files, *code], list(map(str, candidates)), self._family.block, hardware, cuda.wheels())
        path = self._family.options.cache_dir / "verdicts" / f"{key}.json"
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads(path.read_bytes())
            chosen = (
                {str(candidate): candidate for candidate in candidates}[saved["chosen"]] if saved["chosen"] else None
            )
            return Verdict(chosen.build(self._family) if chosen else None, tuple(map(str, saved["notes"])))

        log.info("Checking the decoder on this machine. It happens once, and can take a minute or two.")
        verdict = self._try(candidates)
        if self._conclusive:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                name = verdict.chosen and str(verdict.chosen.candidate)
                path.write_text(json.dumps({"chosen": name, "notes": verdict.notes}))
            except OSError as error:
                log.warning(
                    "Cannot save the check's result in %s: %s. Set GEMMA_CACHE_DIR.", path.parent, error.strerror
                )
        return verdict

    def _try(self, candidates: list[Candidate]) -> Verdict:
        notes: list[str] = []
        for candidate in candidates:
            try:
                built = candidate.build(self._family)
                return Verdict(built, (*notes, f"Chose the {candidate}: {self._examine(built)}."))
            except (GenerationFailed, UnknownLayout) as error:
                notes.append(f"Passed over the {candidate}: {str(error).rstrip('.')}.")
                if isinstance(error, OutOfMemory | isolation.Inconclusive):
                    self._conclusive = False
        return Verdict(None, tuple(notes))

    def _examine(self, built: Built) -> str:
        """Raises GenerationFailed if it falls short."""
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
        if not (gap := distance(self._logits(built), expected)) <= limit:
            raise GenerationFailed(f"its logits differ from the reference by {gap:.2g}, over the limit of {limit}")
        return gap

    def _logits(self, built: Built) -> Logits:
        on_gpu = built.candidate.target.device == "gpu"
        try:
            logits = isolation.run_apart(self._probe(), built) if on_gpu else self._probe().run(built)
        except StartupError as error:
            raise isolation.Inconclusive(str(error)) from error
        if not np.isfinite(logits).all():
            raise GenerationFailed("its logits are not finite")
        return logits
