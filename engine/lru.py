"""A cache that is bounded by its values' bytes."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class LRUCache(Generic[T]):
    """The least recently used value goes first. Any thread may use it."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._lock = threading.Lock()
        self.nbytes = 0

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: T, nbytes: int) -> None:
        with self._lock:
            if key in self._entries or nbytes > self._limit:
                return
            self._entries[key] = value, nbytes
            self.nbytes += nbytes
            while self.nbytes > self._limit:
                _, (_, freed) = self._entries.popitem(last=False)
                self.nbytes -= freed

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.nbytes = 0
