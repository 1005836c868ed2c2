"""Gives sequences their blocks, and finds the blocks of earlier prompts and replies again."""

import hashlib
import itertools
import math
from array import array
from collections.abc import MutableSequence
from dataclasses import dataclass, field
from typing import NamedTuple

from engine.kv_cache.block_pool import BlockPool, Keys
from engine.kv_cache.config import CacheConfig

PASSED = -1
"""Stands in a sliding layer's table for a block that the window has left behind."""


@dataclass(eq=False)
class BlockTable:
    """A running sequence's blocks, by window. Position p lies in block number p // block size."""

    blocks: dict[int, MutableSequence[int]]
    reused: int = 0
    """The positions that came from the prefix cache."""
    epoch: int = 0


@dataclass
class Prefix:
    """What a sequence's positions hold: each one's token, or the hash of the media file that fills it, as a number."""

    keys: list[int]
    parents: list[bytes] = field(default_factory=lambda: [b""])

    def block(self, index: int, size: int, end: int) -> tuple[bytes, Keys]:
        """The chained hash of all before a block, and the block's keys up to position `end`."""
        while (done := len(self.parents) - 1) < index:
            keys = self.keys[done * size : (done + 1) * size]
            self.parents.append(hashlib.sha256(self.parents[-1] + repr(keys).encode()).digest())
        return self.parents[index], tuple(self.keys[index * size : min((index + 1) * size, end)])


class Match(NamedTuple):
    length: int
    """The positions that need not be computed."""
    shared: int
    """The positions that the full layers hold. It exceeds `length` if the sliding layers' window there is gone."""
    blocks: dict[int, list[int]]


class Copy(NamedTuple):
    window: int
    source: int
    target: int


class KVCacheManager:
    def __init__(self, config: CacheConfig) -> None:
        self.config, self._size = config, config.block_size
        self.pools = {window: BlockPool(count) for window, count in config.blocks.items()}
        self.copies: list[Copy] = []
        """To be made, in order, before anything more is written. So a source need not be held until then."""
        self._limit = config.limits.prefix_bytes
        self._clock, self._epoch = itertools.count(), 0

    @property
    def reuses(self) -> bool:
        return self._limit > 0

    @property
    def available(self) -> list[int]:
        """Each pool's blocks that no sequence holds."""
        return [pool.available for pool in self.pools.values()]

    @property
    def prefix_bytes(self) -> int:
        return sum(len(pool.cached) * self.config.block_bytes[window] for window, pool in self.pools.items())

    @property
    def used_bytes(self) -> int:
        held = sum(len(pool.references) * self.config.block_bytes[window] for window, pool in self.pools.items())
        return held + self.prefix_bytes

    def empty_table(self) -> BlockTable:
        """Its blocks are arrays, since every step copies them."""
        return BlockTable({window: array("i") for window in self.pools}, epoch=self._epoch)

    def match(self, prefix: Prefix, end: int) -> Match:
        """The longest beginning, within `end` positions, of which every layer holds what the next position sees."""
        found: dict[int, list[int]] = {window: [] for window in self.pools}
        unbroken, length, shared = dict.fromkeys(self.pools, 0), 0, 0
        for index, start in enumerate(range(0, end * self.reuses, self._size)):
            counts = {}
            for window, pool in self.pools.items():
                block, counts[window] = pool.find(*prefix.block(index, self._size, end))
                found[window].append(block)
            reach, shared = start + min(counts.values()), start + counts[0] if 0 in counts else shared
            if reach > start and all(unbroken[window] <= _first_seen(window, reach) for window in self.pools):
                length = reach
            unbroken |= {window: start + self._size for window, count in counts.items() if count < self._size}
            if unbroken.get(0):
                break
        for window, blocks in found.items():
            passed = _first_seen(window, length) // self._size
            found[window] = [PASSED] * passed + blocks[passed : self._count(length)]
        return Match(length, max(shared, length), found)

    def open(self, match: Match, length: int) -> BlockTable | None:
        """A table that begins with the match and has room for a prompt. None, and nothing is evicted, if none fits."""
        whole = match.length // self._size
        ends = dict.fromkeys(self.pools, min(length, match.length + self.config.limits.chunk))
        ends[0] = length  # Sliding layers take their blocks as they go.
        for window, pool in self.pools.items():
            idle = sum(block in pool.cached for block in match.blocks[window][:whole])
            if idle + self._count(ends[window]) - whole > pool.available:
                return None
        table = self.empty_table()
        table.reused = match.length
        for window, pool in self.pools.items():
            shared, partial = match.blocks[window][:whole], match.blocks[window][whole:]
            blocks = table.blocks[window]
            blocks.extend(block if block == PASSED else pool.hold(block) for block in shared)
            blocks.extend(pool.allocate() for _ in range(whole, self._count(ends[window])))
            # A block that is only partly ours is copied, since we will write the rest of it.
            self.copies += [Copy(window, source, blocks[whole]) for source in partial if source != blocks[whole]]
        return table

    def extend(self, table: BlockTable, start: int, end: int) -> bool:
        """Make room for computing these positions, and give back what none of them sees. False if there is no room."""
        count, lacking = self._count(end), {}
        for window, blocks in table.blocks.items():
            if passed := _first_seen(window, start) // self._size:
                self._release(window, blocks, passed)
            if count > len(blocks):
                lacking[window] = count - len(blocks)
        if not lacking:
            return True
        if any(number > self.pools[window].available for window, number in lacking.items()):
            return False
        for window, number in lacking.items():
            table.blocks[window].extend(self.pools[window].allocate() for _ in range(number))
        return True

    def publish(self, table: BlockTable, prefix: Prefix, start: int, end: int, *, everything: bool) -> None:
        """Offer positions that were just computed to other sequences: the full layers' whole blocks, or everything.

        Sliding layers' blocks are kept only around `everything`. All of them would triple the cost of Gemma 4's tokens.
        """
        if not self.reuses or table.epoch != self._epoch:
            return
        indices = range(self._count(end)) if everything else range(start // self._size, end // self._size)
        if not indices:
            return
        for window, blocks in table.blocks.items():
            if window and not everything:
                continue
            for index in indices:
                if blocks[index] != PASSED:
                    self.pools[window].publish(blocks[index], *prefix.block(index, self._size, end))

    def close(self, table: BlockTable, *, spoiled: bool = False) -> None:
        """If it is spoiled, nothing that it computed will be found again."""
        for window, blocks in table.blocks.items():
            for block in blocks[table.reused // self._size :] if spoiled else ():
                self.pools[window].forget(block)
            self._release(window, blocks, len(blocks))

    def flush(self) -> None:
        """Nothing that was computed, or begun, before now will be found again."""
        self._epoch += 1
        for pool in self.pools.values():
            pool.forget_all()

    def _count(self, length: int) -> int:
        if length and self.config.reserve:
            length = self.config.reserve(length)
        return math.ceil(length / self._size)

    def _release(self, window: int, blocks: MutableSequence[int], end: int) -> None:
        """Last first, so that a prefix is evicted from its end."""
        while end and blocks[end - 1] != PASSED:
            end -= 1
            self.pools[window].release(blocks[end], next(self._clock))
            blocks[end] = PASSED
            while self.prefix_bytes > self._limit:
                pool = min(
                    (pool for pool in self.pools.values() if pool.cached),
                    key=lambda pool: next(iter(pool.cached.values())),
                )
                pool.forget(next(iter(pool.cached)))


def _first_seen(window: int, position: int) -> int:
    return max(0, position + 1 - window) if window else 0
