"""Saved caches of earlier prompts and replies, least recently used first."""

import contextlib
from dataclasses import dataclass
from typing import NamedTuple

from engine.core.sequence import Key
from engine.errors import OutOfMemory
from engine.runner.base import Runner, Snapshot

_MOST_ENTRIES = 256  # A look-up visits them all.


@dataclass(eq=False)
class _Entry:
    keys: list[Key]
    snapshot: Snapshot


class Match(NamedTuple):
    snapshot: Snapshot | None
    length: int
    """How much the snapshot can restore."""
    shared: int
    """The longest prefix shared with any entry. It exceeds `length` if that entry's sliding windows have moved on."""


def shared_length(a: list[Key], b: list[Key]) -> int:
    # Slices compare in C. The stride grows while they match, then narrows onto the difference.
    done, stride, limit = 0, 8, min(len(a), len(b))
    while stride and done < limit:
        end = min(done + stride, limit)
        if a[done:end] == b[done:end]:
            done, stride = end, stride * 2
        else:
            stride = (end - done) // 4 or int(end - done > 1)
    return done


class PrefixCache:
    """It draws on the runner's budget, and gives way whenever a running request needs the room."""

    def __init__(self, runner: Runner, limit: int) -> None:
        self._runner, self._limit = runner, limit
        self._entries: list[_Entry] = []
        self.nbytes = 0

    def match(self, keys: list[Key]) -> Match:
        best, length, longest = None, 0, 0
        for entry in self._entries:
            shared = shared_length(keys, entry.keys)
            longest = max(longest, shared)
            if shared >= max(length, entry.snapshot.earliest, 1):
                best, length = entry, shared
        if best is None:
            return Match(None, 0, longest)
        self._entries.remove(best)
        self._entries.append(best)
        return Match(best.snapshot, length, longest)

    def save(self, slot: int, keys: list[Key]) -> None:
        """Keep the slot's first `len(keys)` positions, if they are new and there is room."""
        size, budget = self._runner.snapshot_bytes(slot, len(keys)), self._runner.budget
        if size is None or size > self._limit or not budget.allows(size - self.nbytes):
            return
        if self.match(keys).length == len(keys):
            return
        while self.nbytes + size > self._limit or not budget.allows(size) or len(self._entries) >= _MOST_ENTRIES:
            self.evict()
        with contextlib.suppress(OutOfMemory):
            snapshot = self._runner.snapshot(slot, len(keys))
            for entry in list(self._entries):
                if snapshot.earliest <= entry.snapshot.earliest and shared_length(keys, entry.keys) == len(entry.keys):
                    self._drop(entry)  # The new one restores all that it could.
            self._entries.append(_Entry(keys, snapshot))
            self._count(snapshot.nbytes)

    def evict(self) -> bool:
        """Drop the least recently used entry, if there is one."""
        if not self._entries:
            return False
        self._drop(self._entries[0])
        return True

    def clear(self) -> None:
        while self.evict():
            pass

    def _drop(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        self._count(-entry.snapshot.nbytes)

    def _count(self, change: int) -> None:
        self.nbytes += change
        self._runner.budget.used += change
