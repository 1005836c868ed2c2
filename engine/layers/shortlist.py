"""The nodes that pick a row's likeliest tokens, so that the sampler need not read, or copy, a megabyte for each."""

import math

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from engine.arrays import Floats
from engine.layers.builder import FLOAT, INT32, INT64, Builder, Value

_LENGTH = 128
"""Twice Gemma's top_k, which leaves room for bans and ties."""
_MOST_GROUPS = 64
"""On a GPU, TopK and LogSoftmax give each row one block of threads. In groups, a row fills the card."""
_SORTED_AT_ONCE = 2048
"""WebGPU's TopK sorts so many numbers in one dispatch, and takes dozens for more."""
_PADDING = -1e30


def shortlist_shapes(vocab_size: int) -> dict[str, int]:
    """How many numbers each output has for one row of logits."""
    length = min(_LENGTH, vocab_size)
    groups = max(n for n in range(1, _MOST_GROUPS + 1) if vocab_size % n == 0 and vocab_size // n >= length)
    return {"top.ids": length, "top.logits": length, "normalizers": groups}


def write_shortlist(b: Builder, logits: Value, vocab_size: int) -> None:
    """A GPU also gives `normalizers`: each group's log of the sum of exponentials."""
    length, _, groups = shortlist_shapes(vocab_size).values()
    if b.kernels:
        values, ids = b.kernel("Shortlist", logits, outputs=2, size=length)
        b.output("top.ids", ids, INT32)
        b.output("top.logits", values, FLOAT)
        return
    size, count = vocab_size // groups, b.constant([length])
    grouped = b.reshape(logits, -1, groups, size)
    values, places = b.node("TopK", grouped, count, outputs=2)
    ids = b.add(places, b.weight(ir.tensor(np.arange(0, vocab_size, size, dtype=np.int64)[:, None])))
    values, places = b.node("TopK", b.reshape(values, 0, -1), count, outputs=2)
    b.output("top.ids", b.op("GatherElements", b.reshape(ids, 0, -1), places, axis=1), INT64)
    b.output("top.logits", values, FLOAT)
    first, shifted = (b.reshape(b.slice(x, range(1), 2), -1, groups) for x in (grouped, b.op("LogSoftmax", grouped)))
    b.output("normalizers", b.op("Sub", first, shifted), FLOAT)


def summary_width(vocab_size: int) -> int:
    """Without the hidden state."""
    return 2 * min(_LENGTH, vocab_size) + math.ceil(vocab_size / _SORTED_AT_ONCE)


def write_summary(b: Builder, logits: Value, vocab_size: int, hidden: Value | None) -> None:
    """The shortlist for WebGPU, where each output that is read is a wait for the GPU. So there is one, in float32.

    A row of `summary` has the ids, their logits, each group's sum of exp(logit - largest), and the hidden state.
    """
    length = min(_LENGTH, vocab_size)

    def in_groups(x: Value, width: int) -> Value:
        size = min(width, _SORTED_AT_ONCE)
        if width % size:
            x = b.op("Pad", x, b.constant([0, 0, 0, -width % size]), b.constant(_PADDING, FLOAT))
        return b.reshape(x, 0, -1, size)

    def best(grouped: Value) -> list[Value]:
        return b.node("TopK", grouped, b.constant([length]), outputs=2)

    grouped = in_groups(b.reshape(logits, -1, vocab_size), vocab_size)
    values, places = best(grouped)
    starts = np.arange(0, vocab_size, _SORTED_AT_ONCE, dtype=np.float32)
    ids = b.add(b.cast(places, INT64, FLOAT), b.weight(ir.tensor(starts[:, None])))
    width = len(starts) * length
    while width > length:
        values, ids = (in_groups(b.reshape(x, 0, -1), width) for x in (values, ids))
        values, places = best(values)
        ids = b.op("GatherElements", ids, places, axis=2)
        width = math.ceil(width / _SORTED_AT_ONCE) * length
    weights = b.op("Exp", b.op("Sub", grouped, b.slice(values, range(1), 2)))
    sums = b.op("ReduceSum", weights, b.constant([2]), keepdims=0)
    parts = b.reshape(ids, 0, -1), b.reshape(values, 0, -1), sums, *([hidden] if hidden else [])
    b.output("summary", b.op("Concat", *parts, axis=1), FLOAT)


def read_summary(
    summary: Floats, vocab_size: int
) -> tuple[NDArray[np.int64], Floats, NDArray[np.float64], Floats | None]:
    """Each row's ids, their logits, its normalizer and its hidden state."""
    length = min(_LENGTH, vocab_size)
    ids, logits, sums, hidden = np.split(summary, [length, 2 * length, summary_width(vocab_size)], axis=1)
    with np.errstate(all="ignore"):  # The caller looks for a normalizer that is not finite.
        normalizers = logits[:, 0] + np.log(sums.sum(axis=1, dtype=np.float64))
    return ids.astype(np.int64), logits, normalizers, hidden if hidden.size else None
