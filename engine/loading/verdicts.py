"""Takes the first candidate that passes its check, and remembers which one that was."""

import contextlib
import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from engine.cache_files import any_private, write_whole
from engine.config import Component
from engine.errors import GenerationFailed, OutOfMemory
from engine.loading.isolation import Inconclusive
from engine.models.family import Family
from engine.runtime import cuda
from engine.runtime.graph import Target
from engine.stamps import stamp
from engine.weights.export import UnknownLayout

log = logging.getLogger(__name__)
C = TypeVar("C")
B = TypeVar("B")

_ENGINE = Path(__file__).parents[1]
_CODE = "kv_cache", "layers", "loading", "models", "runner", "runtime", "weights"


class Verdict(NamedTuple, Generic[B]):
    chosen: B | None
    notes: tuple[str, ...]
    """One for each candidate that was tried."""


class VerdictFile(NamedTuple):
    path: Path
    private: bool
    """Whether the weights that it tells of are."""


def verdict_path(family: Family, component: Component, target: Target, *settings: str) -> VerdictFile:
    """It changes with the model's files, our code and kernels, the CPU, ONNX Runtime, and any of the settings."""
    sources = family.sources(component, target.precision)
    files = sources + sorted(path for part in _CODE for path in (_ENGINE / part).rglob("*.py"))
    kernels = target.kernels and target.kernels.identity
    version = family.version(sources)
    key = stamp(files, component, str(target), family.longest_item, version, kernels, settings, cuda.wheels())
    return VerdictFile(family.options.cache_dir / "verdicts" / f"{key}.json", any_private(sources))


def first_passing(
    file: VerdictFile, candidates: Sequence[C], build: Callable[[C], B], examine: Callable[[B], str]
) -> Verdict[B]:
    """`examine` says what it found, or raises GenerationFailed."""
    path = file.path
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        saved = json.loads(path.read_bytes())
        known = {str(candidate): candidate for candidate in candidates}
        return Verdict(build(known[saved["chosen"]]) if saved["chosen"] else None, tuple(map(str, saved["notes"])))

    log.info("Checking the %s. It happens once on a machine, and can take a minute or two.", candidates[0])
    name, chosen, notes, conclusive = None, None, [], True
    for candidate in candidates:
        try:
            notes.append(f"Chose the {candidate}: {examine(built := build(candidate))}.")
            name, chosen = str(candidate), built
            break
        except (GenerationFailed, UnknownLayout) as error:
            notes.append(f"Passed over the {candidate}: {str(error).rstrip('.')}.")
            conclusive &= not isinstance(error, OutOfMemory | Inconclusive)
    try:
        if conclusive:
            with write_whole(path, file.private) as output:
                output.write(json.dumps({"chosen": name, "notes": notes}).encode())
    except OSError as error:
        log.warning("Cannot save the check's result in %s: %s. Set Options.cache_dir.", path.parent, error.strerror)
    return Verdict(chosen, tuple(notes))
