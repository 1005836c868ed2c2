"""What one request may spend on its media, and the memory that all requests share."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from engine.errors import EngineError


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
        self.turns: set[str] = set()

    def lease(self) -> "Lease":
        return Lease(self)


class Lease:
    """Made when a request enters, and released when its caller leaves, or it ends or is refused."""

    def __init__(self, budget: MediaBudget | None = None) -> None:
        self._budget = budget or MediaBudget(sys.maxsize)
        self._held = 0
        self._released = False
        self._callbacks: list[Callable[[], object]] = []
        self.fetch_seconds = 0.0
        """The time that its downloads have taken."""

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

        with budget.changed:
            budget.waiting.append(self)
            try:
                self._wait(lambda: fits() or (budget.outside is None and budget.waiting[0] is self))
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
    def turn(self, kind: str) -> Iterator[None]:
        """One request at a time does work of this kind. The one outside the limit must wait for nobody."""
        budget = self._budget
        with budget.changed:
            self._wait(lambda: kind not in budget.turns or budget.outside is self)
            taken = {kind} - budget.turns
            budget.turns |= taken
        try:
            yield
        finally:
            with budget.changed:
                budget.turns -= taken
                budget.changed.notify_all()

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

    def _wait(self, ready: Callable[[], bool]) -> None:
        self._budget.changed.wait_for(lambda: self._released or ready())
        self.check()
