"""What one request may spend on its media."""

import threading


class Lease:
    """Made when a request enters, and released when it ends or is refused."""

    def __init__(self) -> None:
        self._released = threading.Event()

    def release(self) -> None:
        """Any thread may call it, any number of times."""
        self._released.set()

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class MediaBudget:
    """Shared by all of an engine's requests."""

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def lease(self) -> Lease:
        return Lease()
