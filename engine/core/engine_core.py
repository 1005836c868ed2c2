"""The one thread that steps the scheduler. Other threads reach it through its inbox."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from engine.core.scheduler import Scheduler
from engine.core.sequence import Job
from engine.errors import EngineError, GenerationFailed, Overloaded

log = logging.getLogger(__name__)

_IDLE_SECONDS = 0.25  # How late it may notice that a time limit has passed.
STOPPING = "The server is shutting down. Send the request again once it is back."


class EngineCore:
    def __init__(self, scheduler: Scheduler, on_lost: Callable[[Job], None]) -> None:
        """`on_lost` stands in for the scheduler's `on_end` for jobs that are left when the thread ends."""
        self._scheduler, self._on_lost = scheduler, on_lost
        self._inbox: deque[Job | Callable[[], None]] = deque()
        self._lock, self._woken = threading.Lock(), threading.Event()
        self._last_words: Callable[[], EngineError] | None = None
        self.deadline = float("inf")
        """When it ends, and fails whatever is left."""
        self.crashed = False
        self._thread = threading.Thread(target=self._live, name="engine-core", daemon=True)
        self._thread.start()

    def send(self, item: Job | Callable[[], None]) -> None:
        """A job to run, or something to call between steps."""
        with self._lock:
            if self._last_words:
                raise self._last_words()
            self._inbox.append(item)
        self.wake()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self.deadline = 0
        self.wake()
        self._thread.join()

    def _live(self) -> None:
        error: Callable[[], EngineError] = partial(Overloaded, STOPPING)
        try:
            while time.monotonic() < self.deadline:
                self._turn()
        except BaseException:
            log.exception("The engine's worker has died")
            self.crashed = True
            error = partial(GenerationFailed, "The engine's worker has died. Restart the server.")
        with self._lock:
            self._last_words = error
        # The runner is not touched again, since it may be what failed.
        for job in dict.fromkeys([*self._scheduler.jobs, *(item for item in self._inbox if isinstance(item, Job))]):
            job.error = error()
            self._on_lost(job)
            job.generation.put([], last=True, error=job.error)

    def _turn(self) -> None:
        self._woken.clear()
        while self._inbox:
            if isinstance(item := self._inbox[0], Job):
                self._scheduler.add(item)
            else:
                item()
            self._inbox.popleft()
        if not self._scheduler.step():
            self._woken.wait(_IDLE_SECONDS)
