"""How many tokens are drafted, and from where, on simulated machines."""

import logging
import random
from collections import Counter

import pytest

from engine.errors import DeviceLost
from engine.spec_decode.proposer import Stream
from engine.spec_decode.speculator import Speculator


def memory_bound(tokens):
    """E2B on our AVX2 kernels."""
    return {1: 1, 2: 0.99, 3: 1.16}.get(tokens, 0.39 + 0.25 * tokens)


def compute_bound(tokens):
    return 0.1 + 0.9 * tokens


def launch_bound(tokens):
    return 1 + 0.01 * tokens


class Text:
    """A reply that is known in advance. Unless it `repeats`, no token of it comes twice."""

    def __init__(self, length, repeats=False):
        self.ids = [n % 50 if repeats else n for n in range(100 + length)]
        self.known = 100


class Machine:
    """It is the drafter, the clock and the scheduler."""

    def __init__(self, step_cost, acceptance, drafter_cost=0.03, noise=0):
        self.step_cost, self.acceptance, self.drafter_cost, self.noise = step_cost, acceptance, drafter_cost, noise
        self.random, self.now, self.runs = random.Random(0), 0, 0
        self.speculator = Speculator(self, lambda: self.now)

    def busy(self, step):
        return 1

    def draft(self, streams, count):
        self.now += count * self.drafter_cost
        self.runs += count
        drafts = [stream.key.ids[len(stream.ids) :][:count] for stream in streams]
        return [[id if self.random.random() < self.acceptance else -1 for id in draft] for draft in drafts]

    def gain(self, length=1500, streams=1, repeats=False):
        """Its speed over that without drafts, until the first stream ends."""
        texts, began, self.lengths = [Text(length, repeats) for _ in range(streams)], self.now, Counter()
        while all(left := [len(text.ids) - text.known for text in texts]):
            asked = [Stream(t, t.ids[: t.known], min(8, n - 1), hidden=0) for t, n in zip(texts, left, strict=True)]
            drafts = self.speculator.propose(asked)
            assert all(len(draft) <= stream.most for draft, stream in zip(drafts, asked, strict=True))
            tokens = streams + sum(map(len, drafts))
            self.now += self.step_cost(tokens)
            slowdown = self.busy(self.lengths.total()) + self.noise * self.random.random()
            self.speculator.record(streams, tokens, self.step_cost(tokens) * slowdown)
            self.lengths.update(map(len, drafts))
            for text, draft in zip(texts, drafts, strict=True):
                text.known += 1 + [*draft, -1].index(-1)
        return sum(text.known - 100 for text in texts) / streams * self.step_cost(streams) / (self.now - began)


def best_gain(step_cost, acceptance, streams):
    """Of any fixed number of drafts, by the textbook's formula."""
    return max(
        (1 - acceptance ** (k + 1)) / (1 - acceptance) * step_cost(streams) / (step_cost(streams * (k + 1)) + 0.03 * k)
        for k in range(9)
    )


@pytest.mark.parametrize("streams", [1, 4])
@pytest.mark.parametrize("acceptance", [0.2, 0.5, 0.8])
@pytest.mark.parametrize("step_cost", [memory_bound, compute_bound, launch_bound])
def test_it_comes_near_to_the_best_fixed_number_of_drafts(step_cost, acceptance, streams):
    machine = Machine(step_cost, acceptance, noise=0.1)
    assert machine.gain(1500 // streams * 2, streams) > 0.94 * best_gain(step_cost, acceptance, streams)


@pytest.mark.parametrize("streams", [1, 8])
@pytest.mark.parametrize("drafter_cost", [0.02, 0.5])
@pytest.mark.parametrize("step_cost", [memory_bound, compute_bound, launch_bound])
def test_drafts_that_never_hit_cost_under_3_percent(step_cost, drafter_cost, streams):
    machine = Machine(step_cost, 0, drafter_cost, noise=0.1)
    assert machine.gain(600, streams) > 0.97
    assert machine.gain(100, streams) > 0.98, "a later request does not learn it again"


def test_so_do_those_of_one_stream_after_others_have_hit():
    machine = Machine(memory_bound, 0.8)
    machine.gain()
    machine.acceptance = 0
    assert machine.gain(300) > 0.97


def test_it_notices_when_drafts_begin_to_hit():
    machine = Machine(memory_bound, 0)
    machine.gain()
    machine.acceptance = 0.8
    assert machine.gain(300) > 1.7


def test_it_follows_a_machine_whose_costs_change():
    machine = Machine(compute_bound, 0.6)
    machine.gain()
    assert machine.lengths.most_common(1)[0][0] == 0
    machine.step_cost = launch_bound
    machine.gain()
    assert machine.lengths.most_common(1)[0][0] >= 3


def test_moments_when_the_machine_is_busy_cost_little():
    machine = Machine(memory_bound, 0.8, noise=0.1)
    machine.busy = lambda step: 2 if step % 100 in range(20, 32) else 1
    assert machine.gain() > 0.9 * best_gain(memory_bound, 0.8, 1)


def test_lookups_win_where_they_are_better():
    machine = Machine(memory_bound, 0.5)
    assert machine.gain(repeats=True) > 3.2
    assert machine.runs < machine.lengths.total() / 2


def test_more_streams_draft_only_what_is_surer():
    def usual_length(streams):
        (machine := Machine(memory_bound, 0.7)).gain(300, streams)
        return sum(machine.lengths.elements()) / machine.lengths.total()

    assert usual_length(1) > usual_length(2) > usual_length(16)


def test_guesses_are_scored_even_if_they_are_not_drafted():
    machine = Machine(compute_bound, 0.3, drafter_cost=0.001)
    machine.gain()
    assert machine.lengths[0] > 1400 and machine.speculator.guesses > 1400
    assert machine.speculator.hits / machine.speculator.guesses == pytest.approx(0.3, abs=0.04)


def failing(error):
    def draft(streams, count):
        raise error

    machine = Machine(memory_bound, 0.8)
    machine.draft = draft
    return machine


def test_a_drafter_that_fails_leaves_the_lookups(caplog):
    with caplog.at_level(logging.WARNING):
        assert failing(RuntimeError("it broke")).gain(repeats=True) > 3.2
    assert [record.getMessage() for record in caplog.records] == [
        "Continuing without the draft model, which failed: it broke"
    ]


def test_a_lost_device_is_not_hidden():
    with pytest.raises(DeviceLost):
        failing(DeviceLost("gone")).gain()
