"""Splits Gemma 4's reply into thought, answer and calls, by token id."""

import contextlib
import uuid
from collections.abc import Sequence

from engine.models.gemma4.arguments import typed
from engine.models.gemma4.notation import QUOTE, read_call
from engine.request import Tool, ToolCall
from engine.text.chat_format import Markers
from engine.text.reply_parser import Parsed, ReplyParser
from engine.text.tokenizer import Tokenizer

_HEADER = "thought\n"


class Gemma4Parser(ReplyParser):
    def __init__(
        self,
        tokenizer: Tokenizer,
        markers: Markers,
        prompt_ids: Sequence[int],
        tools: Sequence[Tool] | None,
        spell_controls: bool,
    ) -> None:
        super().__init__(tokenizer, spell_controls)
        self._markers = markers
        self._tools = tools
        self._quote = tokenizer.id('<|"|>')
        self._header: str | None = None
        """The start of a thought, held for as long as it could be the channel's name."""
        self._call: list[str] | None = None
        self._resume(prompt_ids)

    def feed(self, token: int) -> Parsed:
        markers = self._markers
        self.may_think = False
        if token == markers.thought_open and not self.thinking:
            held = self.finish()
            self.thinking, self._header = True, ""
            return held
        if token == markers.thought_close and self.thinking:
            return self.finish()
        if self._tools is None and token in (markers.call_open, markers.call_close, self._quote):
            if token == markers.call_open or not self.thinking:
                held = self.finish()
                return held._replace(text=held.text + self._tokenizer.decode([token]))
        elif token == markers.call_open:  # It also ends a thought or a call that the model left open.
            held = self.finish()
            self._call = []
            return held
        elif token == markers.call_close and self._call is not None:
            return self.finish()

        if self._call is not None:
            self._call.append(self._flush() + QUOTE if token == self._quote else self._spell(token))
            return Parsed()
        if not self.thinking:
            return super().feed(token)
        reasoning = self._past_header(self._spell(token))
        self.reasoning_tokens += reasoning is not None
        return Parsed(reasoning=reasoning or "")

    def finish(self) -> Parsed:
        rest = self._flush()
        if self.thinking:
            self.thinking, self._header = False, None
            return Parsed(reasoning=rest)
        if self._call is None:
            return Parsed(rest)
        text, self._call = "".join(self._call) + rest, None
        if call := read_call(text):
            name = self._declared(call[0])
            tool = next((tool for tool in self._tools or () if tool.name == name), Tool(name))
            with contextlib.suppress(ValueError):
                return Parsed(calls=(ToolCall(name, typed(call[1], tool), f"call_{uuid.uuid4().hex[:24]}"),))
        return Parsed(text.replace(QUOTE, '"'))

    def _past_header(self, text: str) -> str | None:
        """None for a token that belongs to the channel's name."""
        if self._header is None:
            return text
        start = self._header + text
        self._header = start if _HEADER.startswith(start) and start != _HEADER else None
        return None if _HEADER.startswith(start) else start.removeprefix(_HEADER)

    def _declared(self, name: str) -> str:
        """Fix a name that differs from just one tool's by case, dashes or a namespace."""
        names = [tool.name for tool in self._tools or ()]
        said = _loosely(name)
        near = [declared for declared in names if _loosely(declared) == said] or [
            declared for declared in names if _loosely(declared) == _bare(said) or _bare(_loosely(declared)) == said
        ]
        return near[0] if name not in names and len(near) == 1 else name

    def _resume(self, prompt: Sequence[int]) -> None:
        id, markers = self._tokenizer.id, self._markers
        turn, result_end = id("<|turn>"), id("<tool_response|>")
        edges = {turn, id("<turn|>"), result_end, markers.thought_open, markers.thought_close, markers.call_open}
        at = next((at for at in reversed(range(len(prompt))) if prompt[at] in edges), None)
        if at is None:
            return
        tail = self._tokenizer.decode(prompt[at + 1 : at + 2 + len(_HEADER)])
        if prompt[at] == markers.thought_open:
            self.thinking = True
            self._header = tail if _HEADER.startswith(tail) and tail != _HEADER else None
        elif (prompt[at], tail) in ((turn, "model\n"), (result_end, "")):
            self.may_think = id("<|think|>") in prompt


def _loosely(name: str) -> str:
    return name.lower().replace("-", "_").replace("::", ".").replace(":", ".")


def _bare(name: str) -> str:
    return name.rpartition(".")[2]
