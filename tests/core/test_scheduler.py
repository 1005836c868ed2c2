"""The scheduler and the block manager, with no model."""

import threading
from collections import Counter
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import EngineConfig, GenerationFailed, OutOfMemory
from engine.core import engine_core
from engine.core import scheduler as scheduling
from engine.core.engine_core import step
from engine.core.outbox import deliver
from engine.core.runner import Capabilities
from engine.core.scheduler import Scheduler
from engine.kv_cache.block_pool import shared_length
from engine.kv_cache.manager import PASSED
from engine.spec_decode.speculator import Speculator
from engine.text.prompt import MultiModalItem, PlaceholderRange
from tests.core.scripted import ScriptedRunner, job, lone_reply, successor, tokens


class Core:
    def __init__(self, config=None, **runner):
        self.runner, self.ended = ScriptedRunner(**runner), Counter()
        config = EngineConfig(**{"max_running": self.runner.cache.limits.running} | (config or {}))
        self.scheduler = Scheduler(self.runner, Speculator(), config)
        self.add, self.cache = self.scheduler.add, self.scheduler.cache

    def __repr__(self):
        return f"Core({self.runner.cache})"

    def step(self):
        """With its events delivered, as the next step would."""
        send = partial(deliver, on_end=lambda job: self.ended.update([job]))
        ran = step(self.scheduler, self.runner, send, lambda: self.runner.seconds)
        send(self.scheduler.take_outputs())
        return ran

    def finish(self, *jobs):
        for one in jobs:
            self.add(one)
        for _ in range(10_000):
            if not self.step():
                return
        pytest.fail("it never comes to rest")

    def cached(self, *prompts):
        """How much of each prompt is reused, when they are sent one after the other."""
        jobs = [job(prompt, 1) for prompt in prompts]
        for one in jobs:
            self.finish(one)
        return [one.generation.cached_tokens for one in jobs]

    @property
    def computed(self):
        return sum(len(row.ids) for rows in self.runner.runs for row in rows)


def assert_blocks_add_up(core):
    for window, pool in core.cache.pools.items():
        tables = [table.blocks[window] for table in core.scheduler.running]
        assert pool.references == Counter(block for table in tables for block in table if block != PASSED)
        assert sorted([*pool.references, *pool.cached, *pool._free]) == list(range(pool._untouched))
        assert pool._untouched <= pool.size and set(pool.cached) == set(pool._entries) - set(pool.references)
        assert sum(map(len, pool._children.values())) == len(pool._entries)
    limits = core.runner.cache.limits
    assert core.cache.used_bytes <= limits.budget and core.cache.prefix_bytes <= limits.prefix_bytes


def predictions(job):
    return [(token.id, token.rank) for token in job.generation.prompt_logprobs]


def lone_predictions(ids):
    return [(id, successor(ids[:at]) if at else None) for at, id in enumerate(ids)]


STEMS = [[], [0] * 20, [0] * 18 + [1, 2, 1]]
prompts = st.builds(list.__add__, st.sampled_from(STEMS), st.lists(st.integers(0, 2), min_size=1, max_size=12))
first_scored = st.none() | st.integers(0, 30)
actions = st.one_of(
    st.tuples(st.just("arrive"), st.tuples(prompts, st.integers(1, 25), st.integers(1, 3), first_scored)),
    st.tuples(st.just("step"), st.integers(1, 6)),
    st.tuples(st.just("cancel"), st.integers(0, 50)),
    st.tuples(st.just("fault"), st.integers(1, 3)),
    st.tuples(st.just("flush"), st.none()),
)
cores = st.builds(
    Core,
    budget=st.integers(140, 400) | st.just(140),
    chunk=st.integers(1, 16),
    windows=st.sampled_from([(0,), (0, 2), (0, 9), (6,)]),
    block_size=st.sampled_from([1, 4, 8]),
    running=st.integers(1, 5),
    prefix_bytes=st.sampled_from([0, 40, 1000]),
)


