"""Loads any component: the first of its candidates that passes its check, opens and warms up."""

import contextlib
import logging
import shutil
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from engine.config import Component
from engine.errors import DeviceLost, EngineError, GenerationFailed, OutOfMemory, StartupError
from engine.loading.check import Check
from engine.loading.memo import Memo
from engine.loading.plan import Plan
from engine.loading.probes import E, Probe
from engine.loading.resources import Loan
from engine.loading.verdicts import Outcome
from engine.models.family import Candidate, Family
from engine.runtime.devices.cpu import CPU
from engine.runtime.session import BaseSession
from engine.status import Placement
from engine.weights.claims import scratch_folder
from engine.weights.export import UnknownLayout

log = logging.getLogger(__name__)
T = TypeVar("T")


class NoCandidate(StartupError):
    """Every way to run a component has failed."""

    def __init__(self, message: str, tried_cpu: bool) -> None:
        super().__init__(message)
        self.tried_cpu = tried_cpu


class GpuLost(StartupError):
    """The GPU failed while a model was loading, and will run nothing more for this process."""


@dataclass
class LoadedModel:
    """What every model holds while it is loaded."""

    loan: Loan
    sessions: dict[Component, BaseSession]

    @property
    def placements(self) -> dict[Component, Placement]:
        return {
            name: Placement(session.device.type, session.target.precision, session.weight_bytes, session.device.backend)
            for name, session in self.sessions.items()
        }

    def close(self) -> None:
        """Whoever holds its runner must let go of that too."""
        for session in self.sessions.values():
            session.close()
        self.loan.close()


class Loader:
    """For one model. Choose all its components before opening any: a check needs memory of its own."""

    def __init__(self, family: Family, quiet: bool = False, memo: Memo | None = None) -> None:
        """If `quiet`, candidates that are passed over stay out of the log, though not out of the notes or errors."""
        self.passed_over_level = logging.DEBUG if quiet else logging.WARNING
        self.loan = Loan(family.options.config)
        self.plan = Plan(family)
        self.memo = memo or Memo()
        self.scratch = scratch_folder(family.options.cache_dir)
        self.components: dict[Component, Fallbacks[Any]] = {}
        self.notes: list[str] = []
        """One for each candidate that was tried."""

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        if failure:
            self.loan.close()

    def choose(
        self, component: Component, build: Callable[[Candidate], E], probe: Callable[[E], Probe[E]]
    ) -> "Fallbacks[E]":
        """Raises NoCandidate."""
        fallbacks = self.components[component] = Fallbacks(self, component, build, probe)
        return fallbacks

    def reserve(self) -> None:
        self.loan.reserve({name: each.chosen for name, each in self.components.items()})

    def drop(self, component: Component) -> None:
        self.components.pop(component, None)
        self.reserve()

    def note(self, level: int, text: str) -> None:
        self.notes.append(text)
        log.log(level, "%s", text)


class Fallbacks(Generic[E]):
    """Walks down one component's candidates."""

    def __init__(
        self, loader: Loader, component: Component, build: Callable[[Candidate], E], probe: Callable[[E], Probe[E]]
    ) -> None:
        self._loader = loader
        self._component = component
        self._builder = build
        self._built: tuple[Candidate, E] | None = None
        self._check = Check(loader.plan, loader.loan.threads, self._build, probe)
        self._left = deque(loader.plan.candidates[component])
        self._failures: list[str] = []
        self._choose()

    @property
    def candidate(self) -> Candidate:
        return self._left[0]

    def open(self, warm_up: Callable[[Any], T], scratch: Callable[[E], int] | None = None) -> tuple[Any, T]:
        """The session, and what `warm_up` made of it. `scratch` adds to its memory limit. Raises NoCandidate."""
        loan = self._loader.loan
        while True:
            self._loader.reserve()
            limit = loan.session_limit(self._component)
            if limit and scratch:
                limit += scratch(self.chosen)
            try:
                session = self.chosen.open(loan.threads, limit)
                return session, warm_up(session)
            except DeviceLost:
                raise
            except GenerationFailed as error:
                session = None
                self._pass_over(str(error).rstrip("."))
                # The later ones on that device are no smaller. Only fused matmuls take more, as they repack.
                if isinstance(error, OutOfMemory) and not self.chosen.target.fused:
                    self._left = deque(each for each in self._left if each.target.device != self.chosen.target.device)
            self._choose()

    def _choose(self) -> None:
        while self._left:
            verdict = self._check.verdict(self.candidate)
            if verdict.outcome == Outcome.FAILED:
                self._pass_over(verdict.finding)
                continue
            try:
                self.chosen = self._build(self.candidate)
            except UnknownLayout as error:
                self._pass_over(str(error).rstrip("."))
                continue
            if verdict.finding or self._failures:
                as_planned = verdict.outcome == Outcome.PASSED and not self._failures
                note = f"Chose the {self.candidate}: {verdict.finding or 'it is the reference'}."
                self._loader.note(logging.INFO if as_planned else logging.WARNING, note)
            return
        raise self._no_candidate()

    def _build(self, candidate: Candidate) -> E:
        """A candidate that has just been checked is not built again."""
        if self._built and self._built[0] == candidate:
            return self._built[1]
        family = self._loader.plan.family
        if candidate == self.candidate:
            self._built = candidate, self._loader.memo.build(family, candidate, self._builder)
            return self._built[1]
        family.scratch = self._loader.scratch  # It is a reference, whose weights can be larger than the served ones.
        try:
            return self._builder(candidate)
        finally:
            family.scratch = None

    def _pass_over(self, reason: str) -> None:
        self._failures.append(f"Cannot use the {self._left.popleft()}: {reason}.")
        self._loader.note(self._loader.passed_over_level, self._failures[-1])

    def _no_candidate(self) -> NoCandidate:
        plan, lines = self._loader.plan, [f"The {self._component} could not be loaded.", *self._failures]
        tried_cpu = any(each.target.device == CPU for each in plan.candidates[self._component])
        if self._component == "decoder" and plan.family.options.decoder != "auto":
            lines.append("Unset Options.decoder to allow a fallback.")
        elif plan.family.options.require_gpu and not tried_cpu:
            lines.append("Unset Options.require_gpu to allow the CPU.")
        return NoCandidate("\n".join(lines), tried_cpu)


@contextlib.contextmanager
def as_startup_errors(model: str) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except DeviceLost as error:
        raise GpuLost(f"Cannot load {model} on the GPU: {' '.join(str(error).split())}") from error
    except (EngineError, OSError) as error:
        raise StartupError(f"Cannot load {model}: {error}") from error
    except KeyError as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise StartupError(
            f"Cannot load {model}: {error!r} at {Path(place.filename).name}:{place.lineno}. Either its layout is not "
            "implemented or the server is at fault. Report it, with the output of `gemma-server doctor`."
        ) from error
