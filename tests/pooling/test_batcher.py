"""Which inputs share a run, on a runner that only notes what it is given."""

import threading

import numpy as np
import pytest

from engine import GenerationFailed, Overloaded
from engine.pooling.batcher import Batcher

POISON = 13


class Runner:
    """An input's row is its length. The first run waits until the test has queued everything."""

    def __init__(self, pads):
        self.pads, self.runs, self.begun, self.go = pads, [], threading.Event(), threading.Event()

    def run(self, inputs):
        self.begun.set()
        self.go.wait()
        self.runs.append(lengths := [len(input) for input in inputs])
        if POISON in lengths:
            raise GenerationFailed("poisoned")
        return np.array(lengths)[:, None]


@pytest.fixture
def start():
    def start(pads, first, *later):
        started.append(batcher := Batcher(runner := Runner(pads), 100, print))
        futures = [batcher.submit([range(length) for length in first])]
        runner.begun.wait()
        futures += [batcher.submit([range(length) for length in lengths]) for lengths in later]
        return batcher, runner, futures

    started = []
    yield start
    for batcher in started:
        batcher.close()


def finish(runner, futures):
    runner.go.set()
    return [future.result()[:, 0].tolist() for future in futures]


def test_padded_runs_hold_like_lengths_from_all_requests(start):
    requests = [1], [10, 50, 9, 130], [48, 10, 30]
    _, runner, futures = start(True, *requests)
    assert finish(runner, futures) == list(requests)
    assert runner.runs == [[1], [130], [48], [50], [30], [10, 9, 10]]


def test_packed_runs_are_filled_to_the_budget(start):
    requests = [1], [10, 60, 70, 9], [30, 11]
    _, runner, futures = start(False, *requests)
    assert finish(runner, futures) == list(requests)
    assert runner.runs == [[1], [70, 10, 9, 11], [30, 60]]


@pytest.mark.parametrize("pads", [False, True])
def test_a_query_waits_for_one_run_of_a_bulk_job(start, pads):
    _, runner, futures = start(pads, [50] * 20, [5])
    finish(runner, futures)
    assert 5 in runner.runs[1] and max(map(sum, runner.runs)) == 100


def test_a_cancelled_request_is_dropped_and_a_failure_ends_only_its_own(start):
    _, runner, (bulk, poisoned, sound) = start(False, [50] * 20, [POISON], [12])
    bulk.cancel()
    assert finish(runner, [sound]) == [[12]]
    with pytest.raises(GenerationFailed, match="poisoned"):
        poisoned.result()
    assert runner.runs == [[50, 50], [POISON, 12], [POISON], [12]]


def test_closing_ends_what_is_left(start):
    batcher, runner, (bulk,) = start(False, [50] * 20)
    threading.Timer(0.2, runner.go.set).start()
    batcher.close()
    with pytest.raises(Overloaded):
        bulk.result()
    with pytest.raises(Overloaded):
        batcher.submit([range(1)])
