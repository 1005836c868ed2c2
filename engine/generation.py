"""The caller's end of an admitted request: a stream of events that any thread or event loop can read."""

import asyncio
import contextlib
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from dataclasses import replace
from typing import Literal, NamedTuple, TypeVar

from engine.errors import EngineError
from engine.events import Event, Reply, Token, replies

T = TypeVar("T")


class _Waiter(NamedTuple):
    """A reader that has run out of events."""

    wake: Callable[[], None]
    loop: asyncio.AbstractEventLoop | None = None
    """The loop on which `wake` must be called, if any."""


class Generation:
    """Iterate over it, with `for` or `async for`, or call `result`. A failure is raised after the events before it.

    A second reader gets an EngineError. Whoever stops reading early calls `cancel`; `with` does so on leaving.
    """

    def __init__(self, id: str, prompt_tokens: int, notices: tuple[str, ...], wake_core: Callable[[], None]) -> None:
        self.id = id
        self.prompt_tokens = prompt_tokens
        self.cached_tokens = 0
        """Prompt tokens taken from the prefix cache; final once the first event is out."""
        self.prompt_logprobs: list[Token] = []
        """The prompt's tokens from `prompt_logprobs_start` on, if asked for; final once the first event is out."""
        self.notices = notices
        """ASCII sentences about input that was left out, such as the oldest messages."""
        self.cancelled = False
        self.last_read = time.monotonic()
        self._wake_core = wake_core
        self._events: deque[Event] = deque()
        self._ended = self._read_to_end = False
        self._reader: weakref.ref[object] | None = None
        self._owner: object = None
        self._error: EngineError | None = None
        self._lock = threading.Lock()
        self._waiter: _Waiter | None = None

    def cancel(self) -> None:
        """Stop working on it. Each unfinished choice ends with the reason `abort`. Harmless once it has ended."""
        self.cancelled = True
        self._wake_core()

    def result(self) -> list[Reply]:
        events = iter(self)  # Before the `with`, so that a second reader does not cancel the first.
        with self:
            return self._replies(events)

    async def aresult(self) -> list[Reply]:
        events = aiter(self)
        with self:
            return self._replies([event async for event in events])

    def _replies(self, events: Iterable[Event]) -> list[Reply]:
        return [replace(reply, prompt_logprobs=tuple(self.prompt_logprobs)) for reply in replies(events)]

    def __enter__(self) -> "Generation":
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __iter__(self) -> Iterator[Event]:
        return self._claim(self._read(), threading.current_thread())

    def __aiter__(self) -> AsyncIterator[Event]:
        return self._claim(self._aread(), object())

    def _claim(self, reader: T, owner: object) -> T:
        """A reader may go on where one that was dropped left off. So may a thread, which cannot be waiting in both."""
        with self._lock:
            if self._read_to_end or (self._reader and self._reader() is not None and self._owner is not owner):
                raise EngineError("This generation already has a reader. Read it once, and share what you read.")
            self._reader, self._owner = weakref.ref(reader), owner
        return reader

    def _read(self) -> Iterator[Event]:
        ready = threading.Event()
        waiter = _Waiter(ready.set)
        while (event := self._take(waiter)) is not False:
            if event is None:
                ready.wait()
                ready.clear()
            else:
                yield event

    async def _aread(self) -> AsyncIterator[Event]:
        ready = asyncio.Event()
        waiter = _Waiter(ready.set, asyncio.get_running_loop())
        while (event := self._take(waiter)) is not False:
            if event is None:
                await ready.wait()
                ready.clear()
            else:
                yield event

    def _take(self, waiter: _Waiter) -> Event | Literal[False] | None:
        """The next event; False at the end; None if there is none yet, and then the waiter will be woken."""
        with self._lock:
            self.last_read = time.monotonic()
            if self._events:
                return self._events.popleft()
            if self._error:
                raise self._error
            if self._ended:
                self._read_to_end = True
                return False
            self._waiter = waiter
        self._wake_core()  # It may have paused this request for its backlog.
        return None

    # The rest is the engine's end.

    @property
    def backlog(self) -> int:
        return len(self._events)

    def put(self, events: Iterable[Event], *, last: bool = False, error: EngineError | None = None) -> None:
        """A reader that is waiting sees them after `wake_readers`."""
        with self._lock:
            self._events.extend(events)
            self._ended, self._error = self._ended or last, self._error or error

    def take_waiter(self) -> _Waiter | None:
        with self._lock:
            waiter, self._waiter = self._waiter, None
        return waiter


def wake_readers(generations: Iterable[Generation]) -> None:
    """Waking an event loop takes a system call, so all of its readers share one."""
    waiters = defaultdict(list)
    for generation in generations:
        if waiter := generation.take_waiter():
            waiters[waiter.loop].append(waiter)
    for loop, group in waiters.items():
        if loop is None:
            _wake(group)
        else:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_wake, group)


def _wake(waiters: Iterable[_Waiter]) -> None:
    for waiter in waiters:
        waiter.wake()
