"""Compares a loaded drafter with what transformers recorded."""

from itertools import islice

import numpy as np

from engine.core.batch import Row
from engine.loading.probes import distance
from engine.runner.dummy_run import DummyRun
from engine.spec_decode.proposer import Stream
from tests.models.driving import recorded


def streams_after_a_rejection(model, record):
    """For each recorded length. Its last step held three drafts, of which the last two were wrong."""
    dummy_run, ids, streams = DummyRun(model.runner), record["ids"].tolist(), []
    for length in record["lengths"].tolist():
        table = dummy_run.table()
        for start in range(0, length - 2, 16):
            dummy_run.step([Row(table, start, ids[start : min(start + 16, length - 2)], 0)])
        (result,) = dummy_run.step([Row(table, length - 2, [*ids[length - 2 : length], 300, 301], 4)])
        streams.append(Stream(None, ids[: length + 1], 8, table.blocks, result.hidden[1]))
    return streams


def distance_from_transformers(model, name, exact):
    """For all streams at once, and each alone. Unless `exact`, a draft may have a few other candidates."""
    record, ours, theirs = recorded(name), [], []
    streams, logits = streams_after_a_rejection(model, record), record["logits"]
    for rows in ([0, 1, 2, 3], [3, 1, 0], [0], [3]):
        steps = islice(model.draft_runner.steps([streams[row] for row in rows]), logits.shape[1])
        for step, (tokens, outputs) in enumerate(steps):
            expected = logits[rows, step]
            assert tokens == expected.argmax(axis=1).tolist()
            ours.append(outputs["logits"].copy())
            theirs.append(np.take_along_axis(expected, outputs["ids"], axis=1))
    ours, theirs = np.concatenate(ours), np.concatenate(theirs)
    shared = np.isin(theirs, logits.min(axis=2), invert=True)  # transformers fills the other ids with one low number.
    assert shared.mean() >= (1 if exact else 0.95)
    return distance(np.where(shared, ours, theirs), theirs)