@settings(max_examples=1500)
@given(cores, st.lists(actions, min_size=4, max_size=30))
@pytest.mark.slow
def test_every_request_ends_once_with_its_own_answer_and_no_block_leaks(core, script):
    jobs, faults, limits = [], 0, core.runner.cache.limits
    for action, value in script:
        if action == "arrive":
            jobs.append(job(*value))
            core.add(jobs[-1])
        elif action == "cancel" and jobs:
            jobs[value % len(jobs)].generation.cancel()
        elif action == "fault":
            core.runner.faults, faults = value, faults + value
        elif action == "flush":
            core.cache.flush()
        for _ in range(value if action == "step" else 0):
            core.step()
            assert len(core.scheduler.running) <= limits.running
            assert_blocks_add_up(core)
    core.finish()

    assert core.ended == Counter(jobs)
    assert sum(bool(one.error) for one in jobs) <= faults
    assert all(sum(len(row.ids) for row in rows) <= max(limits.chunk, limits.running) for rows in core.runner.runs)
    for one in jobs:
        if one.error:
            with pytest.raises(GenerationFailed, match="RuntimeError"):
                one.generation.result()
            continue
        cancelled, expected, replies = one.generation.cancelled, lone_reply(one.prompt.ids, one.max_tokens), tokens(one)
        assert len(replies) == len(one.choices)
        assert all(reply == (expected[: len(reply)] if cancelled else expected) for reply in replies)
        scores, first = predictions(one), one.choices[0].first_scored
        expected = [] if first is None else lone_predictions(one.prompt.ids)[first:]
        assert scores == (expected[: len(scores)] if cancelled and not any(replies) else expected)
    assert_blocks_add_up(core)
    core.cache.flush()
    assert (core.cache.used_bytes, core.scheduler.waiting, core.scheduler.jobs) == (0, [], {})


@given(st.integers(0, 300), st.lists(st.integers(0, 1), max_size=5), st.lists(st.integers(0, 1), max_size=5))
def test_shared_length(stem, a, b):
    a, b = [7] * stem + a, [7] * stem + b
    assert shared_length(a, b) == max(n for n in range(min(len(a), len(b)) + 1) if a[:n] == b[:n])


SLIDING = (0, 8)


@pytest.mark.parametrize("windows", [(0,), SLIDING])
def test_choices_and_simultaneous_chats_share_their_prefill(windows):
    core = Core(windows=windows)
    core.finish(job([1] * 102, 1, n=4))
    assert core.computed == 102 + 3
    core.runner.runs.clear()
    core.finish(*(job([2] * 102 + [tail] * 10, 1) for tail in (0, 1, 2)))
    assert core.computed == 102 + 3 * 10


def test_sixteen_chats_hold_one_copy_of_their_system_prompt():
    core = Core({"draft_tokens": 0}, chunk=64, prefix_bytes=1)
    for n in range(16):
        core.add(job([1] * 400 + [10 + n], 30))
    for _ in range(20):
        core.step()
    assert len(core.scheduler.running) == 16
    assert core.cache.used_bytes <= 400 + 16 * 20


def test_a_sliding_layer_holds_its_window_and_no_more():
    core = Core(windows=SLIDING, prefix_bytes=0)
    core.add(job([1] * 300, 100))
    while core.step():
        assert len(core.cache.pools[8].references) * 4 <= 8 + 8 + 4


def test_a_prefix_that_two_prompts_share_is_kept_for_the_third():
    assert Core(windows=SLIDING).cached(*([2] * 101 + [tail] + [0] * 100 for tail in (0, 1, 2))) == [0, 0, 101]


def test_another_question_about_one_document_finds_it():
    assert Core(windows=SLIDING).cached(*([2] * 301 + [tail] * 40 for tail in (0, 1))) == [0, 301]


def test_the_next_turn_computes_only_its_own_tokens_however_large_the_blocks():
    core = Core(windows=SLIDING, block_size=256)
    core.finish(first := job([1] * 10, 20))
    assert core.cached([1] * 10 + tokens(first)[0] + [2] * 5) == [29]


