"""How a family writes a conversation and reads a reply."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from engine.errors import InvalidRequest
from engine.request import Chat, Document, Media, Message, Part, Tool
from engine.text.prompt import Piece
from engine.text.reply_parser import ReplyParser


@dataclass(frozen=True)
class Markers:
    """The control tokens that give a reply its structure."""

    thought_open: int
    thought_close: int
    call_open: int
    call_close: int
    calls_end: int
    """The stop token that follows the last call."""


class ChatFormat(Protocol):
    tools: bool
    thinking: bool
    stop_ids: frozenset[int]
    """Tokens that end the model's turn, whatever generation_config.json says."""
    stop_strings: tuple[str, ...]
    """Text that ends the model's turn in a chat, where no token does."""
    markers: Markers | None
    lead: str
    """Whitespace of the format's own that the model writes before an answer, like the space after `Assistant:`."""

    def render(self, chat: Chat) -> list[Piece]:
        """The prompt, BOS included. Media stay in place, unexpanded; a Breakpoint follows the system turn."""

    def parser(self, prompt_ids: Sequence[int], tools: Sequence[Tool] | None, spell_controls: bool) -> ReplyParser:
        """A parser in the state that the prompt leaves. With `tools` None, calls stay in the text as written."""

    def call_grammar(self, tools: Sequence[Tool]) -> str:
        """Lark for one call, after `call_open` and through `call_close`. A strict tool's arguments fit its schema."""


def merged(parts: Iterable[Part]) -> list[str | Media]:
    """Join neighboring texts, with a space where two words would otherwise run together."""
    runs: list[list[str] | Media] = []
    for part in parts:
        assert not isinstance(part, Document), "InputProcessor reads documents first"
        if isinstance(part, Media):
            runs.append(part)
        elif part and runs and isinstance(run := runs[-1], list):
            run.append(part if run[-1][-1].isspace() or part[0].isspace() else " " + part)
        elif part:
            runs.append([part])
    return ["".join(run) if isinstance(run, list) else run for run in runs]


def attributed(message: Message) -> Message:
    """With its speaker's name before its text, since no format has another place for one."""
    if not message.name or message.role == "tool" or not any(message.parts):
        return message
    label = f"{message.name}: "
    content = label + message.content if isinstance(message.content, str) else (label, *message.parts)
    return replace(message, content=content, name=None)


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


def with_results(messages: Iterable[Message]) -> list[tuple[Message, list[Message]]]:
    """Each message but the tools', with the results of its calls. Agents put other messages between the two."""
    groups: list[tuple[Message, list[Message]]] = []
    by_id: dict[str | None, list[Message]] = {}
    latest: list[Message] | None = None
    for message in messages:
        if message.role != "tool":
            results: list[Message] = []
            groups.append((message, results))
            by_id |= {call.id: results for call in message.tool_calls if call.id}
            if message.role == "assistant":
                latest = results if message.tool_calls else None
        elif (waiting := by_id.get(message.tool_call_id, latest)) is not None:
            waiting.append(message)
        else:
            raise InvalidRequest("A tool message must follow an assistant message that has tool calls.", "messages")
    return groups
