"""The detokenizer, which each family's reasoning and tool parser extends."""

import codecs
from typing import NamedTuple

from engine.request import ToolCall
from engine.text.tokenizer import Tokenizer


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
        if token in self._tokenizer.special_ids and not self._spell_controls:
            return ""
        return self._characters.decode(self._tokenizer.spelling(token))

    def _flush(self) -> str:
        return self._characters.decode(b"", final=True)