def test_the_least_recently_used_blocks_go_first():
    assert Core(prefix_bytes=24).cached(*([token] * 10 for token in (0, 1, 0, 2, 0, 1))) == [0, 0, 9, 0, 9, 0]


def test_a_request_that_must_wait_evicts_nothing():
    core = Core({"draft_tokens": 0}, budget=100)
    core.cached([2] * 20)
    core.add(job([0] * 40, 20))
    core.add(large := job([1] * 70, 1))
    for _ in range(15):
        core.step()
    assert (core.scheduler.waiting[0].job, core.cache.prefix_bytes) == (large, 20)


@pytest.mark.parametrize(("budget", "start"), [(10**6, 0), (500, 1)], ids=["for a shared prefix", "for room"])
def test_a_waiting_prompt_is_not_matched_again_at_every_step(monkeypatch, budget, start):
    core, matched = Core(budget=budget), []
    match = core.cache.match
    monkeypatch.setattr(core.cache, "match", lambda *arguments: matched.append(1) or match(*arguments))
    jobs = [job([start * number, *[1] * 400, number], 2) for number in range(9)]
    core.finish(*jobs)
    assert [tokens(one) for one in jobs] == [[lone_reply(one.prompt.ids, 2)] for one in jobs]
    assert len(core.runner.runs) > 50 and len(matched) <= 2 * len(jobs)


@pytest.mark.parametrize(("on_cpu", "expected"), [(True, [False, True]), (False, [False, False])])
def test_only_short_steps_on_the_cpu_take_turns_with_other_models(monkeypatch, on_cpu, expected):
    core, held = Core(chunk=100), []
    execute = core.runner.execute
    monkeypatch.setattr(engine_core, "_CPU_TURN", turn := threading.Lock())
    monkeypatch.setattr(core.runner, "execute", lambda batch: held.append(turn.locked()) or execute(batch))
    core.add(job([1] * 100, 2))
    while step(core.scheduler, core.runner, list, on_cpu=on_cpu):
        pass
    assert held == expected


def test_media_are_told_apart_by_their_whole_hash():
    def showing(key, value):
        one = job([1] + [0] * 20 + [2], 5, placeholders=(PlaceholderRange(1, MultiModalItem(key, 0, 20, None)),))
        one.features.append(np.arange(value, value + 20)[:, None])
        return one

    core = Core()
    for key, value, cached in [(bytes(32), 100, 0), (bytes(31) + b"x", 200, 1), (bytes(32), 100, 21)]:
        core.finish(one := showing(key, value))
        assert one.generation.cached_tokens == cached
        assert tokens(one) == [lone_reply([1, *range(value, value + 20), 2], 5)]


def test_a_long_prompt_holds_up_neither_a_stream_nor_a_short_prompt():
    core = Core({"draft_tokens": 0}, chunk=16)
    core.add(stream := job([0], 50))
    core.step()
    core.add(long := job([1] * 1000, 1))
    core.add(short := job([2] * 10, 1))
    for count in range(2, 21):
        core.step()
        assert stream.generation.backlog == count
    assert short in core.ended and long not in core.ended
    assert max(len(row.ids) for rows in core.runner.runs for row in rows) == 4


@pytest.mark.parametrize("first_alone", [False, True])
def test_eight_short_prompts_take_one_pass_or_two(first_alone):
    core, jobs = Core(chunk=256), [job([n] * 20, 5) for n in range(8)]
    for one in jobs:
        core.add(one)
        if first_alone and one is jobs[0]:
            core.step()
    core.step()
    assert all(one.generation.backlog for one in jobs) and len(core.runner.runs) == 1 + first_alone


def test_a_deep_prompt_is_slowed_only_beside_others(monkeypatch):
    monkeypatch.setattr(scheduling, "_DEEP", 32)
    alone, shared = Core(chunk=16), Core(chunk=16)
    alone.finish(job([1] * 96, 1))
    assert [len(row.ids) for (row,) in alone.runner.runs] == [16] * 6
    shared.finish(job([2], 100), job([1] * 96, 1))
    assert {len(row.ids) for rows in shared.runner.runs for row in rows[1:] if 32 <= row.start < 60} == {2}


