"""A decoder that is built, and that can make its runner once its session is open."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from engine.config import Component
from engine.core.runner import Runner
from engine.kv_cache.config import CacheLimits
from engine.layers.decoder import DecoderSpec
from engine.runtime.session import Executable


@dataclass(frozen=True)
class Decoder(Executable, ABC):
    vocab_size: int

    @abstractmethod
    def runner(self, sessions: Mapping[Component, Any], limits: CacheLimits) -> Runner:
        """It allocates the KV cache. `sessions` has what `open` gave, for this and the other text components."""

    def scratch_bytes(self, limits: CacheLimits) -> int:
        """The part of the cache's budget that the session itself allocates."""
        return 0

    def attention_spec(self) -> DecoderSpec | None:
        """If we wrote its attention, which can then be tried alone."""
        return None
