"""The seam between the engine's core and a decoder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from engine.arrays import Floats
from engine.core.batch import Batch
from engine.kv_cache.config import CacheConfig, CacheTensor
from engine.runtime.devices.buffer import Buffer
from engine.sampling.sampler import Logits
from engine.sampling.scores import Shortlist


@dataclass(slots=True)
class RowResult:
    """What a step gave for a row's wanted positions: their logits, a shortlist for each, or both."""

    logits: Logits | None = None
    """[wanted, vocabulary]"""
    shortlists: Sequence[Shortlist] = ()
    hidden: Floats | None = None
    """[wanted, width]: the hidden states after the final norm, if the decoder gives them. They outlast the step."""

    def at(self, position: int) -> Logits | Shortlist:
        return self.shortlists[position] if self.shortlists else self.all_logits()[position]

    def all_logits(self) -> Logits:
        """They outlast the runner's next step. With no wanted position, their width means nothing."""
        if self.logits is not None:
            return self.logits
        if not self.shortlists:
            return np.empty((0, 0), np.float32)
        return np.stack([shortlist.fetch() for shortlist in self.shortlists])


@dataclass(frozen=True)
class Capabilities:
    """What the scheduler may ask of a runner."""

    many_logits: bool = True
    """Whether a row may want the logits of more than its last position, as drafts do."""
    edges: tuple[int, ...] = ()
    """Numbers of tokens past which a step costs far more. Drafts never take a step over one."""

    def room(self, tokens: int, most: int) -> int:
        """How many drafted tokens may join so many others, in a step of at most `most`."""
        return max(0, min([most, *(edge for edge in self.edges if edge >= tokens)]) - tokens)


class Runner(Protocol):
    """It belongs to the core's thread."""

    cache: CacheConfig
    capabilities: Capabilities = Capabilities()

    def execute(self, batch: Batch) -> Sequence[RowResult]:
        """One for each row. After a failure, the same rows may be run again."""

    def capture(self) -> None:
        """Capture graphs, if its target does. Call it on the thread that will execute, before any step."""
        return

    def buffers(self) -> Mapping[CacheTensor, Buffer]:
        """The KV cache in the order of its layers. Empty if the runtime keeps it."""
        return {}
