"""Guesses the next tokens by finding the latest ones earlier in the context."""

import math
from array import array
from collections.abc import Hashable, Sequence
from weakref import WeakKeyDictionary

from engine.spec_decode.proposer import Stream

_MATCHES = (6, 3, 2)
"""How many of the latest tokens must be found. The longest that is found wins."""
_TOKEN_COST = 0.4
"""About what one more token adds to a step on a CPU, as a share of the step's fixed cost."""
_MEMORY = 0.85


class NgramProposer:
    def __init__(self) -> None:
        self._lookups: WeakKeyDictionary[Hashable, _Lookup] = WeakKeyDictionary()

    def propose(self, streams: Sequence[Stream]) -> list[list[int]]:
        drafts = []
        for key, ids, most in streams:
            if key not in self._lookups:
                self._lookups[key] = _Lookup(ids[:-1])
            lookup = self._lookups[key]
            for token in ids[len(lookup) :]:
                lookup.append(token)
            drafts.append(lookup.draft(most, len(streams)))
        return drafts


class _Lookup:
    """For one sequence."""

    def __init__(self, ids: Sequence[int]) -> None:
        self._ids = array("i", ids)
        self._bytes = bytearray(self._ids)
        self._source: int | None = None
        """Where the earlier text goes on."""
        # Guesses are scored whether or not they are drafted, so learning that they fail costs no steps.
        self._hits, self._tries = 0.0, 1.0

    def __len__(self) -> int:
        return len(self._ids)

    def append(self, token: int) -> None:
        hit = self._source is not None and self._ids[self._source] == token
        if self._source is not None:
            self._hits, self._tries = _MEMORY * self._hits + hit, _MEMORY * self._tries + 1
        self._ids.append(token)
        self._bytes += self._ids[-1:]
        self._source = self._source + 1 if hit and self._source is not None else self._find()

    def draft(self, most: int, streams: int) -> list[int]:
        """As many tokens as are likely enough to be used. Each delays all `streams`, so more of them need more."""
        if self._source is None or not self._hits:
            return []
        rate = min(self._hits / self._tries, 0.99)
        worthwhile = streams * _TOKEN_COST / (1 + streams * _TOKEN_COST)
        count = min(most, int(math.log(worthwhile) / math.log(rate)))
        return self._ids[self._source : self._source + count].tolist()

    def _find(self) -> int | None:
        size, found = self._ids.itemsize, None
        for length in reversed(_MATCHES):  # Most searches fail, and the shortest one failing settles the others.
            place = self._bytes.rfind(self._bytes[-length * size :], 0, -size)
            if place < 0 or place % size or len(self._ids) <= length:
                break
            found = place // size + length
        return found
