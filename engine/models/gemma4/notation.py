"""Gemma's notation for values: JSON with bare keys, and strings between two quote tokens, unescaped.

Both directions work on one str in which QUOTE stands for the quote token.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from engine.errors import InvalidRequest
from engine.text.tokenizer import require_unicode

QUOTE = "\ud800"
"""A surrogate, which neither valid input nor decoded output can hold."""
MAX_DEPTH = 64

_KEY = re.compile(rf"""[^\s:=,{{}}\[\]()"'{QUOTE}](?:[^:=,{{}}\[\]()"{QUOTE}]*[^\s:=,{{}}\[\]()"{QUOTE}])?""")
_HEAD = re.compile(rf"\s*(?:call\s*:\s*)?([^\s{{}}(){QUOTE}]+)\s*")
_SPACE = re.compile(r"\s*")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_WORD = re.compile(rf"""[^,{{}}\[\]()"\n{QUOTE}]+""")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"', re.DOTALL)
_SINGLE_QUOTED = re.compile(r"'((?:[^'\\]|\\['\\])*)'")
_BACKTICKED = re.compile(r"`([^`]*)`(?=\s*[,:=}\])])")
_LITERALS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_CLOSERS = {"{": "}", "(": ")"}


class Word(NamedTuple):
    """A value that the model wrote without quotes. What it is depends on the type that was declared for it."""

    text: str

    def value(self) -> Any:
        """What it looks like. Raises ValueError for a number that is out of range."""
        if not _NUMBER.fullmatch(self.text):
            return _LITERALS.get(self.text, self.text)
        number = json.loads(self.text)
        if isinstance(number, float) and not math.isfinite(number):
            raise ValueError("out of range")
        return number


def quoted(text: str) -> str:
    require_unicode(text)
    return QUOTE + text + QUOTE


def key(name: str) -> str:
    """Bare, unless it could not be read back."""
    require_unicode(name)
    return name if _KEY.fullmatch(name) else quoted(name)


def in_order(mapping: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The order of Google's template."""
    return sorted(mapping.items(), key=lambda item: item[0].lower())


def write(value: Any, quote_keys: bool = False, depth: int = 0) -> str:
    if depth > MAX_DEPTH:
        raise InvalidRequest(f"A tool's JSON is nested more than {MAX_DEPTH} levels deep. Flatten it.", "tools")
    if isinstance(value, str):
        return quoted(value)
    if isinstance(value, Mapping):
        spell = quoted if quote_keys else key
        return "{" + ",".join(f"{spell(k)}:{write(v, quote_keys, depth + 1)}" for k, v in in_order(value)) + "}"
    if isinstance(value, Sequence):
        return "[" + ",".join(write(item, quote_keys, depth + 1) for item in value) + "]"
    return json.dumps(value)


def read_call(text: str) -> tuple[str, dict[str, Any]] | None:
    """`call:NAME{...}`, or None if it has no one plain meaning. Each bare value is a Word.

    Slips with only one reading are fixed: round brackets, `=`, JSON's or Python's quotes and literals, backticks,
    bare words, spaces and a trailing comma.
    """
    head = _HEAD.match(text)
    if not head or head[1].endswith(":"):
        return None
    reader = _Reader(text, head.end())
    try:
        arguments = reader.arguments()
    except ValueError:
        return None
    return None if reader.peek() else (head[1], arguments)


class _Reader:
    """Raises ValueError where the text makes no sense."""

    def __init__(self, text: str, at: int) -> None:
        self._text, self._at = text, at

    def peek(self) -> str:
        self._take(_SPACE)
        return self._text[self._at : self._at + 1]

    def arguments(self) -> dict[str, Any]:
        opener = self._expect("{(")
        if opener == "(" and self._skip("{"):
            members = self._members("}", 0)
            self._expect(")")
            return members
        return self._members(_CLOSERS[opener], 0)

    def _members(self, closer: str, depth: int) -> dict[str, Any]:
        members = {}
        while not self._skip(closer):
            name = self._string() if self._at_string() else self._take(_KEY)[0]
            self._expect(":=")
            members[name] = self._value(depth + 1)
            if self.peek() != closer:
                self._expect(",")
        return members

    def _value(self, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError("too deep")
        if self._skip("{"):
            return self._members("}", depth)
        if not self._skip("["):
            return self._string() if self._at_string() else _word(self._take(_WORD)[0].rstrip())
        items = []
        while not self._skip("]"):
            items.append(self._value(depth + 1))
            if self.peek() != "]":
                self._expect(",")
        return items

    def _at_string(self) -> bool:
        return self.peek() in (QUOTE, '"', "'") or bool(_BACKTICKED.match(self._text, self._at))

    def _string(self) -> str:
        if self.peek() == QUOTE:
            start = self._at + 1
            self._at = self._text.index(QUOTE, start) + 1
            return self._text[start : self._at - 1]
        if self.peek() == "`":
            text = self._take(_BACKTICKED)[1]
        elif self.peek() == "'":
            text = re.sub(r"\\(.)", r"\1", self._take(_SINGLE_QUOTED)[1])
        else:
            text = json.loads(self._take(_JSON_STRING)[0], strict=False)
        text.encode()  # Refuses a quote token or half a surrogate pair inside.
        return text

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str]:
        match = pattern.match(self._text, self._at)
        if not match:
            raise ValueError("unexpected text")
        self._at = match.end()
        return match

    def _skip(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def _expect(self, characters: str) -> str:
        for character in characters:
            if self._skip(character):
                return character
        raise ValueError("unexpected text")


def _word(text: str) -> Word:
    if re.search(r"\s\S+[:=]", text):
        raise ValueError("it may be two members with no comma between them")
    return Word(text)
