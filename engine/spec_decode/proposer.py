"""Speculative decoding: a proposer guesses each stream's next tokens, and the next step checks them.

A draft only decides which positions a step computes. Every token is still sampled from the model's own logits, so the
output is the same with and without it.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

from engine.arrays import Floats


class Stream(NamedTuple):
    """A sequence for which a token has just been sampled."""

    key: Hashable
    """It lives as long as the sequence does, so a proposer can keep its state under a weak reference to it."""
    ids: Sequence[int]
    """The prompt and the reply so far."""
    most: int
    """The longest draft that is of use. It may be 0."""
    blocks: Mapping[int, Sequence[int]] = {}
    """Its blocks of the KV cache, by window. They hold every position but the latest token's."""
    hidden: Floats | None = None
    """The decoder's hidden state from which the latest token was drawn, if there is one."""


class Proposer(Protocol):
    """It belongs to the core's thread."""

    def propose(self, streams: Sequence[Stream]) -> list[list[int]]:
        """A draft for each. It is called once in a step, after sampling."""

    def record(self, streams: int, tokens: int, seconds: float) -> None:
        """What the decoder took for a step that held only streams' latest tokens and their drafts."""


class Drafter(Protocol):
    """A draft model."""

    def draft(self, streams: Sequence[Stream], count: int) -> list[list[int]]:
        """Up to `count` tokens for each. Each has a hidden state."""
