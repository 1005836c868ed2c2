"""A generation has one reader."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from engine import Delta, EngineError, Finished, Generation
from engine.generation import wake_readers
from tests.support.waiting import eventually

EVENTS = [Delta(0, "a"), Delta(0, "b"), Finished(0, "stop", 2)]


def end_with(generation, events):
    generation.put(events, last=True)
    wake_readers([generation])


def test_a_second_thread_is_refused_and_the_first_loses_nothing():
    waits = []
    generation = Generation("id", 1, (), lambda: waits.append(1))
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(generation.result)
        assert eventually(lambda: waits)
        try:
            with pytest.raises(EngineError, match="already has a reader"):
                generation.result()
            assert not generation.cancelled
        finally:
            end_with(generation, EVENTS)
        assert first.result()[0].text == "ab"
    with pytest.raises(EngineError, match="already has a reader"):
        generation.result()


def test_a_second_task_is_refused_but_may_follow_one_that_left():
    async def read():
        generation = Generation("id", 1, (), lambda: None)
        generation.put(EVENTS[:1])
        async for _ in generation:
            break
        asyncio.get_running_loop().call_later(0.01, end_with, generation, EVENTS[1:])
        return await asyncio.gather(generation.aresult(), generation.aresult(), return_exceptions=True)

    first, second = asyncio.run(asyncio.wait_for(read(), 10))
    assert first[0].text == "b" and isinstance(second, EngineError)


def test_readers_on_one_loop_are_woken_by_one_call(monkeypatch):
    async def read():
        loop, calls = asyncio.get_running_loop(), []
        generations = [Generation("id", 1, (), lambda: None) for _ in range(3)]
        reading = asyncio.gather(*(generation.aresult() for generation in generations))
        await asyncio.sleep(0)
        real = loop.call_soon_threadsafe
        monkeypatch.setattr(loop, "call_soon_threadsafe", lambda *given: calls.append(real(*given)))
        for generation in generations:
            generation.put(EVENTS, last=True)
        wake_readers(generations)
        return [replies[0].text for replies in await reading], len(calls)

    assert asyncio.run(asyncio.wait_for(read(), 10)) == (["ab"] * 3, 1)
