"""The tuned decoder's small inputs, which say where a step's positions lie."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.kv_cache.buffers import Extent
from engine.layers.decoder import DecoderShape
from engine.runner.base import Row

Feed = dict[str, NDArray[Any]]


def lengths(held: Sequence[Extent]) -> Feed:
    """`held` is what each row's caches hold once the step is done."""
    feed: Feed = {}
    for extent, counts in zip(Extent._fields, zip(*held, strict=True), strict=True):
        feed[f"last.{extent}"] = np.array([count - 1 for count in counts], np.int32)
        feed[f"longest.{extent}"] = np.array(max(counts), np.int32)
    return feed


def angles(shape: DecoderShape, rows: Sequence[Row]) -> Feed:
    positions = np.array([[at] for row in rows for at in range(row.start, row.start + len(row.ids))], np.float32)
    feed: Feed = {"angle_rows": np.arange(len(positions)).reshape(len(rows), -1)}
    for name, frequencies in shape.frequencies.items():
        turned = positions * frequencies  # In float32, as in training.
        feed[f"cos.{name}"], feed[f"sin.{name}"] = np.cos(turned), np.sin(turned)
    return feed


def masks(shape: DecoderShape, row: Row, held: Extent) -> Feed:
    """What a bidirectional row adds to its attention scores. It sees all that is held, within the window."""
    full = sliding = np.zeros((1, held.full if row.bidirectional else 1), np.float32)
    if row.bidirectional and shape.window:
        behind = np.arange(row.start, held.full)[:, None] - np.arange(held.full - held.sliding, held.full)
        sliding = np.where(behind < shape.window, 0, -np.inf)
    return {"bidirectional": np.array(row.bidirectional), "mask.full": full, "mask.sliding": sliding}
