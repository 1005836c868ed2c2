"""The seam between the engine's core and a decoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from engine.core.batch import Batch
from engine.kv_cache.config import CacheConfig
from engine.sampling.scores import Shortlist

Logits = NDArray[np.float32]
Result = Logits | list[Shortlist]
"""A row's logits, [wanted, vocabulary], or a shortlist for each wanted position."""


@dataclass(frozen=True)
class Capabilities:
    """What the scheduler may ask of a runner."""

    many_logits: bool = True
    """Whether a row may want the logits of more than its last position, as drafts do."""


class Runner(Protocol):
    """It belongs to the core's thread."""

    cache: CacheConfig
    capabilities: Capabilities = Capabilities()

    def execute(self, batch: Batch) -> Sequence[Result]:
        """One for each row. After a failure, the same rows may be run again."""

    def capture(self) -> None:
        """Capture graphs, if its target does. Call it on the thread that will execute, before any step."""
        return


def whole(result: Result) -> Logits:
    """Logits that outlast the runner's next step. With no wanted position, their width means nothing."""
    if isinstance(result, list):
        return np.stack([shortlist.fetch() for shortlist in result]) if result else np.empty((0, 0), np.float32)
    return result
