"""What the first-start check found of a candidate, and its memory of that."""

import contextlib
import logging
from enum import StrEnum
from functools import cache
from pathlib import Path

from pydantic import BaseModel

from engine.cache_files import any_private, write_whole
from engine.models.family import Candidate, Family
from engine.runtime.session import wheels
from engine.weights.stamps import stamp

log = logging.getLogger(__name__)


class Outcome(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    NO_REFERENCE = "no reference"
    """Nothing could be compared with it, and it passed what needs no comparison."""


class Verdict(BaseModel):
    outcome: Outcome
    finding: str


class VerdictFile:
    """Its name changes with the model's files, our code and kernels, the CPU, the GPU, its driver and ONNX Runtime."""

    def __init__(self, family: Family, candidate: Candidate, gpu_identity: str) -> None:
        sources = family.sources(candidate.component, candidate.target)
        kernels = candidate.target.kernels
        machine = kernels and kernels.identity, gpu_identity, _software()
        key = stamp(sources, family.version(sources), str(candidate), family.settings, machine)
        self._path = family.options.cache_dir / "verdicts" / f"{key}.json"
        self._private = any_private(sources)

    def read(self) -> Verdict | None:
        with contextlib.suppress(OSError, ValueError):
            return Verdict.model_validate_json(self._path.read_bytes())
        return None

    def write(self, verdict: Verdict) -> None:
        try:
            with write_whole(self._path, self._private) as file:
                file.write(verdict.model_dump_json().encode())
        except OSError as error:
            folder = self._path.parent
            log.warning("Cannot save the check's result in %s: %s. Set Options.cache_dir.", folder, error.strerror)


@cache
def _software() -> str:
    return stamp(sorted(Path(__file__).parents[1].rglob("*.py")), wheels())
