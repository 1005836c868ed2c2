"""The scheduler and the prefix cache, with no model."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import EngineConfig, GenerationFailed, OutOfMemory
from engine.core import scheduler as scheduling
from engine.core.scheduler import Scheduler
from engine.inputs.prompt import MultiModalItem, PlaceholderRange
from engine.kv_cache.prefix_cache import shared_length
from tests.core.scripted import ScriptedRunner, job, lone_reply, tokens


def make(runner=None, **config):
    ended = Counter()
    scheduler = Scheduler(runner or ScriptedRunner(), EngineConfig(**config), lambda job: ended.update([job]))
    return scheduler, ended


def finish(scheduler, *jobs):
    for one in jobs:
        scheduler.add(one)
    for _ in range(10_000):
        if not scheduler.step():
            return
    pytest.fail("it never comes to rest")


STEMS = [[], [0] * 20, [0] * 18 + [1, 2, 1]]
prompts = st.builds(list.__add__, st.sampled_from(STEMS), st.lists(st.integers(0, 2), min_size=1, max_size=12))
actions = st.one_of(
    st.tuples(st.just("arrive"), st.tuples(prompts, st.integers(1, 25), st.integers(1, 3))),
    st.tuples(st.just("step"), st.integers(1, 6)),
    st.tuples(st.just("cancel"), st.integers(0, 50)),
    st.tuples(st.just("fault"), st.sampled_from(["run", "reserve", "snapshot", "restore"])),
    st.tuples(st.just("flush"), st.none()),
)
runners = st.builds(ScriptedRunner, st.integers(58, 300), st.integers(1, 16), st.booleans(), st.booleans())


@settings(max_examples=400)
@given(runners, st.integers(1, 5), st.sampled_from([0, 40, 1000]), st.lists(actions, min_size=4, max_size=30))
def test_every_request_ends_once_with_its_own_answer_and_nothing_leaks(runner, running, cache_bytes, script):
    scheduler, ended = make(runner, max_running=running, prefix_cache_mb=cache_bytes / 1e6)
    jobs, faults = [], Counter()
    for action, value in script:
        if action == "arrive":
            jobs.append(job(*value))
            scheduler.add(jobs[-1])
        elif action == "cancel" and jobs:
            jobs[value % len(jobs)].generation.cancel()
        elif action == "fault":
            runner.fault = value
            faults[value] += 1
        elif action == "flush":
            scheduler.cache.clear()
        for _ in range(value if action == "step" else 0):
            scheduler.step()
            assert len(scheduler.slots.running) <= running
            assert runner.budget.used <= runner.budget.total and scheduler.cache.nbytes <= cache_bytes
    finish(scheduler)

    assert ended == Counter(jobs)
    assert sum(bool(one.error) for one in jobs) <= faults["run"] * running + faults["reserve"] + faults["restore"]
    for one in jobs:
        if one.error:
            with pytest.raises(GenerationFailed, match=r"scripted|RuntimeError"):
                one.generation.result()
            continue
        cancelled, expected, replies = one.generation.cancelled, lone_reply(one.prompt.ids, one.max_tokens), tokens(one)
        assert len(replies) == len(one.choices)
        assert all(reply == (expected[: len(reply)] if cancelled else expected) for reply in replies)
    scheduler.cache.clear()
    assert (runner.budget.used, runner.held, scheduler.slots.waiting, scheduler.jobs) == (0, {}, [], {})


@given(st.integers(0, 300), st.lists(st.integers(0, 1), max_size=5), st.lists(st.integers(0, 1), max_size=5))
def test_shared_length(stem, a, b):
    a, b = [7] * stem + a, [7] * stem + b
    assert shared_length(a, b) == max(n for n in range(min(len(a), len(b)) + 1) if a[:n] == b[:n])


def computed(runner):
    return sum(len(row.ids) for rows in runner.runs for row in rows)


@pytest.mark.parametrize("sliding", [False, True])
def test_choices_and_simultaneous_chats_share_their_prefill(sliding):
    scheduler, _ = make(runner := ScriptedRunner(sliding=sliding))
    finish(scheduler, job([1] * 100, 1, n=4))
    assert computed(runner) == 100 + 3
    runner.runs.clear()
    finish(scheduler, *(job([2] * 100 + [tail] * 10, 1) for tail in (0, 1, 2)))
    assert computed(runner) == 100 + 3 * 10


def test_a_prefix_that_two_prompts_share_is_saved_for_the_third():
    scheduler, _ = make(ScriptedRunner(sliding=True))
    jobs = [job([2] * 100 + [tail] + [0] * 40, 1) for tail in (0, 1, 2)]
    for one in jobs:
        finish(scheduler, one)
    assert [one.generation.cached_tokens for one in jobs] == [0, 0, 100]


def test_the_least_recently_used_entry_goes_first():
    scheduler, _ = make(prefix_cache_mb=25e-6)
    jobs = [job([token] * 10, 1) for token in (0, 1, 0, 2, 0, 1)]
    for one in jobs:
        finish(scheduler, one)
    assert [one.generation.cached_tokens for one in jobs] == [0, 0, 9, 0, 9, 0]


def test_media_are_told_apart_by_their_whole_hash():
    def showing(key, value):
        one = job([1] + [0] * 20 + [2], 5, placeholders=(PlaceholderRange(1, MultiModalItem(key, 0, 20, None)),))
        one.features.append(np.arange(value, value + 20)[:, None])
        return one

    scheduler, _ = make()
    for key, value, cached in [(bytes(32), 100, 0), (bytes(31) + b"x", 200, 1), (bytes(32), 100, 21)]:
        finish(scheduler, one := showing(key, value))
        assert one.generation.cached_tokens == cached
        assert tokens(one) == [lone_reply([1, *range(value, value + 20), 2], 5)]


def test_a_long_prompt_holds_up_neither_a_stream_nor_a_short_prompt():
    scheduler, ended = make(runner := ScriptedRunner(chunk=16), draft_tokens=0)
    scheduler.add(stream := job([0], 50))
    scheduler.add(long := job([1] * 1000, 1))
    scheduler.add(short := job([2] * 10, 1))
    for step in range(1, 21):
        scheduler.step()
        assert stream.generation.backlog == step
    assert short in ended and long not in ended
    assert max(len(row.ids) for rows in runner.runs for row in rows) == 4


@pytest.mark.parametrize("steps_before", [0, 1, 20])
def test_a_cancelled_request_costs_no_further_step(steps_before):
    scheduler, ended = make(runner := ScriptedRunner())
    scheduler.add(one := job([1] * 30, 500))
    for _ in range(steps_before):
        scheduler.step()
    one.generation.cancel()
    runner.runs.clear()
    finish(scheduler)
    assert (runner.runs, list(ended), one.generation.result()[0].finished.reason) == ([], [one], "abort")


def test_the_youngest_gives_way_when_memory_runs_out_and_still_finishes():
    scheduler, ended = make(ScriptedRunner(budget=70))
    finish(scheduler, *(jobs := [job([token] * 10, 50) for token in range(3)]))
    assert scheduler.slots.preemptions and list(ended) == jobs
    assert [tokens(one) for one in jobs] == [[lone_reply(one.prompt.ids, 50)] for one in jobs]


def test_one_request_of_many_choices_leaves_room_for_others():
    scheduler, ended = make(max_running=4)
    scheduler.add(greedy := job([1] * 5, 200, n=4))
    for _ in range(10):
        scheduler.step()
    scheduler.add(other := job([2], 3))
    for _ in range(3):
        scheduler.step()
    assert list(ended) == [other]
    finish(scheduler)
    assert tokens(greedy) == [lone_reply([1] * 5, 200)] * 4


class Crowded(ScriptedRunner):
    """Its device has less than its budget."""

    def reserve(self, slot, length):
        if self.budget.used + length - self.reserved.get(slot, 0) > 70:
            raise OutOfMemory("scripted")
        return super().reserve(slot, length)


def test_on_a_full_device_requests_wait_and_only_one_that_cannot_fit_alone_fails():
    scheduler, _ = make(Crowded())
    finish(scheduler, *(jobs := [job([token] * 30, 20) for token in range(3)]), huge := job([0] * 80, 1))
    assert [tokens(one) for one in jobs] == [[lone_reply(one.prompt.ids, 20)] for one in jobs]
    assert isinstance(huge.error, OutOfMemory)


def test_a_step_that_runs_out_of_memory_empties_the_prefix_cache(monkeypatch):
    def full(rows):
        raise OutOfMemory("scripted")

    scheduler, _ = make(runner := ScriptedRunner())
    finish(scheduler, job([1] * 10, 1))
    assert scheduler.cache.nbytes
    monkeypatch.setattr(runner, "run", full)
    finish(scheduler, job([2] * 10, 1))
    assert runner.budget.used == 0


def test_a_reader_that_stops_holds_no_slot_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(scheduling, "BACKLOG", 10)
    scheduler, ended = make(max_running=1, draft_tokens=0)
    finish(scheduler, slow := job([1], 18), other := job([2], 5))
    assert (list(ended), slow.generation.backlog, scheduler.slots.running) == ([other], 10, [])
    events = iter(slow.generation)
    first = [next(events).tokens[0].id for _ in range(10)]
    finish(scheduler)
    assert first + tokens(slow)[0] == lone_reply([1], 18)


def test_a_reader_that_never_returns_is_given_up(monkeypatch):
    monkeypatch.setattr(scheduling, "BACKLOG", 10)
    scheduler, _ = make(stalled_client_seconds=1e-9)
    finish(scheduler, slow := job([1], 50))
    scheduler.step()
    with pytest.raises(GenerationFailed, match="stopped reading"):
        slow.generation.result()
