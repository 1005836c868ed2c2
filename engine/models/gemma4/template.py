"""Gemma 4 with a chat template of its own, and how such a template is told from Google's."""

import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import get_args

from engine.errors import ContextExceeded, InvalidRequest
from engine.models.gemma4.chat import Gemma4Format, normalized
from engine.models.gemma4.dialect import in_dialect
from engine.request import Chat, Media, Message, Modality, Tool, ToolCall
from engine.text.chat_format import ChatFormat
from engine.text.jinja import find_template
from engine.text.prompt import Breakpoint, Piece
from engine.text.reply_parser import ReplyParser
from engine.text.template import PROBE, Json, TemplateFormat, uses_tools
from engine.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

MAX_MESSAGES = 1024
"""Templates that are derived from Google's take time that grows with the square of this."""

_CLOSED_TURN = re.compile(r"<turn\|>\n(?=(<\|channel>thought\n)?\Z)")
_QUESTION = Message("user", " A question?\n")
_SYSTEM = Message("system", " A rule. ")
_TURN = _QUESTION, Message("assistant", " An answer. ", reasoning="A thought.")
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": ["a"]}
_TOOLS = (Tool(PROBE, "A tool.", _PARAMETERS),)
_CALL = Message("assistant", tool_calls=(ToolCall(PROBE, {"a": "b"}, "1"),))
_LOOP = Chat((_QUESTION, _CALL, Message("tool", "A result.", tool_call_id="1", name=PROBE)), _TOOLS)
# None of these touches what Google's revisions disagree on, or a fault that our format leaves out.
_SAMPLES = (
    Chat((_QUESTION,)),
    Chat((_SYSTEM, _QUESTION)),
    Chat((*_TURN * 20, _QUESTION)),
    Chat((_QUESTION,), thinking=True),
    Chat((_SYSTEM, *_TURN, _QUESTION), thinking=True),
    *(Chat((Message("user", ("Before", Media(kind, b""), "after.")),)) for kind in get_args(Modality)),
    Chat((_SYSTEM, _QUESTION), _TOOLS),
    _LOOP,
)


def choose_format(tokenizer: Tokenizer, *folders: Path) -> ChatFormat:
    """Google's format, unless the model's template writes something else.

    Google revises its template, and trainers bring their own copies, so it is known by what it writes.
    """
    google = Gemma4Format(tokenizer)
    if (source := find_template(folders)) is None:
        return google
    own = Gemma4TemplateFormat(google, tokenizer, *folders)
    if own.agrees_with_google():
        return google
    log.info("The chat template in %s differs from Google's, so prompts are written with it.", source.path)
    return own


