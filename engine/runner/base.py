"""The seam between the scheduler and a decoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from engine.runtime.memory import Budget

Logits = NDArray[np.float32]


@dataclass(frozen=True)
class Row:
    """One sequence's share of a step."""

    slot: int
    start: int
    """The position of `ids[0]`. It may lie inside the slot's previous row, whose rest is then forgotten."""
    ids: Sequence[int]
    wanted: int
    """How many of the last positions need logits."""
    embeddings: Sequence[tuple[int, NDArray[np.float32]]] = ()
    """Encoder rows that stand in for tokens, each run with its offset in `ids`."""
    bidirectional: bool = False
    """Whether each of `ids` also sees those after it. Such a row runs alone, and may be longer than a chunk."""


class Snapshot(Protocol):
    """A copy of a slot's caches. It can be restored to any length from `earliest` to `length`."""

    @property
    def length(self) -> int: ...

    @property
    def earliest(self) -> int: ...

    @property
    def nbytes(self) -> int: ...


class Runner(Protocol):
    """Turns rows into logits. It belongs to the core's thread."""

    budget: Budget
    context: int
    """The longest sequence that the model allows and that fits the budget alone."""
    chunk: int
    """The most ids in a row."""
    batches: bool
    """Whether several rows cost less together than apart."""

    def reserve(self, slot: int, length: int) -> bool:
        """Make room for `length` positions, opening the slot if it is new. False, with no change, if there is none."""

    def release(self, slot: int) -> None:
        """Harmless if the slot is not open."""

    def run(self, rows: Sequence[Row]) -> list[Logits]:
        """[wanted, vocabulary] for each row. Several rows must have one id each. A failure spoils their slots."""

    def snapshot_bytes(self, slot: int, length: int) -> int | None:
        """What `snapshot` would take from the budget. None if this runner cannot go back: no snapshots, no drafts."""

    def snapshot(self, slot: int, length: int) -> Snapshot:
        """Copy the first `length` positions, where `length` lies in or at the end of the slot's last row."""

    def restore(self, slot: int, snapshot: Snapshot, length: int) -> None:
        """Fill a slot that is reserved and empty."""
