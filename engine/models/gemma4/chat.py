"""Gemma 4's prompt format: Google's template of 2026-07-09, less the faults that docs/generation.md lists."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from engine.errors import InvalidRequest
from engine.inputs.chat_format import Markers, final_message, merged, with_results
from engine.inputs.prompt import Mark, Piece
from engine.inputs.tokenizer import Tokenizer, require_unicode
from engine.models.gemma4 import notation
from engine.models.gemma4.call_grammar import call_grammar
from engine.models.gemma4.declarations import declarations
from engine.models.gemma4.reply import Gemma4Parser
from engine.outputs.parser import ReplyParser
from engine.request import Chat, Media, Message, Part, Tool

_THINK = re.compile(r"(?:\s*<\|think\|>)+")
_PAIRS = ("turn", "channel", "tool", "tool_call", "tool_response", "image", "audio")
_CONTROLS = (
    *("<bos>", "<eos>", "<|think|>", '<|"|>', "<|image|>", "<|audio|>", "<|video|>"),
    *(token for name in _PAIRS for token in (f"<|{name}>", f"<{name}|>")),
)


class Gemma4Format:
    tools = True
    thinking = True
    lead = ""
    stop_strings: tuple[str, ...] = ()

    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.reserve(_CONTROLS)  # Whether or not its files call them special.
        self._tokenizer = tokenizer
        id = tokenizer.id
        self._bos, self._think, self._quote = id("<bos>"), id("<|think|>"), id('<|"|>')
        self._turn = id("<|turn>"), id("<turn|>")
        self._thought = id("<|channel>"), id("<channel|>")
        self._tool = id("<|tool>"), id("<tool|>")
        self._call = id("<|tool_call>"), id("<tool_call|>")
        self._result = id("<|tool_response>"), id("<tool_response|>")
        self._markers = Markers(*self._thought, *self._call, self._result[0])
        self.markers: Markers | None = self._markers
        self.stop_ids = frozenset((id("<eos>"), self._turn[1], self._result[0]))

    def render(self, chat: Chat) -> list[Piece]:
        chat = normalized(chat)
        messages, thinking = list(chat.messages), bool(chat.thinking)
        system = messages.pop(0) if messages[0].role == "system" else None
        pieces = [
            self._bos,
            *self._system_turn(system, thinking, chat.tools),
            *self._turns(messages, thinking, chat.continue_final_message),
        ]
        return [piece for piece in pieces if piece != ""]

    def parser(self, prompt_ids: Sequence[int], tools: Sequence[Tool] | None, spell_controls: bool) -> ReplyParser:
        return Gemma4Parser(self._tokenizer, self._markers, prompt_ids, tools, spell_controls)

    def call_grammar(self, tools: Sequence[Tool]) -> str:
        return call_grammar(tools, self._quote, self._call[1])

    def _system_turn(self, system: Message | None, thinking: bool, tools: Sequence[Tool]) -> Iterator[Piece]:
        if not (system or thinking or tools):
            return
        yield from (self._turn[0], "system\n")
        if thinking:
            yield from (self._think, "\n")
        if system and isinstance(system.content, str):
            yield system.content.strip()
        elif system:
            yield from (part if isinstance(part, Media) else f"{part}".strip() + " " for part in system.parts)
        for declaration in declarations(tools):
            yield from self._block(self._tool, declaration)
        if tools:
            yield Mark()  # Agents load more as they go.
        yield from (self._turn[1], "\n", Mark())

    def _turns(self, messages: list[Message], thinking: bool, unfinished: bool) -> Iterator[Piece]:
        groups = with_results(messages)
        last_user = max((at for at, (message, _) in enumerate(groups) if message.role == "user"), default=-1)
        in_model_turn = False
        for at, (message, results) in enumerate(groups):
            if in_model_turn and message.role != "assistant":
                yield from (self._turn[1], "\n")
                in_model_turn = False
            if message.role != "assistant":
                yield from (self._turn[0], message.role + "\n", *_trimmed(message.parts), self._turn[1], "\n")
                continue
            if not in_model_turn:
                yield from (self._turn[0], "model\n")
            in_model_turn = True
            open_ended = unfinished and at == len(groups) - 1
            yield from self._model_message(message, results, at > last_user, open_ended)
            if open_ended:
                return

        if groups and groups[-1][1]:  # After a tool's result the same turn goes on.
            yield from (self._thought[0], "thought\n") if thinking else ()
            return
        yield from (self._turn[1], "\n") if in_model_turn else ()
        yield from (self._turn[0], "model\n")

    def _model_message(
        self, message: Message, results: list[Message], keep_thought: bool, open_ended: bool
    ) -> Iterator[Piece]:
        parts = without_thoughts(message.parts)
        if message.reasoning and keep_thought:
            yield from (self._thought[0], "thought\n" + message.reasoning)
            if open_ended and not parts:
                return
            yield from ("\n", self._thought[1])
        # The text comes before the calls, as the model wrote it, so that a result is the last thing it reads.
        yield from _trimmed(parts, keep_end=open_ended)
        for call in message.tool_calls:
            require_unicode(call.name + (call.unparsed or ""))
            yield from self._block(self._call, f"call:{call.name}{call.unparsed or notation.write(call.arguments)}")
        for name, result in zip(answered(message, results), results, strict=True):
            text = merged(part for part in result.parts if isinstance(part, str))
            value = notation.write({"value": text[0] if text else ""})
            yield from self._block(self._result, f"response:{name}{value}")
            yield from (part for part in result.parts if isinstance(part, Media))

    def _block(self, pair: tuple[int, int], text: str) -> Iterator[Piece]:
        first, *rest = text.split(notation.QUOTE)
        yield from (pair[0], first)
        for part in rest:
            yield from (self._quote, part)
        yield pair[1]


def normalized(chat: Chat) -> Chat:
    """With thinking on or off, and only the tools that the model is to see."""
    if final_message(chat).tool_calls:
        raise InvalidRequest("The last message calls tools. Add a tool message with each result.", "messages")
    switched = [_without_switch(message) for message in chat.messages]
    messages = [message for message, _ in switched]
    thinking = bool(chat.thinking) or any(on for _, on in switched)
    # A model that is shown tools and then denied them answers badly, but past calls need their declarations.
    hidden = chat.tool_choice == "none" and not any(message.tool_calls for message in messages)
    return replace(chat, messages=messages, thinking=thinking, tools=() if hidden else chat.tools)


def _without_switch(message: Message) -> tuple[Message, bool]:
    """Google's way to ask for thinking is to start the system message with the token's name."""
    first = message.parts[0] if message.role == "system" and message.parts else None
    if not isinstance(first, str) or not (match := _THINK.match(first)):
        return message, False
    rest = first[match.end() :]
    content = rest if isinstance(message.content, str) else (*([rest] if rest.strip() else []), *message.parts[1:])
    return replace(message, content=content), True


def answered(caller: Message, results: list[Message]) -> Iterator[str]:
    """For each result, the name of its tool."""
    calls = caller.tool_calls
    by_id: dict[str | None, list[str]] = {}
    for call in calls:
        by_id.setdefault(call.id, []).append(call.name)
    for at, result in enumerate(results):
        names = by_id.get(result.tool_call_id or None, [])
        unknown = result.tool_call_id and not names and "" not in by_id
        if len(names) == 1:
            yield names[0]
        elif result.name:
            require_unicode(result.name)
            yield result.name
        elif at < len(calls) and not unknown:
            yield calls[at].name
        else:
            raise InvalidRequest(
                "A tool message answers none of the calls before it. Give it the tool_call_id of one of them.",
                "messages",
            )


def _trimmed(parts: Iterable[Part], keep_end: bool = False) -> Iterator[str | Media]:
    items = merged(parts)
    for at, item in enumerate(items, 1):
        if isinstance(item, Media):
            yield item
        else:
            yield item.lstrip() if keep_end and at == len(items) else item.strip()


def without_thoughts(parts: Iterable[Part]) -> list[str | Media]:
    """A reply from a server that did not parse it may still spell out its thought."""
    return [_answer_only(part) if isinstance(part, str) else part for part in merged(parts)]


def _answer_only(text: str) -> str:
    return "".join(part.partition("<|channel>")[0] for part in text.split("<channel|>"))
