"""Guesses a sequence's next tokens by finding the latest ones earlier in its context."""

from array import array
from collections.abc import Sequence

from engine.spec_decode.plan import Outlook

_MATCHES = (6, 3, 2)
"""How many of the latest tokens must be found. The longest that is found wins."""
_MEMORY = 0.85


class Lookup:
    def __init__(self, ids: Sequence[int]) -> None:
        self._ids = array("i", ids)
        self._bytes = bytearray(self._ids)
        self._source: int | None = None
        """Where the earlier text goes on."""
        # Guesses are scored whether or not they are drafted, so learning that they fail costs no steps.
        self._hits, self._tries = 0.0, 1.0

    def follow(self, ids: Sequence[int]) -> None:
        """`ids` is the whole sequence."""
        for token in ids[len(self._ids) :]:
            self._append(token)

    def outlook(self, most: int) -> Outlook:
        if self._source is None:
            return Outlook(0, 0)
        return Outlook(min(self._hits / self._tries, 0.99), min(most, len(self._ids) - self._source))

    def draft(self, count: int) -> list[int]:
        return [] if self._source is None else self._ids[self._source : self._source + count].tolist()

    def _append(self, token: int) -> None:
        hit = self._source is not None and self._ids[self._source] == token
        if self._source is not None:
            self._hits, self._tries = _MEMORY * self._hits + hit, _MEMORY * self._tries + 1
        self._ids.append(token)
        self._bytes += self._ids[-1:]
        self._source = self._source + 1 if hit and self._source is not None else self._find()

    def _find(self) -> int | None:
        size, found = self._ids.itemsize, None
        for length in reversed(_MATCHES):  # Most searches fail, and the shortest one failing settles the others.
            place = self._bytes.rfind(self._bytes[-length * size :], 0, -size)
            if place < 0 or place % size or len(self._ids) <= length:
                break
            found = place // size + length
        return found