class Gemma4TemplateFormat(TemplateFormat):
    """The template writes the prompt, and the reply is read as any of Gemma 4's is."""

    _fix = "Correct the template, or delete it to use Google's format."

    def __init__(self, google: Gemma4Format, tokenizer: Tokenizer, *folders: Path) -> None:
        super().__init__(tokenizer, *folders)
        self._google, self.markers = google, google.markers
        self.stop_ids |= google.stop_ids
        self._has_place = {kind for kind in get_args(Modality) if self._placeholder(kind) == self._placeholders[kind]}

        question = [self._sample("user", "?")]
        plain, thinking = (self._try(question, enable_thinking=on) for on in (False, True))
        self.thinking = "<|think|>" in thinking or thinking.rstrip().endswith("<|channel>thought")
        tool = Tool("f", "A tool.", _PARAMETERS | {"properties": {"a": {"type": "string", "default": PROBE}}})
        self._shows_schemas = PROBE in self._try(question, tools=self._tools([tool]))
        declared, loop = (self._try(each, **self._variables(_LOOP)) for each in (question, self._messages(_LOOP)))
        self.tools = PROBE in declared and f'<|tool_call>call:{PROBE}{{a:<|"|>b<|"|>}}<tool_call|>' in loop
        self._has_other_syntax = (PROBE in declared and not self.tools) or (thinking != plain and not self.thinking)

    def agrees_with_google(self) -> bool:
        """What it has no way to write does not count: many a trainer's copy only lacks the part for tools."""
        if self._has_other_syntax:
            return False
        for chat in _SAMPLES:
            try:
                pieces = self.render(chat)
            except InvalidRequest:
                continue
            if _joined(pieces) != _joined(self._google.render(chat)):
                return False
        return True

    def render(self, chat: Chat) -> list[Piece]:
        if len(chat.messages) > MAX_MESSAGES:
            raise ContextExceeded(
                f"There are {len(chat.messages)} messages; this model's chat template takes {MAX_MESSAGES}. Send fewer."
            )
        try:
            return super().render(normalized(chat))
        except RecursionError as error:
            raise InvalidRequest("A tool's schema or arguments nest too deeply. Flatten them.", "tools") from error

    def parser(self, prompt_ids: Sequence[int], tools: Sequence[Tool] | None, spell_controls: bool) -> ReplyParser:
        return self._google.parser(prompt_ids, tools, spell_controls)

    def call_grammar(self, tools: Sequence[Tool]) -> str:
        return self._google.call_grammar(tools)

    def _refuse_what_it_lacks(self, chat: Chat) -> None:
        lacks = "This model has a chat template of its own, which does not write Gemma 4's"
        fix = "or delete the template to use Google's format."
        if chat.thinking and not self.thinking:
            raise InvalidRequest(f"{lacks} thinking token. Switch thinking off, {fix}", "enable_thinking")
        if uses_tools(chat) and not self.tools:
            raise InvalidRequest(f"{lacks} tool calls. Leave tools, calls and results out, {fix}", "tools")
        super()._refuse_what_it_lacks(chat)

    def _variables(self, chat: Chat) -> Json:
        simplified = in_dialect(chat.tools)  # It also checks the schemas, which the reply's parser relies on.
        tools = self._tools(chat.tools if self._shows_schemas else simplified)
        return super()._variables(chat) | {"enable_thinking": bool(chat.thinking), "tools": tools or None}

    def _tools(self, tools: Sequence[Tool]) -> list[Json]:
        functions = [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in tools]
        return [{"type": "function", "function": self._plain(function)} for function in functions]

    def _message(self, message: Message, ending: str = "") -> Json:
        thought = self._disguised(message.reasoning)
        if thought and not any(message.parts):
            thought, ending = thought + ending, ""
        written = super()._message(message, ending)
        if message.tool_calls:
            written["tool_calls"] = self._calls(message.tool_calls)
        if message.role == "tool":
            written |= self._plain({"name": message.name, "tool_call_id": message.tool_call_id or ""})
        return written | dict.fromkeys(("reasoning_content", "reasoning", "thinking") if thought else (), thought)

    def _calls(self, calls: Sequence[ToolCall]) -> list[Json]:
        """A template finds a result's call by id, and else takes its name. So ids that are unclear are replaced."""
        clear = len({call.id for call in calls if call.id}) == len(calls)
        written = []
        for at, call in enumerate(calls):
            function = {"name": call.name, "arguments": call.unparsed or call.arguments}
            id = call.id if clear else f"unnamed_{at}"
            written.append(self._plain({"id": id, "type": "function", "function": function}))
        return written

    def _media_part(self, media: Media) -> str | Json:
        """A template that knows only text gets the placeholder in the text."""
        return {"type": media.kind} if media.kind in self._has_place else f"<|{media.kind}|>"

    def _find_placeholders(self) -> dict[Modality, int]:
        return {kind: self._tokenizer.id(f"<|{kind}|>") for kind in get_args(Modality)}

    def _opened(self, messages: list[Json], variables: Json) -> str:
        """After text beside a call, Google's template and its copies close the model's turn and open no new one."""
        text = super()._opened(messages, variables)
        return _CLOSED_TURN.sub("<turn|>\n<|turn>model\n", text) if messages[-1]["role"] == "tool" else text


def _joined(pieces: Iterable[Piece]) -> list[Piece]:
    joined: list[Piece] = []
    for piece in pieces:
        if isinstance(piece, str) and joined and isinstance(joined[-1], str):
            joined[-1] += piece
        elif not isinstance(piece, Breakpoint):
            joined.append(piece)
    return joined
