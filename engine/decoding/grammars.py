"""Compiles guides and tool grammars with llguidance, on the caller's thread, and remembers the latest."""

import functools
import json
import threading
from collections.abc import Collection, Mapping

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import any_to_lark

from engine.errors import InvalidRequest
from engine.models.json_schemas import locate_problem, mended
from engine.models.tokenizer import Tokenizer
from engine.request import Guide

MAX_GUIDE_BYTES = 256 * 1024
MAX_CALL_GRAMMAR_BYTES = 1024 * 1024
_CACHED = 32
# One space, or one line break and an indent: enough for either style of JSON, and no room to pad.
_WHITESPACE = r"\x20|\x0A[\x20\x09]{0,32}"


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
        except RecursionError as error:
            raise InvalidRequest(f"{guide.where} is nested too deeply. Flatten it.", guide.where) from error
        except ValueError as error:
            schema = None if isinstance(error, _TooLarge) else guide.value
            found = locate_problem(schema) if isinstance(schema, Mapping) else None
            place, problem = (f" at {found[0]}", found[1]) if found else ("", str(error))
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
    text = guide.value if isinstance(guide.value, str) else json.dumps(guide.value, ensure_ascii=False)
    _check_size(text, MAX_GUIDE_BYTES)
    match guide.kind:
        case "json":
            return LLMatcher.grammar_from_json_schema(mended(text), overrides={"whitespace_pattern": _WHITESPACE})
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


def _brief(problem: str) -> str:
    """llguidance quotes the grammar, which may be huge."""
    return problem.strip() if len(problem) <= 600 else problem[:600] + "..."
