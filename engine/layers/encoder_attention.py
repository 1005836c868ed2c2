"""An encoder's attention in plain operators, a few queries at a time, so that no matrix of scores is large."""

from collections.abc import Callable
from typing import NamedTuple

from engine.layers.builder import Builder, Value
from engine.runtime.devices.base import Device
from engine.weights.export import UnknownLayout

MOST_SCORE_BYTES = 2**27
"""Past this, WebGPU's Softmax can be wrong."""
_MOST_PARTS = 64
_NO_END = 2**62
QUERIES = -2
"""Their axis."""


class LargestRun(NamedTuple):
    """The largest run of an encoder."""

    heads: int
    length: int
    """Of one input."""
    tokens: int
    """Of all its inputs together."""

    def mask_fits(self, device: Device) -> bool:
        """An export may make a mask with a row for each query, and that stays whole."""
        return not device.largest_tensor or 4 * self.tokens * self.length <= device.largest_tensor

    def parts(self) -> list[range]:
        """The queries that are taken at a time. A short input leaves the later ones empty. Raises UnknownLayout."""
        rows = max(1, MOST_SCORE_BYTES // (4 * self.heads * self.tokens) - 1)
        starts = range(0, self.length, rows)
        if len(starts) > _MOST_PARTS:
            raise UnknownLayout(f"attention over its {self.length} tokens is too large for this GPU's operators")
        return [range(start, _NO_END if start == starts[-1] else start + rows) for start in starts]


def plain_attention(
    b: Builder,
    qkv: list[Value],
    scale: Value | None,
    largest: LargestRun,
    bias: Callable[[range], Value] | None = None,
) -> Value:
    """Operands and result are [inputs, length, heads * size]. `bias` gives what is added to some queries' scores."""
    q, k, v = (b.reshape(x, 0, 0, largest.heads, -1) for x in qkv)
    q = b.op("Transpose", b.mul(q, scale) if scale else q, perm=[0, 2, 1, 3])
    k = b.op("Transpose", k, perm=[0, 2, 3, 1])
    v = b.op("Transpose", v, perm=[0, 2, 1, 3])
    results = []
    for part in largest.parts():
        scores = b.op("MatMul", some_queries(b, q, part), k)
        weights = b.op("Softmax", b.add(scores, bias(part)) if bias else scores, axis=-1)
        results.append(b.op("MatMul", weights, v))
    return b.reshape(b.op("Transpose", joined(b, results), perm=[0, 2, 1, 3]), 0, 0, -1)


def some_queries(b: Builder, x: Value, part: range) -> Value:
    """WebGPU's Softmax refuses an empty tensor, so every later part is led by the first query.

    A mask with one row for all queries thus stays whole.
    """
    rows = b.slice(x, part, QUERIES)
    return b.op("Concat", b.slice(x, range(1), QUERIES), rows, axis=QUERIES) if part.start else rows


def joined(b: Builder, results: list[Value]) -> Value:
    """Without the rows that `some_queries` added."""
    first, *later = results
    return b.op("Concat", first, *(b.slice(x, range(1, _NO_END), QUERIES) for x in later), axis=QUERIES)
