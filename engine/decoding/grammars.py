"""Compiles guides and tool grammars with llguidance, on the caller's thread, and remembers the latest."""

import functools
import json
import threading
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import any_to_lark

from engine.errors import InvalidRequest
from engine.models.tokenizer import Tokenizer
from engine.request import Guide

MAX_GUIDE_BYTES = 256 * 1024
MAX_CALL_GRAMMAR_BYTES = 1024 * 1024
_CACHED = 32
_SEARCHED_SCHEMAS = 2000
# One space, or one line break and an indent: enough for either style of JSON, and no room to pad.
_WHITESPACE = r"\x20|\x0A[\x20\x09]{0,32}"

_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMA_SLOTS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


class Grammars:
    """Shared by all requests' threads. What it returns is a pattern: advance only a `deep_copy` of it."""

    def __init__(self, tokenizer: Tokenizer, ends: Collection[int], vocab_size: int) -> None:
        self._source = tokenizer, sorted(ends), vocab_size
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._compile = functools.lru_cache(_CACHED)(self._build)

    def guide(self, guide: Guide) -> LLMatcher:
        try:
            return self._compile(_grammar(guide))
        except ValueError as error:
            place, problem = "", str(error)
            if isinstance(guide.value, Mapping) and not isinstance(error, _TooLarge):
                place, problem = _culprit(guide.value) or (place, problem)
            raise InvalidRequest(f"{guide.where}{place} cannot be used: {_brief(problem)}", guide.where) from error

    def calls(self, lark: str) -> LLMatcher:
        try:
            _check_size(lark, MAX_CALL_GRAMMAR_BYTES)
            return self._compile(LLMatcher.grammar_from_lark(lark))
        except ValueError as error:
            raise InvalidRequest(f"The grammar of the tools cannot be used: {_brief(str(error))}", "tools") from error

    def _build(self, grammar: str) -> LLMatcher:
        with self._lock:
            if self._tokenizer is None:
                vocabulary = _Vocabulary(*self._source)
                self._tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=vocabulary.ends)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        # The first mask is the slowest, and some faults show only then.
        if not matcher.is_error():
            matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher


class _Vocabulary:
    """Our tokenizer in the form that llguidance reads, so that the two agree on which tokens are not text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, ends: list[int], size: int) -> None:
        self._tokenizer = tokenizer
        self.ends = ends
        self.eos_token_id = ends[0]
        self.tokens = tokenizer.spellings[:size] + [b""] * (size - tokenizer.size)
        self.special_token_ids = sorted(id for id in {*tokenizer.control_ids, *ends} if id < size)
        self._bytes = {spelling[0]: id for id, spelling in enumerate(self.tokens) if len(spelling) == 1}

    def __call__(self, text: bytes) -> list[int]:
        ids = self._tokenizer.encode(text.decode(errors="replace"))
        if b"".join(map(self._tokenizer.spelling, ids)) == text:
            return ids
        return [self._bytes[byte] for byte in text if byte in self._bytes]  # The normalizer changed it.


class _TooLarge(ValueError):
    pass


def _check_size(text: str, limit: int) -> None:
    if (size := len(text.encode())) > limit:
        raise _TooLarge(f"it is too large, {size} bytes where the limit is {limit}. Simplify it.")


def _grammar(guide: Guide) -> str:
    try:
        text = guide.value if isinstance(guide.value, str) else json.dumps(guide.value, allow_nan=False)
    except RecursionError as error:
        raise _TooLarge("it is nested too deeply. Flatten it.") from error
    _check_size(text, MAX_GUIDE_BYTES)
    match guide.kind:
        case "json":
            return _json_grammar(text)
        case "regex":
            return LLMatcher.grammar_from_regex(text)
        case "choice":
            if not guide.value or isinstance(guide.value, str | Mapping):
                raise ValueError("it needs a list of at least one choice.")
            # One terminal, since a rule may have only so many alternatives.
            choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in guide.value)
            return LLMatcher.grammar_from_lark("start: CHOICE\nCHOICE: " + choices.replace("\x7f", r"\u007f"))
        case "grammar":
            try:
                return LLMatcher.grammar_from_lark(any_to_lark(text))
            except Exception as error:  # The converter raises nothing narrower.
                raise ValueError(f"it is neither Lark (with a start rule) nor GBNF (with a root): {error}") from error


def _json_grammar(schema: str) -> str:
    return LLMatcher.grammar_from_json_schema(schema, overrides={"whitespace_pattern": _WHITESPACE})


def _culprit(schema: Mapping[str, Any]) -> tuple[str, str] | None:
    """llguidance says what is wrong but not where, so try each part of the schema without the parts inside it."""
    queue: deque[tuple[str, Any]] = deque([("#", schema)])
    for _ in range(_SEARCHED_SCHEMAS):
        if not queue:
            break
        place, node = queue.popleft()
        if not isinstance(node, Mapping):
            if not isinstance(node, bool):
                return f" at {place}", "a schema must be an object."
            continue
        children = dict(_children(node))
        queue.extend((f"{place}/{path}", child) for path, child in children.items())
        inner = {path.split("/")[0] for path in children} | {"$ref", "required"}
        try:
            alone = json.dumps({key: value for key, value in node.items() if key not in inner}, allow_nan=False)
            problem = LLMatcher.validate_grammar(_json_grammar(alone))
        except ValueError as error:
            problem = str(error)
        if problem:
            return f" at {place}", problem
    return None


def _children(node: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if key in _SCHEMA_MAPS and isinstance(value, Mapping):
            yield from ((f"{key}/{name}", child) for name, child in value.items())
        elif key in _SCHEMA_SLOTS and isinstance(value, list):
            yield from ((f"{key}/{at}", child) for at, child in enumerate(value))
        elif key in _SCHEMA_SLOTS and isinstance(value, Mapping):
            yield key, value


def _brief(problem: str) -> str:
    """llguidance quotes the grammar, which may be huge, and offers an option that callers do not have."""
    if problem.startswith("oneOf constraints are not supported"):
        return "the options of a oneOf may overlap. Use anyOf."
    return problem.strip() if len(problem) <= 600 else problem[:600] + "..."
