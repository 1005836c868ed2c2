"""The memory that requests hold outside the engine, and the threads that read and write it."""

import asyncio
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from engine import Overloaded, TooLarge

INLINE_BYTES = 16 << 10
"""Below this, the hop to a thread costs more than the parsing."""
SMALL_BYTES = 256 << 10
"""A request that holds no more than this never competes with larger ones, for memory or for threads."""
ALL_SMALL_BYTES = 128 << 20
ALL_LARGE_BYTES = 600 << 20
MAX_SETTINGS_BYTES = 8 << 20

# This work holds the GIL, so more threads would only take it from the event loop.
_SMALL_THREADS = ThreadPoolExecutor(4, "app-small")
_LARGE_THREADS = ThreadPoolExecutor(2, "app-large")

T = TypeVar("T")


async def off_loop(nbytes: int, work: Callable[..., T], *arguments: object) -> T:
    """Do work on data of that size. Canceling the call drops work that has not begun."""
    threads = _SMALL_THREADS if nbytes <= SMALL_BYTES else _LARGE_THREADS
    return await asyncio.wrap_future(threads.submit(work, *arguments))


class Budget:
    """Only the event loop's thread uses it."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0


class Holding:
    """One request's bytes: its body as it arrives, and what its reply will take."""

    def __init__(self, small: Budget, large: Budget) -> None:
        self._budget, self._large = small, large
        self.nbytes = 0

    def add(self, nbytes: int) -> None:
        """A request that is alone always fits, so that a retry can succeed."""
        total = self.nbytes + nbytes
        self.release()
        if total > SMALL_BYTES:
            self._budget = self._large
        budget = self._budget
        if budget.used and budget.used + total > budget.limit:
            raise Overloaded(
                f"Requests in progress already use the {budget.limit >> 20} MiB that the server keeps for bodies and "
                "replies of this size. Retry shortly."
            )
        budget.used += total
        self.nbytes = total

    def release(self) -> None:
        self._budget.used -= self.nbytes
        self.nbytes = 0


def held_bytes(value: object) -> int:
    """The memory that plain data, models and dataclasses take, with all that they refer to."""
    total, seen, unseen = 0, set(), [value]
    while unseen:
        item = unseen.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        total += item.nbytes if isinstance(item, np.ndarray) else sys.getsizeof(item)
        if isinstance(item, dict):
            unseen += [*item, *item.values()]
        elif isinstance(item, list | tuple | set):
            unseen += item
        elif hasattr(item, "__dict__"):
            unseen.append(vars(item))
    return total


def check_settings(settings: object) -> int:
    """Settings are echoed in events, and outlive their request. Returns their size."""
    if (nbytes := held_bytes(settings)) > MAX_SETTINGS_BYTES:
        raise TooLarge(
            f"The instructions, tools, metadata and other settings take {nbytes / 2**20:.1f} MiB of memory; the limit "
            f"is {MAX_SETTINGS_BYTES >> 20} MiB. Send less."
        )
    return nbytes
