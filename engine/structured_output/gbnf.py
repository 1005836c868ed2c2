"""Reads GBNF, the grammar format of llama.cpp."""

import re
import sys
from dataclasses import dataclass, field
from typing import NoReturn

_NAME = r"[\w-]+"
_SPACE = r"(?:[\s\ufeff]|#[^\r\n]*+)*+"
_HEAD = rf"({_NAME})\s*::="
_CHARACTER = r"""\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\[trnfv]|\\[^\w\r\n]|[^\\]"""
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n", "f": "\f", "v": "\v"}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_SURROGATES = 0xD800, 0xDFFF


@dataclass(eq=False)
class Node:
    items: list["Node"] = field(default_factory=list)


@dataclass(eq=False, kw_only=True)
class Characters(Node):
    ranges: list[tuple[int, int]]
    """The first and last code point of each. One character among them matches."""


class Series(Node):
    """Its items match one after the other."""


class Alternatives(Node):
    """One of its items matches. A named rule is one of these, so rules that refer to each other form a cycle."""


@dataclass(eq=False, kw_only=True)
class Repeat(Node):
    least: int
    most: int | None


def is_gbnf(text: str) -> bool:
    return re.match(_SPACE + _HEAD, text) is not None


def read_gbnf(text: str) -> Node:
    """The root rule. Raises ValueError."""
    return _Reader(text).grammar()


class _Reader:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._rules: dict[str, Alternatives] = {}

    def grammar(self) -> Node:
        root = self._rule("root")
        while head := self._token(_HEAD):
            self._rule(head[1]).items = self._alternatives()
        if self._at < len(self._text):
            self._fail("this is not GBNF")
        for name, rule in self._rules.items():
            if not rule.items:
                raise ValueError(f"the rule {name!r} is missing. Define it.")
        return root

    def _rule(self, name: str) -> Alternatives:
        return self._rules.setdefault(name, Alternatives())

    def _alternatives(self) -> list[Node]:
        options = [self._series()]
        while self._token(r"\|"):
            options.append(self._series())
        return options

    def _series(self) -> Node:
        items = []
        while item := self._item():
            while counts := self._counts():
                item = Repeat([item], least=counts[0], most=counts[1]) if counts[1] != 0 else Series()
            items.append(item)
        return items[0] if len(items) == 1 else Series(items)

    def _item(self) -> Node | None:
        if self._token('"'):
            literal = Series()
            while not self._take('"'):
                code = self._character()
                literal.items.append(self._characters([(code, code)]))
            return literal
        if self._token(r"\["):
            return self._class()
        if self._token(r"\."):
            return self._characters([(0, sys.maxunicode)])
        if self._token(r"\("):
            group = Alternatives(self._alternatives())
            if not self._token(r"\)"):
                self._fail("a ) is missing")
            return group
        if self._token("!?<"):
            self._fail("tokens such as <think> or <[7]> cannot be matched. Match text, or write the grammar in Lark")
        name = self._token(f"(?!{_HEAD}){_NAME}")
        return self._rule(name[0]) if name else None

    def _counts(self) -> tuple[int, int | None] | None:
        if sign := self._token("[*+?]"):
            return _REPEATS[sign[0]]
        counts = self._token(r"\{\s*([0-9]{1,9})\s*(?:(,)\s*([0-9]{1,9})?\s*)?\}")
        if not counts:
            return None
        least = int(counts[1])
        if not counts[2]:
            return least, least
        if counts[3] and int(counts[3]) < least:
            self._fail(f"{counts[0]} has its larger count first")
        return least, int(counts[3]) if counts[3] else None

    def _class(self) -> Node:
        negated, ranges = self._take(r"\^"), []
        while not self._take(r"\]"):
            first = self._character()
            ranges.append((first, self._character() if self._take(r"-(?!\])") else first))
        if not ranges or any(first > last for first, last in ranges):
            self._fail(r"a class is empty, or has a range that runs backward. Write \] and \- for those characters")
        return self._characters(_complement(ranges) if negated else ranges)

    def _characters(self, ranges: list[tuple[int, int]]) -> Node:
        if any(last >= _SURROGATES[0] for _, last in ranges):
            ranges = _complement([*_complement(ranges), _SURROGATES])
        if not ranges:
            self._fail(r"no character can match. Past \uFFFF, write \U and eight digits")
        return Characters(ranges=ranges)

    def _character(self) -> int:
        found = self._take(_CHARACTER)
        if not found:
            self._fail("a quote or bracket is not closed" if self._at == len(self._text) else "GBNF has no such escape")
        spelling = found[0]
        if len(spelling) > 2:
            return min(int(spelling[2:], 16), sys.maxunicode + 1)
        return ord(_ESCAPES.get(spelling[1], spelling[1]) if len(spelling) == 2 else spelling)

    def _token(self, pattern: str) -> re.Match[str] | None:
        self._take(_SPACE)
        return self._take(pattern)

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(pattern).match(self._text, self._at):
            self._at = found.end()
        return found

    def _fail(self, problem: str) -> NoReturn:
        line = self._text.count("\n", 0, self._at) + 1
        raise ValueError(f"on line {line}, before {self._text[self._at : self._at + 20]!r}: {problem}.")


def _complement(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    gaps, start = [], 0
    for first, last in sorted([*ranges, (sys.maxunicode + 1, sys.maxunicode + 1)]):
        if start < first:
            gaps.append((start, first - 1))
        start = max(start, last + 1)
    return gaps
