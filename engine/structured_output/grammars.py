"""Compiles guides and tool grammars with llguidance, on the caller's thread, and remembers the latest."""

import functools
import json
import threading
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from engine.errors import InvalidRequest
from engine.request import Guide, Tool
from engine.structured_output.chats import has_prose
from engine.structured_output.grammar_trial import TooComplex, tried
from engine.structured_output.json_schemas import locate_problem, locate_width, read_schema
from engine.structured_output.lark import as_lark
from engine.structured_output.lexemes import lark_string
from engine.structured_output.rewrites import WHITESPACE, Loss, for_llguidance, rewrite
from engine.text.chat_format import ChatFormat
from engine.text.tokenizer import Tokenizer

MAX_GUIDE_BYTES = 256 * 1024
MAX_TOOLS_BYTES = 1024 * 1024
_CACHED = 32
_NAMED = 8


class Compiled(NamedTuple):
    matcher: LLMatcher
    """Shared: advance only a `deep_copy` of it."""
    notices: tuple[str, ...]
    """What was asked for and is not enforced."""
    shown: str = ""
    """A schema that says more than the matcher enforces, so that the model must read it."""


class Grammars:
    """Shared by all requests' threads."""

    def __init__(self, tokenizer: Tokenizer, chat_format: ChatFormat, ends: Collection[int], vocab_size: int) -> None:
        self._call_grammar = chat_format.call_grammar
        self._source = tokenizer, sorted(ends), vocab_size
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._compile_guide = functools.lru_cache(_CACHED)(self._build_guide)
        self._compile_calls = functools.lru_cache(_CACHED)(self._build_calls)

    def guide(self, guide: Guide) -> Compiled:
        try:
            text = guide.value if isinstance(guide.value, str) else json.dumps(guide.value, ensure_ascii=False)
            _check_size(text, MAX_GUIDE_BYTES)
            return self._compile_guide(guide.kind, text, guide.strict, guide.where)
        except RecursionError as error:
            raise InvalidRequest(f"{guide.where} is nested too deeply. Flatten it.", guide.where) from error
        except ValueError as error:
            raise InvalidRequest(f"{guide.where} cannot be used: {_brief(str(error))}", guide.where) from error

    def resumed(self, guide: Guide, text: str) -> LLMatcher:
        """The guide's matcher after a text that the caller wrote."""
        matcher = self.guide(guide).matcher.deep_copy()
        assert self._tokenizer
        tokens = self._tokenizer.greedy_tokenize(text)
        if matcher.try_consume_tokens(tokens) < len(tokens):
            raise InvalidRequest(
                f"The JSON that the last message starts does not fit {guide.where}. Write the properties in the "
                "schema's order, or leave the message out.",
                guide.where,
            )
        return matcher

    def calls(self, tools: Sequence[Tool], forced: bool) -> Compiled:
        """A strict tool's arguments fit its schema. With `forced`, so do the others', as far as a grammar can."""
        try:
            bound = [tool.parameters if tool.strict or forced else None for tool in tools]
            texts = [tool.grammar and self._input_grammar(tool.grammar) for tool in tools]
            key = json.dumps([(t.name, t.strict, *rest) for t, *rest in zip(tools, bound, texts, strict=True)])
            _check_size(key, MAX_TOOLS_BYTES)
            return self._compile_calls(key)
        except RecursionError as error:
            raise InvalidRequest("The schemas of the tools are nested too deeply. Flatten them.", "tools") from error
        except ValueError as error:
            raise InvalidRequest(f"The grammar of the tools cannot be used: {_brief(str(error))}", "tools") from error

    def _input_grammar(self, guide: Guide) -> str:
        """A custom tool's grammar, as Lark. It is compiled alone first, so that an error names its own field."""
        self.guide(guide)
        if guide.kind != "regex":
            return as_lark(str(guide.value))
        return str(json.loads(LLMatcher.grammar_from_regex(str(guide.value)))["grammars"][0]["lark_grammar"])

    def _build_calls(self, key: str) -> Compiled:
        tools, notices = [], list[str]()
        for name, strict, schema, lark in json.loads(key):
            lost = rewrite(schema)
            if strict and lost:
                raise InvalidRequest(f"The parameters of tool {name!r}, at {lost[0].place}: {lost[0].refusal}", "tools")
            tool = Tool(name, "", schema or {}, schema is not None, Guide("grammar", lark) if lark else None)
            try:
                if tool.strict and not strict:
                    self._call_grammar([tool])
                notices += _notice(f"The tool {name!r}", lost)
            except InvalidRequest as error:
                tool = replace(tool, strict=False)
                notices.append(f"The schema of the tool {name!r} is not enforced. {error}")
            tools.append(tool)
        return Compiled(self._build(LLMatcher.grammar_from_lark(self._call_grammar(tools))), tuple(notices))

    def _build_guide(self, kind: str, text: str, strict: bool, where: str) -> Compiled:
        if kind != "json":
            return Compiled(self._build(_grammar(kind, text)), ())
        schema = read_schema(text)
        lost = rewrite(schema)
        if strict and lost:
            raise InvalidRequest(f"{where} at {lost[0].place} cannot be used: {lost[0].refusal}", where)
        shown = json.dumps(read_schema(text), ensure_ascii=False) if lost or has_prose(schema) else ""
        try:
            return Compiled(self._build(_grammar(kind, json.dumps(schema))), _notice(where, lost), shown)
        except ValueError as error:
            found = locate_width(schema) if isinstance(error, TooComplex) else locate_problem(schema)
            if found is None:
                raise
            raise InvalidRequest(f"{where} at {found[0]} cannot be used: {_brief(found[1])}", where) from error

    def _build(self, grammar: str) -> LLMatcher:
        with self._lock:
            if self._tokenizer is None:  # Most of a second for a large vocabulary, and many servers never need it.
                vocabulary = _Vocabulary(*self._source)
                self._tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=vocabulary.ends)
        # The default row is too short for an object of 500 optional properties.
        limits = LLParserLimits(max_items_in_row=20_000, verbose_errors=False)
        with tried(grammar):
            matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
            # The first mask is the slowest, and some faults show only then.
            if not matcher.is_error():
                matcher.compute_bitmask()
        if matcher.is_error():
            problem = matcher.get_error().removesuffix("<non-verbose/>")
            if problem.startswith("panic"):  # With a backtrace, which says nothing to the caller.
                raise TooComplex("it has too many parts to compile. Simplify it.")
            raise ValueError("no text can match it." if problem.startswith("NoExtension") else problem)
        return matcher


