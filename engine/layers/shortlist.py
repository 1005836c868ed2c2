"""The nodes that pick a row's likeliest tokens, so that the sampler need not read, or copy, a megabyte for each."""

import numpy as np
import onnx_ir as ir

from engine.layers.builder import FLOAT, INT32, INT64, Builder, Value

_LENGTH = 128
"""Twice Gemma's top_k, which leaves room for bans and ties."""
_MOST_GROUPS = 64
"""On a GPU, TopK and LogSoftmax give each row one block of threads. In groups, a row fills the card."""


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
