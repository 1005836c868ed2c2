"""The KV cache's shape: its tensors, and how many blocks of them the memory holds."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

_MOST_NUMBERS = 2**31 - 1  # In one tensor: a GPU's kernels count them in 32 bits.


@dataclass(frozen=True)
class CacheTensor:
    name: str
    shape: tuple[int, ...]
    """That of one block. Blocks follow each other along the first dimension."""
    dtype: ir.DataType
    window: int = 0
    """0 for full attention. Tensors with one window share a pool of blocks, and so one table in a sequence."""

    @property
    def block_bytes(self) -> int:
        return math.prod(self.shape) * int(self.dtype.itemsize)

    def most_blocks(self, largest_tensor: int | None) -> int:
        return largest_tensor // self.block_bytes if largest_tensor else _MOST_NUMBERS // math.prod(self.shape)


@dataclass(frozen=True)
class CacheLimits:
    """What the settings and the model allow."""

    budget: int
    context: int
    chunk: int
    running: int
    prefix_bytes: int = 0
    longest_item: int = 0
    """Of those multimodal items that must be computed in one step."""
    largest_tensor: int | None = None
    """The device's, in bytes."""


@dataclass(frozen=True)
class CacheConfig:
    limits: CacheLimits
    context: int
    """The longest sequence that the model allows and that fits the budget alone."""
    block_size: int
    block_bytes: Mapping[int, int]
    blocks: Mapping[int, int]
    """Both by window."""
    reserve: Callable[[int], int] | None = None
    """The positions that a sequence of some length takes, if they are more than its length."""
    scratch_bytes: int = 0
    """The part of the budget that is left to the session, for a step of the longest sequence."""

    @property
    def total_bytes(self) -> int:
        return self.scratch_bytes + sum(count * self.block_bytes[window] for window, count in self.blocks.items())

    @classmethod
    def fit(
        cls, tensors: Sequence[CacheTensor], block_size: int, limits: CacheLimits, scratch: int = 0
    ) -> "CacheConfig":
        """`scratch` is what a step takes beside the cache for each position of its sequence."""
        sizes = Counter[int]()
        for tensor in tensors:
            sizes[tensor.window] += tensor.block_bytes

        def needed(window: int, length: int) -> int:
            held = window + max(limits.chunk, limits.longest_item) + block_size if window else length
            return math.ceil(min(length, held) / block_size)

        def alone(length: int) -> int:
            return sum(needed(window, length) * size for window, size in sizes.items()) + scratch * length

        context = bisect_right(range(1, limits.context + 1), limits.budget, key=alone)
        blocks, spare = {window: needed(window, context) for window in sizes}, limits.budget - alone(context)
        useful = {}
        for window, size in sizes.items():
            most = min(tensor.most_blocks(limits.largest_tensor) for tensor in tensors if tensor.window == window)
            useful[window] = min(limits.running * blocks[window] + limits.prefix_bytes // size, most) - blocks[window]
        # The pools share what is left equally, and the one that can use less leaves its surplus to the other.
        for done, window in enumerate(sorted(sizes, key=lambda window: useful[window] * sizes[window])):
            more = max(0, min(useful[window], spare // (len(sizes) - done) // sizes[window]))
            blocks[window] += more
            spare -= more * sizes[window]
        return cls(limits, context, block_size, dict(sizes), blocks, scratch_bytes=scratch * context)
