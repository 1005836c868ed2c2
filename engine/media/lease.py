"""What a request may use while it is prepared: memory for its media, and a place for each kind of work.

Each request is prepared on a thread of its own, which works only while it has a place. It holds one place at a time
and none while it waits for another, so slow work of one kind never delays another kind.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Literal

from engine.errors import EngineError

Work = Literal[
    "text", "grammar", "download", "file", "document", "image", "audio", "video", "large image", "large video"
]
PLACES: Mapping[Work, int] = {
    "text": 8,
    "grammar": 2,
    "download": 32,
    "file": 4,
    "document": 2,
    "image": 4,
    "audio": 4,
    "video": 4,
    "large image": 1,
    "large video": 1,
}
"""How many requests may do each kind of work at once."""

_current: ContextVar["Lease"] = ContextVar("lease")


class Abandoned(EngineError):
    """Unwinds the work on a request whose caller has left."""


class MediaBudget:
    """Shared by all of an engine's requests.

    A request gives nothing back until all of its media are decoded, so several could wait for each other for ever.
    One at a time, the longest waiting, therefore goes on outside the limit.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.changed = threading.Condition()
        self.waiting: list[Lease] = []
        self.outside: Lease | None = None
        self.queues: dict[Work, list[Lease]] = {work: [] for work in PLACES}
        """In order of arrival. The first ones have the places."""

    def lease(self) -> "Lease":
        return Lease(self)


class Lease:
    """Made when a request enters, and released when its caller leaves, or it ends or is refused."""

    def __init__(self, budget: MediaBudget | None = None) -> None:
        self._budget = budget or MediaBudget(sys.maxsize)
        self._held = 0
        self._released = False
        self._work: Work | None = None
        self._callbacks: list[Callable[[], object]] = []
        self.fetch_seconds = 0.0
        """The time that its downloads have taken."""

    @staticmethod
    def current() -> "Lease":
        """The one whose turn this thread is in, for code that is too far down to be handed it."""
        return _current.get(None) or Lease()

    def check(self) -> None:
        """Every loop that decodes calls this."""
        if self._released:
            raise Abandoned("The request was canceled.")

    def take(self, nbytes: int) -> None:
        """Waits until the budget has room."""
        budget = self._budget

        def fits() -> bool:
            apart = budget.outside._held if budget.outside else 0
            return budget.outside is self or budget.used - apart + nbytes <= budget.limit

        def may_go_outside() -> bool:
            return budget.outside is None and budget.waiting[0] is self

        with budget.changed:
            budget.waiting.append(self)
            try:
                budget.changed.wait_for(lambda: self._released or fits() or may_go_outside())
                self.check()
            finally:
                budget.waiting.remove(self)
                budget.changed.notify_all()
            if not fits():
                budget.outside = self
            self.add(nbytes)

    def add(self, nbytes: int) -> None:
        """Counts bytes without waiting, or gives them back if negative."""
        budget = self._budget
        with budget.changed:
            if self._released:
                return
            self._held += nbytes
            budget.used += nbytes
            if budget.used <= budget.limit or (budget.outside is self and not self._held):
                budget.outside = None
            budget.changed.notify_all()

    @contextlib.contextmanager
    def turn(self, work: Work) -> Iterator[None]:
        """Wait for a place for this kind of work. The place held before is given up meanwhile, and then taken again."""
        before, token = self._work, _current.set(self)
        try:
            self._move_to(work)
            self.check()
            yield
        finally:
            _current.reset(token)
            self._move_to(before)

    def _move_to(self, work: Work | None) -> None:
        budget = self._budget
        with budget.changed:
            if self._work:
                budget.queues[self._work].remove(self)
                budget.changed.notify_all()
            self._work = work
            if work:
                queue, places = budget.queues[work], PLACES[work]
                queue.append(self)
                # The one outside the limit must wait for nobody, since those with the places may be waiting for it.
                budget.changed.wait_for(lambda: self._released or self in queue[:places] or budget.outside is self)

    def on_release(self, callback: Callable[[], object]) -> None:
        with self._budget.changed:
            self.check()
            self._callbacks.append(callback)

    def release(self) -> None:
        """Any thread may call it, any number of times."""
        with self._budget.changed:
            self.add(-self._held)
            self._released = True
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            callback()

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
