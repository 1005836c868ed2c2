"""Ids and encoder rows to the decoder's input."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.runner.base import Row
from engine.runtime.session import Session


def embed(session: Session, rows: Sequence[Row]) -> dict[str, NDArray[Any]]:
    ids = np.array([row.ids for row in rows], np.int64)
    runs = [
        (index, slice(offset, offset + len(features)), features)
        for index, row in enumerate(rows)
        for offset, features in row.embeddings
    ]
    for index, place, _ in runs:
        ids[index, place] = 0  # Gemma 4's per-layer table takes the padding token for every placeholder.
    inputs = session.run_all({"input_ids": ids})
    for index, place, features in runs:
        inputs["inputs_embeds"][index, place] = features
    return inputs