def test_a_steps_events_go_out_as_the_next_one_launches(monkeypatch):
    core, stream, seen = Core({"draft_tokens": 0}), job([1], 3), []

    def execute(batch, real=core.runner.execute):
        before = stream.generation.backlog
        batch.on_launch()
        seen.append((before, stream.generation.backlog))
        return real(batch)

    monkeypatch.setattr(core.runner, "execute", execute)
    core.add(stream)
    while step(core.scheduler, core.runner, partial(deliver, on_end=lambda job: None)):
        pass
    assert seen == [(0, 0), (0, 1), (1, 2)] and tokens(stream) == [lone_reply([1], 3)]


@pytest.mark.parametrize(("streams", "largest"), [(1, 5), (2, 5), (5, 5), (6, 16), (17, 64)])
def test_drafts_never_take_a_step_over_an_edge(monkeypatch, streams, largest):
    monkeypatch.setattr(Speculator, "propose", lambda self, streams: [[0] * each.most for each in streams])
    monkeypatch.setattr(ScriptedRunner, "capabilities", Capabilities(edges=(5, 16)))
    core = Core(chunk=64, running=streams)
    for n in range(streams):
        core.add(job([n], 20))
    core.step()
    core.step()
    assert sum(len(row.ids) for row in core.runner.runs[1]) == largest


def test_decodes_drafts_and_several_prompts_share_a_step(monkeypatch):
    monkeypatch.setattr(Speculator, "propose", lambda self, streams: [[0, 0][: each.most] for each in streams])
    core, jobs = Core(chunk=64), [job([n], 20) for n in range(2)] + [job([n] * 10, 20) for n in (3, 4)]
    for pair in (jobs[:2], jobs[2:]):
        for one in pair:
            core.add(one)
        core.step()
    assert [(len(row.ids), row.wanted) for row in core.runner.runs[1]] == [(3, 3), (3, 3), (10, 1), (10, 1)]
    core.finish()
    assert [tokens(one) for one in jobs] == [[lone_reply(one.prompt.ids, 20)] for one in jobs]
    assert 0 < core.scheduler.accepted < core.scheduler.drafted


def test_the_proposer_learns_the_time_of_steps_that_hold_no_prompt(monkeypatch):
    recorded = []
    monkeypatch.setattr(Speculator, "propose", lambda self, streams: [[0, 0] for _ in streams])
    monkeypatch.setattr(Speculator, "record", lambda self, *measured: recorded.append(measured))
    core = Core(chunk=64)
    for prompt in ([1] * 5, [2] * 5):
        core.add(job(prompt, 20))
        core.step()
        core.step()
    assert recorded == [(1, 3, 13), (2, 6, 16)]


@pytest.mark.parametrize("steps_before", [0, 1, 20])
def test_a_cancelled_request_costs_no_further_step(steps_before):
    core = Core()
    core.add(one := job([1] * 30, 500))
    for _ in range(steps_before):
        core.step()
    one.generation.cancel()
    core.runner.runs.clear()
    core.finish()
    assert (core.runner.runs, list(core.ended), one.generation.result()[0].finished.reason) == ([], [one], "abort")


def test_the_youngest_gives_way_when_memory_runs_out_and_still_finishes():
    core = Core(budget=70)
    core.finish(*(jobs := [job([token] * 10, 50) for token in range(3)]))
    assert core.scheduler.preemptions and list(core.ended) == jobs
    assert [tokens(one) for one in jobs] == [[lone_reply(one.prompt.ids, 50)] for one in jobs]


def test_a_one_token_prompt_can_give_way_before_its_first_step():
    core = Core({"draft_tokens": 0}, budget=12, chunk=2, prefix_bytes=0)
    core.add(stream := job([0], 9))
    for _ in range(3):
        core.step()
    core.finish(*(others := [job([token], 2) for token in (1, 2)]))
    assert core.scheduler.preemptions and set(core.ended) == {stream, *others}


