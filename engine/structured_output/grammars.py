"""Compiles guides and tool grammars with llguidance, on the caller's thread, and remembers the latest."""

import functools
import json
import threading
from collections.abc import Collection, Mapping, Sequence

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import any_to_lark

from engine.errors import InvalidRequest
from engine.inputs.chat_format import ChatFormat
from engine.inputs.tokenizer import Tokenizer
from engine.request import Guide, Tool
from engine.structured_output.grammar_trial import TooComplex, try_out
from engine.structured_output.json_schemas import locate_problem, mended

MAX_GUIDE_BYTES = 256 * 1024
MAX_TOOLS_BYTES = 1024 * 1024
MAX_GBNF_RULES = 500
_CACHED = 32
# One space, or one line break and an indent: enough for either style of JSON, and no room to pad.
_WHITESPACE = r"\x20|\x0A[\x20\x09]{0,32}"


class Grammars:
    """Shared by all requests' threads. What it returns is a pattern: advance only a `deep_copy` of it."""

    def __init__(self, tokenizer: Tokenizer, chat_format: ChatFormat, ends: Collection[int], vocab_size: int) -> None:
        self._call_grammar = chat_format.call_grammar
        self._source = tokenizer, sorted(ends), vocab_size
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._compile_guide = functools.lru_cache(_CACHED)(self._build_guide)
        self._compile_calls = functools.lru_cache(_CACHED)(self._build_calls)

    def guide(self, guide: Guide) -> LLMatcher:
        try:
            text = guide.value if isinstance(guide.value, str) else json.dumps(guide.value, ensure_ascii=False)
            _check_size(text, MAX_GUIDE_BYTES)
            return self._compile_guide(guide.kind, text)
        except RecursionError as error:
            raise InvalidRequest(f"{guide.where} is nested too deeply. Flatten it.", guide.where) from error
        except ValueError as error:
            schema = None if isinstance(error, TooComplex) else guide.value
            found = locate_problem(schema) if isinstance(schema, Mapping) else None
            place, problem = (f" at {found[0]}", found[1]) if found else ("", str(error))
            raise InvalidRequest(f"{guide.where}{place} cannot be used: {_brief(problem)}", guide.where) from error

    def calls(self, tools: Sequence[Tool]) -> LLMatcher:
        try:
            key = json.dumps([(tool.name, tool.parameters if tool.strict else None) for tool in tools])
            _check_size(key, MAX_TOOLS_BYTES)
            return self._compile_calls(key)
        except ValueError as error:
            raise InvalidRequest(f"The grammar of the tools cannot be used: {_brief(str(error))}", "tools") from error

    def _build_calls(self, key: str) -> LLMatcher:
        tools = [Tool(name, parameters=schema or {}, strict=schema is not None) for name, schema in json.loads(key)]
        return self._build(LLMatcher.grammar_from_lark(self._call_grammar(tools)))

    def _build_guide(self, kind: str, text: str) -> LLMatcher:
        return self._build(_grammar(kind, text))

    def _build(self, grammar: str) -> LLMatcher:
        try_out(grammar)
        with self._lock:
            if self._tokenizer is None:  # Most of a second for a large vocabulary, and many servers never need it.
                vocabulary = _Vocabulary(*self._source)
                self._tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=vocabulary.ends)
        # The default row is too short for an object of 500 optional properties.
        limits = LLParserLimits(max_items_in_row=20_000, verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        # The first mask is the slowest, and some faults show only then.
        if not matcher.is_error():
            matcher.compute_bitmask()
        if matcher.is_error():
            problem = matcher.get_error().removesuffix("<non-verbose/>")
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
        self.special_token_ids = sorted(id for id in {*tokenizer.control_ids, *ends} if id < size)
        self._bytes = {spelling[0]: id for id, spelling in enumerate(self.tokens) if len(spelling) == 1}

    def __call__(self, text: bytes) -> list[int]:
        ids = self._tokenizer.encode(text.decode(errors="replace"))
        if b"".join(map(self._tokenizer.spelling, ids)) == text:
            return ids
        return [self._bytes[byte] for byte in text if byte in self._bytes]  # The normalizer changed it.


def _check_size(text: str, limit: int) -> None:
    if (size := len(text.encode())) > limit:
        raise TooComplex(f"it is too large, {size} bytes where the limit is {limit}. Simplify it.")


def _grammar(kind: str, text: str) -> str:
    if kind == "json":
        return LLMatcher.grammar_from_json_schema(mended(text), overrides={"whitespace_pattern": _WHITESPACE})
    if kind == "regex":
        return LLMatcher.grammar_from_regex(text)
    if kind == "choice":
        choices = json.loads(text)
        if not choices or not isinstance(choices, list):
            raise ValueError("it needs a list of at least one choice.")
        # One terminal, since a rule may have only so many alternatives.
        terminal = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
        return LLMatcher.grammar_from_lark("start: CHOICE\nCHOICE: " + terminal.replace("\x7f", r"\u007f"))
    if text.count("::=") > MAX_GBNF_RULES:  # The converter's time grows steeply with them.
        raise TooComplex(f"it has more than {MAX_GBNF_RULES} rules. Simplify it, or write it in Lark.")
    try:
        return LLMatcher.grammar_from_lark(any_to_lark(text))
    except Exception as error:  # The converter raises nothing narrower.
        raise ValueError(f"it is neither Lark (with a start rule) nor GBNF (with a root): {error}") from error


def _brief(problem: str) -> str:
    """llguidance quotes the grammar, which may be huge."""
    return problem.strip() if len(problem) <= 600 else problem[:600] + "..."
