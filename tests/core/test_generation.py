"""A generation has one reader."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from engine import Delta, EngineError, Finished, Generation
from tests.support.waiting import eventually

EVENTS = [Delta(0, "a"), Delta(0, "b"), Finished(0, "stop", 2)]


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
            generation.put(EVENTS, last=True)
        assert first.result()[0].text == "ab"
    with pytest.raises(EngineError, match="already has a reader"):
        generation.result()


def test_a_second_task_is_refused_but_may_follow_one_that_left():
    async def read():
        generation = Generation("id", 1, (), lambda: None)
        generation.put(EVENTS[:1])
        async for _ in generation:
            break
        asyncio.get_running_loop().call_later(0.01, lambda: generation.put(EVENTS[1:], last=True))
        return await asyncio.gather(generation.aresult(), generation.aresult(), return_exceptions=True)

    first, second = asyncio.run(asyncio.wait_for(read(), 10))
    assert first[0].text == "b" and isinstance(second, EngineError)
