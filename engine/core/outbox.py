"""Hands each step's events to their readers, on a thread of its own, so that the next step need not wait."""

import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import NamedTuple

from engine.core.sequence import Job
from engine.errors import EngineError
from engine.events import Event
from engine.generation import wake_readers


class Output(NamedTuple):
    job: Job
    events: Sequence[Event]
    last: bool = False
    error: EngineError | None = None


def deliver(outputs: Sequence[Output], on_end: Callable[[Job], None]) -> None:
    """`on_end` is called just before a job's reader can see its end."""
    for job, events, last, error in outputs:
        if last:
            on_end(job)
        job.generation.put(events, last=last, error=error)
    wake_readers(output.job.generation for output in outputs)


class Outbox:
    def __init__(self, on_end: Callable[[Job], None]) -> None:
        self._queue: SimpleQueue[Sequence[Output] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(on_end,), name="engine-output", daemon=True)
        self._thread.start()

    def send(self, outputs: Sequence[Output]) -> None:
        if outputs:
            self._queue.put(outputs)

    def close(self) -> None:
        """Wait until all that was sent is delivered."""
        self._queue.put(None)
        self._thread.join()

    def _run(self, on_end: Callable[[Job], None]) -> None:
        for outputs in iter(self._queue.get, None):
            deliver(outputs, on_end)
