"""Gemma 4's prompt format: Google's template of 2026-07-09, with the corrections in docs/development/inputs.md."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from engine.errors import InvalidRequest
from engine.models.gemma4 import notation
from engine.models.gemma4.call_grammar import call_grammar
from engine.models.gemma4.declarations import declarations
from engine.models.gemma4.reply import Gemma4Parser
from engine.models.gemma4.results import in_call_order
from engine.request import Chat, Media, Message, Part, Tool
from engine.text.chat_format import Markers, attributed, final_message, merged, with_results
from engine.text.prompt import Breakpoint, Piece
from engine.text.reply_parser import ReplyParser
from engine.text.tokenizer import Tokenizer, require_unicode

_THINK = re.compile(r"(?:\s*<\|think\|>)+")
_THOUGHT = re.compile(r"\s*<\|channel>thought\n.*?<channel\|>", re.DOTALL)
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
            *self._turns(messages, chat),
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
            yield from (part if isinstance(part, Media) else part.strip() + " " for part in merged(system.parts))
        for declaration in declarations(tools):
            yield from self._block(self._tool, declaration)
        if tools:
            yield Breakpoint()  # Agents load more as they go.
        yield from (self._turn[1], "\n", Breakpoint())

    def _turns(self, messages: list[Message], chat: Chat) -> Iterator[Piece]:
        groups = with_results(messages)
        last_user = max((at for at, (message, _) in enumerate(groups) if message.role == "user"), default=-1)
        preserved = bool(chat.template_variables.get("preserve_thinking"))
        in_model_turn = after_text = False
        for at, (message, results) in enumerate(groups):
            if in_model_turn and message.role != "assistant":
                yield from (self._turn[1], "\n")
                in_model_turn = False
            if message.role != "assistant":
                yield from (self._turn[0], message.role + "\n", *_trimmed(message.parts), self._turn[1], "\n")
                continue
            if not in_model_turn:
                yield from (self._turn[0], "model\n")
                in_model_turn, after_text = True, False
            open_ended = chat.continue_final_message and at == len(groups) - 1
            keep_thought = at > last_user or (preserved and bool(message.tool_calls))
            pieces = [piece for piece in self._model_message(message, results, keep_thought, open_ended) if piece != ""]
            if after_text and (isinstance(pieces[0], str) if pieces else open_ended):
                yield "\n\n"
            yield from pieces
            after_text = isinstance(pieces[-1], str) if pieces else after_text
            if open_ended:
                return

        if groups and groups[-1][1]:  # After a tool's result the same turn goes on.
            yield from (self._thought[0], "thought\n") if chat.thinking else ()
            return
        yield from (self._turn[1], "\n") if in_model_turn else ()
        yield from (self._turn[0], "model\n")

    def _model_message(
        self, message: Message, results: list[Message], keep_thought: bool, open_ended: bool
    ) -> Iterator[Piece]:
        parts = merged(message.parts)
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
        for result in results:
            require_unicode(result.name or "")
            text = merged(part for part in result.parts if isinstance(part, str))
            value = notation.write({"value": text[0] if text else ""})
            yield from self._block(self._result, f"response:{result.name}{value}")
            yield from (part for part in result.parts if isinstance(part, Media))

    def _block(self, pair: tuple[int, int], text: str) -> Iterator[Piece]:
        first, *rest = text.split(notation.QUOTE)
        yield from (pair[0], first)
        for part in rest:
            yield from (self._quote, part)
        yield pair[1]


def normalized(chat: Chat) -> Chat:
    """With thinking on or off, results behind their calls and in order, and only the tools that the model is to see."""
    if final_message(chat).tool_calls:
        raise InvalidRequest("The last message calls tools. Add a tool message with each result.", "messages")
    switched = [_without_switch(message) for message in chat.messages]
    messages: list[Message] = []
    for message, results in with_results(message for message, _ in switched):
        messages += attributed(_without_thought(message)), *in_call_order(message.tool_calls, results)
    thinking = bool(chat.thinking) or any(on for _, on in switched)
    # A model that is shown tools and then denied them answers badly, but past calls need their declarations.
    hidden = chat.tool_choice == "none" and not any(message.tool_calls for message in messages)
    return replace(chat, messages=messages, thinking=thinking, tools=() if hidden else chat.tools)


def _without_switch(message: Message) -> tuple[Message, bool]:
    """Google's way to ask for thinking is to start the system message with the token's name."""
    rest = _without_start(message, _THINK) if message.role == "system" else message
    return rest, rest is not message


def _without_thought(message: Message) -> Message:
    """A reply from a server that did not parse it starts with its thought. Anywhere else, the markers are quoted."""
    return _without_start(message, _THOUGHT) if message.role == "assistant" else message


def _without_start(message: Message, start: re.Pattern[str]) -> Message:
    first = message.parts[0] if message.parts else None
    if not isinstance(first, str) or not (match := start.match(first)):
        return message
    rest = first[match.end() :]
    content = rest if isinstance(message.content, str) else (*([rest] if rest.strip() else []), *message.parts[1:])
    return replace(message, content=content)


def _trimmed(parts: Iterable[Part], keep_end: bool = False) -> Iterator[str | Media]:
    items = merged(parts)
    for at, item in enumerate(items, 1):
        if isinstance(item, Media):
            yield item
        else:
            yield item.lstrip() if keep_end and at == len(items) else item.strip()
