"""A reply as a row of blocks (thought, text, tool call), which is how Anthropic's and the Responses API tell it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from app.protocols.common.wire import arguments_text
from engine import Event, Finished, Token, ToolCall

Kind = Literal["thought", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call: ToolCall | None = None
    text: str = ""
    """So far. A call's text is its arguments, as JSON."""
    tokens: list[Token] = field(default_factory=list)
    cut: bool = False
    """The reply ended inside it, at the token limit or by an abort."""


@dataclass(frozen=True)
class Change:
    """Read it before taking the next one, because its block goes on growing."""

    step: Literal["open", "grow", "close"]
    block: Block
    text: str = ""
    tokens: tuple[Token, ...] = ()


class Blocks:
    """Follows one choice."""

    def __init__(self) -> None:
        self.all: list[Block] = []
        self._open: Block | None = None
        self._held: list[Token] = []  # Text lags behind its tokens.

    def add(self, event: Event) -> Iterator[Change]:
        if isinstance(event, Finished):
            yield from self._close(cut=event.reason in ("length", "abort"))
            return
        self._held += event.tokens
        if event.reasoning:
            yield from self._write("thought", event.reasoning)
        if event.text:
            yield from self._write("text", event.text)
        for call in event.tool_calls:
            yield from self._write("call", arguments_text(call), call)
            yield from self._close()

    def _write(self, kind: Kind, text: str, call: ToolCall | None = None) -> Iterator[Change]:
        if self._open is None or self._open.kind != kind:
            yield from self._close()
            self._open = Block(len(self.all), kind, call)
            self.all.append(self._open)
            yield Change("open", self._open)
        tokens, self._held = tuple(self._held), []
        self._open.text += text
        self._open.tokens += tokens
        yield Change("grow", self._open, text, tokens)

    def _close(self, cut: bool = False) -> Iterator[Change]:
        block, self._open = self._open, None
        if block:
            block.cut = cut
            yield Change("close", block)


def whole_blocks(events: Iterable[Event]) -> list[Block]:
    blocks = Blocks()
    for event in events:
        list(blocks.add(event))
    return blocks.all
