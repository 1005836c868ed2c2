"""The one event stream that every protocol translates from, and the whole reply that it adds up to."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from engine.request import ToolCall

FinishReason = Literal["stop", "length", "tool_calls", "abort"]


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    bytes: bytes
    """Its spelling, which may be part of a character."""
    logprob: float | None = None
    top: tuple["Token", ...] = ()
    rank: int | None = None
    """For a token of the prompt: 1 if no other was likelier."""

    @property
    def text(self) -> str:
        return self.bytes.decode(errors="replace")


@dataclass(frozen=True)
class Delta:
    """What choice `index` gained. Text may lag behind `tokens`, and may be empty; it never holds half a character."""

    index: int
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    """Whole calls, each with a fresh id."""
    tokens: tuple[Token, ...] = ()
    """Every generated token appears in exactly one delta, control and stop tokens included."""


@dataclass(frozen=True)
class Finished:
    """The last event of choice `index`."""

    index: int
    reason: FinishReason
    completion_tokens: int
    reasoning_tokens: int = 0
    matched: int | str | None = None
    """The stop token or stop string that ended it."""


Event = Delta | Finished


@dataclass(frozen=True)
class Reply:
    """One choice, whole."""

    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    tokens: tuple[Token, ...]
    finished: Finished
    prompt_logprobs: tuple[Token, ...] = ()


def replies(events: Iterable[Event]) -> list[Reply]:
    """Add a finished stream up, one reply for each choice."""
    deltas: dict[int, list[Delta]] = {}
    ends: list[Finished] = []
    for event in events:
        if isinstance(event, Finished):
            ends.append(event)
        else:
            deltas.setdefault(event.index, []).append(event)
    return [_reply(deltas.get(end.index, []), end) for end in sorted(ends, key=lambda end: end.index)]


def _reply(deltas: list[Delta], end: Finished) -> Reply:
    return Reply(
        "".join(delta.text for delta in deltas),
        "".join(delta.reasoning for delta in deltas),
        tuple(call for delta in deltas for call in delta.tool_calls),
        tuple(token for delta in deltas for token in delta.tokens),
        end,
    )
