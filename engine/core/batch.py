"""One step's plan, and its outcome, as plain data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.arrays import Floats
from engine.events import Event, Token
from engine.kv_cache.manager import BlockTable, Copy


@dataclass(slots=True)  # A frozen one is slower to make, and each token needs one.
class Row:
    """One sequence's share of a step."""

    table: BlockTable
    start: int
    """The position of `ids[0]`. Whatever the blocks hold from there on is overwritten."""
    ids: Sequence[int]
    wanted: int
    """How many of the last positions need logits. Over 1, and without `targets`, the last ids are a draft."""
    embeddings: Sequence[tuple[int, NDArray[np.float32]]] = ()
    """Encoder rows that stand in for tokens, each run with its offset in `ids`."""
    bidirectional: bool = False
    """Whether each of `ids` also sees those after it. Such a row may be longer than a chunk."""
    targets: Sequence[int] = ()
    """The prompt's tokens that the first wanted positions predict. They are scored, not sampled."""

    @property
    def end(self) -> int:
        return self.start + len(self.ids)

    @property
    def draft(self) -> Sequence[int]:
        return self.ids[len(self.ids) + 1 - self.wanted + len(self.targets) :]

    def part(self, start: int, end: int) -> "Row":
        """Some of its positions, for a runner: it has no targets."""
        first, last = start - self.start, end - self.start
        embeddings = [
            (max(offset - first, 0), rows[max(first - offset, 0) : last - offset])
            for offset, rows in self.embeddings
            if offset < last and first < offset + len(rows)
        ]
        wanted = min(max(0, end - (self.end - self.wanted)), end - start)
        return Row(self.table, start, self.ids[first:last], wanted, embeddings, self.bidirectional)


@dataclass(frozen=True)
class Batch:
    rows: Sequence[Row]
    copies: Sequence[Copy] = ()
    """A runner makes them first, even if it then fails."""
    on_launch: Callable[[], None] = lambda: None
    """A runner calls it just before the decoder runs. From then on, other threads can have the interpreter."""


class Sampled(NamedTuple):
    """What a row's logits led to: the draft as far as it was right, and one token more."""

    tokens: list[int]
    events: list[Event]
    scores: list[Token]
    """One for each of the row's targets."""
    hidden: Floats | None = None
    """The hidden state from which the last token was drawn, if the decoder gives it."""
