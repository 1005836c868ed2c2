"""Reads lookup tables into the system's file cache before requests need them."""

import contextlib
import threading
from collections.abc import Sequence

from engine.runtime import host
from engine.runtime.graph import Extent

_PIECE = 1 << 20
_MOST_OF_MEMORY = 0.25


def prefetch(extents: Sequence[Extent]) -> None:
    """On the CPU the tables are mapped, not loaded, so each token that is new would wait for the disk several times.

    It returns at once. The system may drop the pages again, so they cost no memory that something else needs.
    """
    if sum(extent.size for extent in extents) < _MOST_OF_MEMORY * host.memory():
        threading.Thread(target=_read, args=(extents,), name="engine-prefetch", daemon=True).start()


def _read(extents: Sequence[Extent]) -> None:
    piece = bytearray(_PIECE)
    for path, start, size in extents:
        with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
            file.seek(start)
            for _ in range(0, size, _PIECE):
                file.readinto(piece)
