"""Any number of requests through the engine's bounded queue, with the replies in the requests' order."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count, islice
from typing import TypeVar

from engine.errors import EngineError
from engine.events import Reply
from engine.generation import Generation

T = TypeVar("T")

_AHEAD = 16
"""How many times `at_once` may be finished and waiting behind one long reply."""


def in_order(
    submit: Callable[[T], Generation], requests: Iterable[T], at_once: int, return_errors: bool
) -> Iterator[Reply | EngineError]:
    """Closing the iterator cancels what is left. Each request has a reader, since one without would be paused."""
    running, closed = set[Generation](), threading.Event()

    def answer(request: T) -> list[Reply]:
        running.add(generation := submit(request))
        try:
            if closed.is_set():
                generation.cancel()
            return generation.result()
        finally:
            running.discard(generation)

    pool, waiting, left = ThreadPoolExecutor(at_once, "engine-bulk"), deque[Future[list[Reply]]](), iter(requests)
    try:
        for number in count():
            waiting += (pool.submit(answer, request) for request in islice(left, _AHEAD * at_once - len(waiting)))
            if not waiting:
                return
            try:
                yield from waiting.popleft().result()
            except EngineError as error:
                error.add_note(f"This error came from request {number}, counted from 0.")
                if not return_errors:
                    raise
                yield error
    finally:
        closed.set()
        pool.shutdown(wait=False, cancel_futures=True)
        for generation in running.copy():
            generation.cancel()
