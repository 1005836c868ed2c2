"""Finished responses, in memory, for `previous_response_id`, `item_reference`, GET and DELETE."""

import threading
from collections import Counter, OrderedDict
from dataclasses import dataclass
from functools import cached_property

MAX_RESPONSES = 1000
MAX_BYTES = 256 << 20
MAX_CONVERSATION_BYTES = MAX_BYTES // 4
WHY_NOT_FOUND = "It was not stored, or was deleted, or was evicted to make room, or the server has restarted."


@dataclass(frozen=True, eq=False)
class Blob:
    """JSON, whose size in memory is known and which the garbage collector need not visit."""

    json: bytes


@dataclass(frozen=True)
class Stored:
    response: Blob
    history: tuple[Blob, ...]
    """Lists of items, from the conversation's first input to this response's output. A chain's responses share them."""

    @cached_property
    def nbytes(self) -> int:
        return sum(len(blob.json) for blob in (self.response, *self.history))


class ResponseStore:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, Stored] = OrderedDict()
        self._users: Counter[Blob] = Counter()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, id: str) -> Stored | None:
        with self._lock:
            if id in self._entries:
                self._entries.move_to_end(id)
            return self._entries.get(id)

    def put(self, id: str, stored: Stored) -> None:
        with self._lock:
            self._entries[id] = stored
            for blob in (stored.response, *stored.history):
                self._bytes += 0 if self._users[blob] else len(blob.json)
                self._users[blob] += 1
            if len(self._entries) > MAX_RESPONSES:
                self._release(self._entries.popitem(last=False)[1])
            while self._bytes > MAX_BYTES:
                self._release(self._entries.pop(self._costliest()))

    def delete(self, id: str) -> bool:
        with self._lock:
            if stored := self._entries.pop(id, None):
                self._release(stored)
            return stored is not None

    def _costliest(self) -> str:
        """By its size times the responses used since, so that large ones mostly push each other out."""
        newest_first = enumerate(reversed(self._entries.items()))
        return max((age * stored.nbytes, id) for age, (id, stored) in newest_first)[1]

    def _release(self, stored: Stored) -> None:
        for blob in (stored.response, *stored.history):
            self._users[blob] -= 1
            if not self._users[blob]:
                del self._users[blob]
                self._bytes -= len(blob.json)
