"""Limits, failures and shutdown, through the Engine."""

import threading
import time

import numpy as np
import pytest

from engine import GenerationFailed, InvalidRequest, Overloaded
from engine.runner.embedder import embed
from engine.runner.model_runner import ModelRunner
from engine.runtime.session import Session
from tests.support.loading import answer, load, question, request_for

ENDLESS = question("Count to 50.", ignore_eos=True)
COUNT = " ".join(map(str, range(1, 51)))


def test_a_failed_step_that_leaves_nan_behind_harms_no_later_request(cache_dir, monkeypatch):
    def poisoned(session, rows, real=embed):
        inputs = real(session, rows)
        inputs["inputs_embeds"][0, [len(row.ids) > 1 for row in rows for _ in row.ids]] = np.nan
        return inputs

    with load(cache_dir, config={"draft_tokens": 0}) as engine, engine.submit(ENDLESS) as neighbor:
        next(iter(neighbor))
        with monkeypatch.context() as patch:
            patch.setattr("engine.runner.model_runner.embed", poisoned)
            with pytest.raises(GenerationFailed, match="finite"):
                answer(engine, "What is 3 plus 4?")
        assert answer(engine, "What is 3 plus 4?") == "The sum is 7."
        neighbor.cancel()
        assert neighbor.result()[0].finished.reason in ("abort", "length")


def test_a_failed_encoder_ends_only_its_request(cache_dir, reference, monkeypatch):
    with load(cache_dir, media=True) as engine:
        monkeypatch.setattr(Session, "run", lambda self, feed: np.zeros((1, 96), np.float32))
        failing, neighbor = engine.submit(request_for(reference["audio"])), engine.submit(question("Count to 50."))
        with pytest.raises(GenerationFailed, match="rows"):
            failing.result()
        assert neighbor.result()[0].text == COUNT
        monkeypatch.undo()
        assert engine.submit(request_for(reference["audio"])).result()[0].text == "low high"


def test_tokens_flow_while_an_encoder_runs_and_its_output_is_reused(cache_dir, reference, monkeypatch):
    def held_up(self, feed, real=Session.run):
        gate.wait(60)
        return real(self, feed)

    gate = threading.Event()
    with load(cache_dir, media=True, config={"prefix_cache_mb": 0}) as engine:
        monkeypatch.setattr(Session, "run", held_up)
        before, image = engine.stats().component_runs["vision_encoder"], engine.submit(request_for(reference["image"]))
        assert (answer(engine), image.backlog) == ("The sum is 7.", 0)
        gate.set()
        assert image.result()[0].text == engine.submit(request_for(reference["image"])).result()[0].text == "red"
        assert engine.stats().component_runs["vision_encoder"] == before + 1


def test_a_dead_worker_fails_every_stream_and_the_health_check(cache_dir, monkeypatch):
    with load(cache_dir, config={"max_running": 1}) as engine:
        generations = [engine.submit(ENDLESS) for _ in range(3)]
        monkeypatch.setattr(engine._scheduler, "schedule", lambda: 1 / 0)  # Not the class: other engines live on.
        for generation in generations:
            with pytest.raises(GenerationFailed, match="worker has died"):
                generation.result()
        assert not engine.stats().healthy
        with pytest.raises(GenerationFailed, match="worker has died"):
            engine.submit(ENDLESS)


def test_closing_refuses_new_work_and_ends_what_outlasts_the_limit(cache_dir, monkeypatch):
    monkeypatch.setattr(
        ModelRunner, "execute", lambda self, rows, real=ModelRunner.execute: time.sleep(0.01) or real(self, rows)
    )
    with load(cache_dir, config={"shutdown_seconds": 0.2}) as engine:
        generation = engine.submit(ENDLESS)
    for late in (generation.result, lambda: engine.submit(ENDLESS)):
        with pytest.raises(Overloaded, match="shutting down"):
            late()


@pytest.mark.parametrize(("decoder", "gigabytes"), [("tuned", 0.0003), ("published", 0.0008)])
@pytest.mark.slow
def test_a_tight_budget_makes_requests_wait_and_refuses_those_that_never_fit(cache_dir, decoder, gigabytes):
    with load(cache_dir, decoder=decoder, config={"cpu_cache_gb": gigabytes}) as engine:
        context = engine.info.context
        assert 160 < context < 1000
        generations = [engine.submit(question("Count to 50.")) for _ in range(5)]
        assert [generation.result()[0].text for generation in generations] == [COUNT] * 5
        assert engine.stats().preemptions
        with pytest.raises(InvalidRequest, match=f"16 tokens and max_tokens is 2000.*holds {context}"):
            engine.submit(question("Count to 50.", max_tokens=2000))
        (reply,) = engine.submit(ENDLESS).result()
        assert (reply.finished.reason, 16 + len(reply.tokens)) == ("length", context)
        engine.flush_cache()
        assert answer(engine) == "The sum is 7."


@pytest.mark.slow
def test_drafts_change_no_token(cache_dir, free_drafts):
    replies = []
    for drafts in (0, 8):
        with load(cache_dir, config={"draft_tokens": drafts, "prefill_chunk_size": 12}) as engine:
            request = question("Count to 50.", ignore_eos=True, max_tokens=500)
            replies.append([token.id for token in engine.submit(request).result()[0].tokens])
            stats = engine.stats()
    assert replies[0] == replies[1]
    assert 0 < stats.accepted_draft_tokens < stats.drafted_tokens
