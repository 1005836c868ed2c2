"""What a batch needs to know about its work: the requests, and how their results are spelled."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar


@dataclass(frozen=True, slots=True, kw_only=True)
class Item:
    """One request to make."""

    number: int
    """Its place in the job, from 1."""
    id: str
    """The hash of what is asked, which is how a later run knows what is left."""
    name: str | None
    fault: str | None = None
    """Why it cannot be sent."""
    size: int = 0
    model: str = ""
    pooled: bool = False
    """Whether an embedding or a reranking model answers it."""


@dataclass(frozen=True, slots=True)
class Answer:
    """An earlier run's result that is no failure."""

    number: int
    """Of its line."""
    id: str
    name: str
    model: str
    fingerprint: str
    cut_off_at: int | None
    """Its tokens, if a limit ended it."""
    tokens: int = 0
    """At least this many, where the id leaves the limit out."""


class Fault(NamedTuple):
    code: str
    message: str


class Result(NamedTuple):
    line: str
    """JSON, with its line end."""
    failure: str | None
    """Which item failed and why, for the summary."""
    cut_off: bool = False


ItemT = TypeVar("ItemT", bound=Item)


class Job(ABC, Generic[ItemT]):
    unit: ClassVar[str]
    """What an item is to the user."""
    limit_name: ClassVar[str]
    """What the user raises for a longer reply."""
    target_name: ClassVar[str]
    """What the file of results is to the user."""
    opening: ClassVar[bytes]
    """How each result begins."""
    items: Sequence[ItemT]

    @abstractmethod
    def request(self, item: ItemT) -> tuple[str, dict[str, Any]]:
        """The route and the body. A CommandError fails this item alone."""

    @abstractmethod
    def result(self, item: ItemT, response: dict[str, Any] | None, fault: Fault | None) -> Result:
        """`response` is as in OpenAI's batch format, with a `fingerprint` and perhaps a `notice`."""

    @abstractmethod
    def answer(self, number: int, result: Any) -> Answer | None:
        """Reads a result back: None for a failure. Raises LookupError or TypeError for anything else."""

    @abstractmethod
    def replaces(self, answer: Answer) -> bool:
        """Whether the answer was cut off, and is now asked for with room for more."""

    @abstractmethod
    def mismatch(self, answer: Answer) -> str | None:
        """Why the answer does not fit what is asked now, as the rest of a sentence about its line."""


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