def test_one_request_of_many_choices_leaves_room_for_others():
    core = Core(running=4)
    core.add(greedy := job([1] * 5, 200, n=4))
    for _ in range(10):
        core.step()
    core.add(other := job([2], 3))
    for _ in range(3):
        core.step()
    assert list(core.ended) == [other]
    core.finish()
    assert tokens(greedy) == [lone_reply([1] * 5, 200)] * 4


def test_a_row_that_fails_its_batch_ends_only_its_own_request(monkeypatch):
    def execute(batch):
        if any(9 in row.ids for row in batch.rows):
            raise OutOfMemory("scripted")
        return real(batch)

    core = Core(chunk=64)
    real = core.runner.execute
    monkeypatch.setattr(core.runner, "execute", execute)
    core.finish(before := job([1] * 5, 9), faulty := job([9] * 5, 9), after := job([2] * 5, 9))
    assert isinstance(faulty.error, OutOfMemory)
    assert [tokens(one) for one in (before, after)] == [[lone_reply([token] * 5, 9)] for token in (1, 2)]


def test_a_reader_that_stops_holds_no_blocks_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(scheduling, "BACKLOG", 10)
    core = Core({"draft_tokens": 0}, running=1)
    core.finish(slow := job([1], 18), other := job([2], 5))
    assert (list(core.ended), slow.generation.backlog, core.cache.pools[0].references) == ([other], 10, {})
    events = iter(slow.generation)
    first = [next(events).tokens[0].id for _ in range(10)]
    core.finish()
    assert first + tokens(slow)[0] == lone_reply([1], 18)


def test_a_reader_that_never_returns_is_given_up(monkeypatch):
    monkeypatch.setattr(scheduling, "BACKLOG", 10)
    core = Core({"stalled_client_seconds": 1e-9})
    core.finish(slow := job([1], 50))
    core.step()
    with pytest.raises(GenerationFailed, match="stopped reading"):
        slow.generation.result()


def test_a_step_scores_a_bounded_number_of_positions_however_many_prompts_ask():
    core = Core(chunk=256)
    core.finish(*(jobs := [job([n] * 150, 1, n=2, first_scored=0) for n in range(3)]))
    assert max(sum(len(row.targets) for row in rows) for rows in core.runner.runs) == 64
    assert sum(row.wanted for rows in core.runner.runs for row in rows) == 3 * (149 + 2)
    assert [predictions(one) for one in jobs] == [lone_predictions(one.prompt.ids) for one in jobs]


def test_the_cache_serves_only_what_lies_before_the_first_score():
    core = Core()
    core.cached([1] * 50)
    for first, cached in [(0, 0), (30, 29), (50, 49)]:
        core.finish(one := job([1] * 50, 1, first_scored=first))
        assert (one.generation.cached_tokens, predictions(one)) == (cached, lone_predictions([1] * 50)[first:])


def test_a_prompt_that_gives_way_half_scored_goes_on_where_it_was():
    core = Core({"draft_tokens": 0}, budget=52, chunk=4, prefix_bytes=0)
    core.add(job([0], 45))
    core.finish(one := job([1, 2] * 20, 1, first_scored=0))
    rows = [row for rows in core.runner.runs for row in rows if row.start == 0 and row.ids[0] == 1]
    assert [bool(row.targets) for row in rows] == [True, False]
    assert predictions(one) == lone_predictions(one.prompt.ids)


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("first", [0, 3, 50])
def test_a_mediums_positions_get_no_score_and_no_logits(bidirectional, first):
    item, ids = MultiModalItem(bytes(32), 0, 100, None, bidirectional), [1, 2, 1] + [0] * 100 + [2, 1]
    one = job(ids, 1, first_scored=first, placeholders=(PlaceholderRange(3, item),))
    one.features.append(np.zeros((100, 1), int))
    (core := Core(longest_item=100)).finish(one)
    expected = [(id, None if 3 <= at < 103 else rank) for at, (id, rank) in enumerate(lone_predictions(ids))]
    assert predictions(one) == expected[first:]
    assert sum(row.wanted for rows in core.runner.runs for row in rows) == (5 if first == 0 else 3)
