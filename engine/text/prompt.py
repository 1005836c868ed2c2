"""A prompt on its way to the model: first pieces, then ids."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from engine.arrays import Floats
from engine.media.lease import Abandoned, Lease
from engine.request import Media


@dataclass(eq=False)
class MultiModalItem:
    """Placeholder tokens whose embeddings come from one run of an encoder."""

    key: bytes
    """The SHA-256 of everything that decides the rows: the content and its settings."""
    token: int
    length: int
    encode: Callable[[], Floats]
    """Returns [length, hidden size]. It runs later, on the encoder's thread, and not at all on a cache hit."""
    bidirectional: bool = False
    """Whether its positions all see each other. A token must follow it."""
    nbytes: int = 0
    """What it counts in the media budget: at first the pixels or samples that `encode` holds."""
    _lease: Lease = field(default_factory=Lease, init=False)

    def charge(self, lease: Lease) -> None:
        """Waits for room in the budget."""
        lease.take(self.nbytes)
        lease.on_release(self.discard)  # A refusal's traceback would keep the pixels until the next garbage collection.
        self._lease = lease

    def settle(self, rows: Floats) -> None:
        """Lets go of the pixels or samples, and counts their rows in their place."""
        self.encode = lambda: rows
        self._count(rows.nbytes)

    def discard(self) -> None:
        """For when its prompt has been computed, or never will be."""
        self.encode = _let_go
        self._count(0)

    def _count(self, nbytes: int) -> None:
        self._lease.add(nbytes - self.nbytes)
        self.nbytes = nbytes


def _let_go() -> Floats:
    raise Abandoned("The request was canceled.")


@dataclass(frozen=True)
class Breakpoint:
    """A point that other prompts are likely to share up to, such as the end of the system turn."""


Piece = str | int | MultiModalItem | Media | Breakpoint
"""A str is plain text, whatever it spells; neighboring ones are tokenized together. An int is a token id."""


@dataclass(frozen=True)
class Expansion:
    """What stands in the prompt for one media file."""

    pieces: list[str | int | MultiModalItem]
    notices: tuple[str, ...] = ()
    soundtrack: bool = False
    """Whether it includes a video's sound, which the caller can leave out to make room."""


@dataclass(frozen=True)
class PlaceholderRange:
    start: int
    item: MultiModalItem

    @property
    def end(self) -> int:
        return self.start + self.item.length


@dataclass(frozen=True)
class TokenizedPrompt:
    ids: list[int]
    placeholders: tuple[PlaceholderRange, ...] = ()
    breakpoints: tuple[int, ...] = ()
    notices: tuple[str, ...] = ()
    salt: bytes = b""

    def salted(self, salt: str) -> "TokenizedPrompt":
        """It then shares neither a cached prefix nor an encoder's rows with a prompt that has another salt."""
        if not salt:
            return self
        digest = hashlib.sha256(salt.encode(errors="surrogatepass")).digest()
        for place in self.placeholders:
            place.item.key = hashlib.sha256(digest + place.item.key).digest()
        return replace(self, salt=digest)
