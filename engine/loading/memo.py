"""What one load of a model leaves for the next, so that an unloaded model wakes quickly."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from engine.models.family import Candidate, Family
from engine.runtime.session import Executable
from engine.weights.stamps import stamp

E = TypeVar("E", bound=Executable)


class _Graph(NamedTuple):
    executable: Any
    version: str


class Memo:
    """For one set of Options. A graph takes a few megabytes, and seconds to build and to check against its weights."""

    def __init__(self) -> None:
        self._graphs: dict[Candidate, _Graph] = {}
        self.warm = False
        """Once the encoders have run, they are not warmed up on the CPU again, which would take seconds."""

    def build(self, family: Family, candidate: Candidate, build: Callable[[Candidate], E]) -> E:
        """The earlier graph, if neither the model's files nor the weights that it maps have changed."""
        with contextlib.suppress(KeyError, OSError):
            known = self._graphs[candidate]
            if known.version == _version(family, candidate, known.executable):
                executable: E = known.executable
                return executable
        executable = build(candidate)
        if executable.graph.extents and not executable.graph.held:  # Otherwise it holds the weights themselves.
            self._graphs[candidate] = _Graph(executable, _version(family, candidate, executable))
        return executable


def _version(family: Family, candidate: Candidate, executable: Executable) -> str:
    mapped = sorted({extent.file for extent in executable.graph.extents})
    return stamp(mapped, family.version(family.sources(candidate.component, candidate.target)))
