"""A prompt on its way to the model: first pieces, then ids."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from engine.request import Media


@dataclass(frozen=True, eq=False)
class MultiModalItem:
    """Placeholder tokens whose embeddings come from one run of an encoder."""

    key: bytes
    """The SHA-256 of everything that decides the rows: the content and its settings."""
    token: int
    length: int
    encode: Callable[[], NDArray[np.float32]]
    """Returns [length, hidden size]. It runs later, on the encoder's thread, and not at all on a cache hit."""
    bidirectional: bool = False
    """Whether its positions all see each other. A token must follow it."""


@dataclass(frozen=True)
class Mark:
    """A point that other prompts are likely to share up to, such as the end of the system turn."""


Piece = str | int | MultiModalItem | Media | Mark
"""A str is plain text, whatever it spells; neighboring ones are tokenized together. An int is a token id."""


@dataclass(frozen=True)
class Expansion:
    """What stands in the prompt for one medium."""

    pieces: list[str | int | MultiModalItem]
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class PlaceholderRange:
    start: int
    item: MultiModalItem

    @property
    def end(self) -> int:
        return self.start + self.item.length


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    placeholders: tuple[PlaceholderRange, ...] = ()
    marks: tuple[int, ...] = ()
    notices: tuple[str, ...] = ()
