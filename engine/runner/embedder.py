"""Ids and encoder rows to the decoder's input."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.core.batch import Row
from engine.runtime.session import Session


def embed(session: Session, rows: Sequence[Row]) -> dict[str, NDArray[Any]]:
    """[1, tokens, ...], with the rows end to end."""
    ids = np.array([[id for row in rows for id in row.ids]], np.int64)
    runs = [
        (slice(first + offset, first + offset + len(features)), features)
        for row, first in zip(rows, accumulate((len(row.ids) for row in rows), initial=0), strict=False)
        for offset, features in row.embeddings
    ]
    for place, _ in runs:
        ids[0, place] = 0  # Gemma 4's per-layer table takes the padding token for every placeholder.
    inputs = session.run_all({"input_ids": ids})
    for place, features in runs:
        inputs["inputs_embeds"][0, place] = features
    return inputs
