"""Reads lookup tables into the system's file cache before requests need them."""

import contextlib
import threading
from collections.abc import Sequence
from pathlib import Path

from engine.runtime import host

_PIECE = 1 << 20
_MOST_OF_MEMORY = 0.25


def prefetch(files: Sequence[Path]) -> None:
    """On the CPU the tables are mapped, not loaded, so each token that is new would wait for the disk several times.

    It returns at once. The system may drop the pages again, so they cost no memory that something else needs.
    """
    if sum(file.stat().st_size for file in files) < _MOST_OF_MEMORY * host.memory():
        threading.Thread(target=_read, args=(files,), name="engine-prefetch", daemon=True).start()


def _read(files: Sequence[Path]) -> None:
    piece = bytearray(_PIECE)
    for path in files:
        with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
            while file.readinto(piece):
                pass