class _Vocabulary:
    """Our tokenizer in the form that llguidance reads, so that the two agree on which tokens are not text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, ends: list[int], size: int) -> None:
        self._tokenizer = tokenizer
        self.ends = ends
        self.eos_token_id = ends[0]
        self.tokens = list(map(tokenizer.spelling, range(size)))
        self.special_token_ids = sorted(id for id in {*tokenizer.special_ids, *ends} if id < size)
        self._bytes = {spelling[0]: id for id, spelling in enumerate(self.tokens) if len(spelling) == 1}

    def __call__(self, text: bytes) -> list[int]:
        ids = self._tokenizer.encode(text.decode(errors="replace"), first=False)
        if b"".join(map(self._tokenizer.spelling, ids)) == text:
            return ids
        return [self._bytes[byte] for byte in text if byte in self._bytes]  # The normalizer changed it.


def _notice(subject: str, lost: list[Loss]) -> tuple[str, ...]:
    named = "; ".join(f"{loss.what} at {loss.place}" for loss in lost[:_NAMED])
    more = f"; and {len(lost) - _NAMED} more" if len(lost) > _NAMED else ""
    return (f"{subject}: not enforced: {named}{more}.",) if lost else ()


def _check_size(text: str, limit: int) -> None:
    if (size := len(text.encode())) > limit:
        raise TooComplex(f"it is too large, {size} bytes where the limit is {limit}. Simplify it.")


def _grammar(kind: str, text: str) -> str:
    if kind == "json":
        return LLMatcher.grammar_from_json_schema(for_llguidance(text), overrides={"whitespace_pattern": WHITESPACE})
    if kind == "regex":
        return LLMatcher.grammar_from_regex(text)
    if kind == "choice":
        choices = json.loads(text)
        if not choices or not isinstance(choices, list):
            raise ValueError("it needs a list of at least one choice.")
        # One terminal, since a rule may have only so many alternatives.
        return LLMatcher.grammar_from_lark("start: CHOICE\nCHOICE: " + " | ".join(map(lark_string, choices)))
    return LLMatcher.grammar_from_lark(as_lark(text))


def _brief(problem: str) -> str:
    """Cut an error short, since llguidance quotes the grammar in it."""
    return problem.strip() if len(problem) <= 600 else problem[:600] + "..."
