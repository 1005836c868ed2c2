"""What the backends on stock operators share: each kind of layer has inputs of its own."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.arrays import Feed
from engine.layers.attention.backend import Attention, AttentionBackend, Placement, Queries, slots


class Span(NamedTuple):
    """One sequence's queries in a step."""

    blocks: Sequence[int]
    start: int
    end: int
    bidirectional: bool


class StockAttention(AttentionBackend):
    def feed(self, layers: Sequence[tuple[Attention, Queries]], places: Sequence[Placement]) -> Feed:
        feed: Feed = {}
        for kind in {kind.name: kind for kind, _ in layers}.values():
            written = [slots(place.blocks[kind.window], self.block_size, place.start, place.end) for place in places]
            feed |= self.writing(kind, np.concatenate(written))
        for kind, queries in layers:
            feed |= self.reading(kind, queries, spans_of(places, kind, queries))
        return feed

    @abstractmethod
    def writing(self, kind: Attention, slots: NDArray[np.int64]) -> Feed:
        """The inputs that say where each token's key and value go."""

    @abstractmethod
    def reading(self, kind: Attention, queries: Queries, spans: Sequence[Span]) -> Feed:
        """The inputs that say what the queries see."""


def spans_of(places: Sequence[Placement], kind: Attention, queries: Queries = "all") -> list[Span]:
    return [
        Span(blocks[kind.window], start if queries == "all" else end - wanted, end, bidirectional)
        for blocks, start, end, wanted, bidirectional in places
    ]
