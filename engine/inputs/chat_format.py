"""How a family writes a conversation and reads a reply."""

import codecs
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from engine.errors import InvalidRequest
from engine.inputs.prompt import Piece
from engine.inputs.tokenizer import Tokenizer
from engine.request import Chat, Media, Message, Tool, ToolCall


@dataclass(frozen=True)
class Markers:
    """The control tokens that give a reply its structure."""

    thought_open: int
    thought_close: int
    call_open: int
    call_close: int
    calls_end: int
    """The stop token that follows the last call."""


class Parsed(NamedTuple):
    """What one token added to a reply."""

    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()


class ReplyParser:
    """Turns tokens into text, whole characters only. A family with thoughts or tools extends it."""

    def __init__(self, tokenizer: Tokenizer, spell_controls: bool = False) -> None:
        self.thinking = False
        """A thought is open."""
        self.may_think = False
        """The prompt asks for a thought, and the reply has not begun."""
        self.reasoning_tokens = 0
        self.lead = ""
        """What is left out if the reply starts with it."""
        self._tokenizer = tokenizer
        self._spell_controls = spell_controls
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")

    @property
    def mid_character(self) -> bool:
        return bool(self._characters.getstate()[0])

    def feed(self, token: int) -> Parsed:
        text = self._spell(token)
        if text and self.lead:
            text, self.lead = text.removeprefix(self.lead), ""
        return Parsed(text)

    def finish(self) -> Parsed:
        """Whatever was held back."""
        return Parsed(self._flush())

    def _spell(self, token: int) -> str:
        if token in self._tokenizer.control_ids and not self._spell_controls:
            return ""
        return self._characters.decode(self._tokenizer.spelling(token))

    def _flush(self) -> str:
        return self._characters.decode(b"", final=True)


class ChatFormat(Protocol):
    tools: bool
    thinking: bool
    stop_ids: frozenset[int]
    """Tokens that end the model's turn, whatever generation_config.json says."""
    markers: Markers | None
    lead: str
    """Whitespace of the format's own that the model writes before an answer, like the space after `Assistant:`."""

    def render(self, chat: Chat) -> list[Piece]:
        """The prompt, BOS included. Media stay in place, bare; a Mark follows the system turn."""

    def parser(self, prompt_ids: Sequence[int], tools: Sequence[Tool] | None, spell_controls: bool) -> ReplyParser:
        """A parser in the state that the prompt leaves. With `tools` None, calls stay in the text as written."""

    def call_grammar(self, tools: Sequence[Tool]) -> str:
        """Lark for one call, after `call_open` and through `call_close`. A strict tool's arguments fit its schema."""


def merged(parts: Iterable[str | Media]) -> list[str | Media]:
    """Join neighboring texts, with a space where two words would otherwise run together."""
    runs: list[list[str] | Media] = []
    for part in parts:
        if isinstance(part, Media):
            runs.append(part)
        elif part and runs and isinstance(run := runs[-1], list):
            run.append(part if run[-1][-1].isspace() or part[0].isspace() else " " + part)
        elif part:
            runs.append([part])
    return ["".join(run) if isinstance(run, list) else run for run in runs]


def final_message(chat: Chat) -> Message:
    """The last message, once the chat has passed the checks that every format needs."""
    if not chat.messages:
        raise InvalidRequest("There are no messages. Send at least one.", "messages")
    if any(message.tool_calls and message.role != "assistant" for message in chat.messages):
        raise InvalidRequest("Only an assistant's message can hold tool calls. Move them to one.", "messages")
    last = chat.messages[-1]
    if chat.continue_final_message and (last.role != "assistant" or last.tool_calls):
        raise InvalidRequest(
            "continue_final_message needs a last message from the assistant, without tool calls.",
            "continue_final_message",
        )
    return last
