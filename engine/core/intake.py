"""Counts the requests that the engine holds, from before they are prepared until they end."""

import threading

from engine.errors import STOPPING, Overloaded


class Intake:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._changed = threading.Condition()
        self.count = 0
        self.closed = False

    def enter(self, excused: int = 0) -> None:
        """`excused` of those held wait on their own readers. Up to the limit again, they keep nobody else out."""
        with self._changed:
            if self.closed:
                raise Overloaded(STOPPING)
            if self.count - min(excused, self._limit) >= self._limit:
                raise Overloaded(
                    f"The queue is full, with {self._limit} requests. Retry shortly, or raise max_waiting in "
                    "engine_config.json."
                )
            self.count += 1

    def wait_to_enter(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.closed or self.count < self._limit)
            self.enter()

    def leave(self) -> None:
        with self._changed:
            self.count -= 1
            self._changed.notify_all()

    def wait_until_empty(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self.count, seconds)
