"""The blocks of one kind of layer: free, held by sequences, or kept as the prefix cache."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator
from itertools import groupby

Keys = tuple[int, ...]
"""What fills a block's positions, as far as it is filled."""


class BlockPool:
    """A block is found by its parent, the chained hash of all positions before it, and by its own keys."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.references: dict[int, int] = {}
        self.cached: OrderedDict[int, int] = OrderedDict()
        """Blocks that can be found and that nobody holds, with the time of their release, oldest first."""
        self._free: list[int] = []
        self._untouched = 0  # Freed blocks go first, so that memory which was never needed is never resident.
        self._entries: dict[int, tuple[bytes, Keys]] = {}
        self._children: dict[bytes, list[tuple[Keys, int]]] = {}  # Sorted. No one's keys begin another's.

    @property
    def available(self) -> int:
        return self.size - len(self.references)

    def free_runs(self) -> Iterator[range]:
        """Of the blocks that have been used and now hold nothing."""
        for _, run in groupby(enumerate(sorted(self._free)), lambda pair: pair[1] - pair[0]):
            blocks = [block for _, block in run]
            yield range(blocks[0], blocks[-1] + 1)

    def allocate(self) -> int:
        if not self._free and self._untouched < self.size:
            self._free.append(self._untouched)
            self._untouched += 1
        elif not self._free:
            self.forget(next(iter(self.cached)))
        return self.hold(self._free.pop())

    def hold(self, block: int) -> int:
        self.references[block] = self.references.get(block, 0) + 1
        self.cached.pop(block, None)
        return block

    def release(self, block: int, time: int) -> None:
        self.references[block] -= 1
        if not self.references[block]:
            del self.references[block]
            if block in self._entries:
                self.cached[block] = time
            else:
                self._free.append(block)

    def find(self, parent: bytes, keys: Keys) -> tuple[int, int]:
        """The block that begins with most of the keys, and with how many. (-1, 0) if there is none."""
        siblings = self._children.get(parent, [])
        at = bisect_left(siblings, (keys,))
        count, block = max(
            ((shared_length(keys, other), block) for other, block in siblings[max(at - 1, 0) : at + 1]), default=(0, -1)
        )
        return (block, count) if count else (-1, 0)

    def publish(self, block: int, parent: bytes, keys: Keys) -> None:
        """Make a held block findable. Its holder may still append to it, but changes none of these positions."""
        if self._entries.get(block) == (parent, keys):
            return
        other, count = self.find(parent, keys)
        if count and count == len(self._entries[other][1]):
            self.forget(other)  # This one serves all that it did.
        elif count == len(keys):
            return
        self.forget(block)
        self._entries[block] = parent, keys
        siblings = self._children.setdefault(parent, [])
        siblings.insert(bisect_left(siblings, (keys,)), (keys, block))

    def forget(self, block: int) -> None:
        if block in self._entries:
            parent, keys = self._entries.pop(block)
            siblings = self._children[parent]
            del siblings[bisect_left(siblings, (keys,))]
            if not siblings:
                del self._children[parent]
        if self.cached.pop(block, None) is not None:
            self._free.append(block)

    def forget_all(self) -> None:
        for block in list(self._entries):
            self.forget(block)


def shared_length(a: Keys | list[int], b: Keys | list[int]) -> int:
    # Slices compare in C. The stride grows while they match, then narrows onto the difference.
    done, stride, limit = 0, 16, min(len(a), len(b))
    while stride and done < limit:
        end = min(done + stride, limit)
        if a[done:end] == b[done:end]:
            done, stride = end, stride * 2
        else:
            stride = (end - done) // 4 or int(end - done > 1)
    return done
