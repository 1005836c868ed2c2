"""Which tokens may come next: the thinking budget, tool_choice and the grammars."""

import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from engine.errors import GenerationFailed
from engine.sampling.sampler import Logits, peak
from engine.sampling.scores import Scores
from engine.text.chat_format import Markers
from engine.text.reply_parser import ReplyParser

_LONGEST_CHARACTER = 4
# Masks are computed on the core's thread, so a slow grammar would hold up every request. Processor seconds.
_MASK_ALLOWANCE, _MASK_ALLOWANCE_PER_TOKEN = 2.0, 0.025
# [256, 8]: what to add to the eight logits that one byte of a mask stands for.
_BYTE_BIAS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)


@dataclass(frozen=True)
class Constraints:
    """What a request allows. Its choices share it."""

    markers: Markers | None
    ends: frozenset[int]
    """The model's own stop tokens."""
    answer: LLMatcher | None = None
    call: LLMatcher | None = None
    max_calls: int | None = None
    must_call: bool = False
    thinking_budget: int | None = None


class Rules:
    """Applies Constraints to one choice. The thought is outside every grammar, so it needs no masks."""

    def __init__(self, constraints: Constraints, parser: ReplyParser) -> None:
        self._constraints, self._parser = constraints, parser
        self._answer = constraints.answer.deep_copy() if constraints.answer else None
        self._call = constraints.call.deep_copy() if constraints.call else None
        self._bound = constraints.must_call or constraints.answer is not None
        self._answering = self._calling = False
        self._calls = 0
        self._allowance = _MASK_ALLOWANCE
        self.closing = False
        """The last step was bound so that a stop token must end the reply, even under ignore_eos."""

    @property
    def complete(self) -> bool:
        """Whether the answer's grammar allows no further token."""
        return self._answering and self._answer is not None and self._answer.is_stopped()

    def restrict(self, scores: Scores, too_early: Collection[int]) -> None:
        """Rule tokens out. Those that are `too_early` go too, unless nothing else is left."""
        constraints, markers, parser = self._constraints, self._constraints.markers, self._parser
        self.closing = False
        banned = [*too_early]
        openings = []
        if markers:
            budget = constraints.thinking_budget
            # A character that is half written gets its last bytes first.
            overdraft = _LONGEST_CHARACTER - 1 if parser.mid_character else 0
            spent = budget is not None and parser.reasoning_tokens >= budget + overdraft
            may_call = constraints.max_calls is None or self._calls < constraints.max_calls
            if parser.thinking and spent:
                return _only(scores.whole(), [markers.thought_close])
            if parser.thinking:
                if self._bound:
                    banned += constraints.ends
                if self._bound or not may_call:
                    banned.append(markers.call_open)
                return scores.ban(banned)
            if self._calling and self._call:
                return self._mask(scores.whole(), self._call, (), constraints.ends)
            if self._calls and not self._calling and (self._bound or not may_call):
                self.closing = True
                options = [markers.calls_end, markers.call_open] if may_call else [markers.calls_end]
                return _only(scores.whole(), [token for token in options if token not in banned] or options)
            if spent:
                banned.append(markers.thought_open)
            elif parser.may_think:
                openings.append(markers.thought_open)
            if not may_call:
                banned.append(markers.call_open)
            elif self._call:
                openings.append(markers.call_open)
        if constraints.must_call:
            return _only(scores.whole(), openings)
        if self._answer:
            self.closing = True
            return self._mask(scores.whole(), self._answer, () if self._answering else openings, banned)
        return scores.ban(banned)

    def accept(self, token: int) -> None:
        """Call it before the parser sees the token."""
        markers, parser = self._constraints.markers, self._parser
        if markers and self._calling:
            if self._call:
                _consume(self._call, token)
            self._calling = token != markers.call_close
        elif markers and token == markers.call_open and not self._answering and (self._call or not self._answer):
            self._calling = True
            if self._call and self._calls:
                self._call.reset()
            self._calls += 1
        elif parser.thinking or (markers and token == markers.thought_open and parser.may_think):
            pass
        elif self._answer and not self._calls:
            self._answering = True
            _consume(self._answer, token)

    def _mask(self, logits: Logits, matcher: LLMatcher, also: Iterable[int], unless_alone: Collection[int]) -> None:
        started = time.thread_time()
        _apply_mask(logits, matcher, also, unless_alone)
        self._allowance = min(self._allowance + _MASK_ALLOWANCE_PER_TOKEN, _MASK_ALLOWANCE)
        self._allowance -= time.thread_time() - started
        if self._allowance < 0:
            raise GenerationFailed("The grammar takes too long for each token. Simplify it.")


def _only(logits: Logits, tokens: list[int]) -> None:
    peak(logits)  # A fault must not hide behind a forced token.
    kept = logits[tokens]
    logits.fill(-np.inf)
    logits[tokens] = kept


def _apply_mask(logits: Logits, matcher: LLMatcher, also: Iterable[int], unless_alone: Collection[int]) -> None:
    bits: NDArray[np.uint8] = np.frombuffer(matcher.compute_bitmask(), np.uint8).copy()
    _raise_fault(matcher)
    for token in also:
        bits[token >> 3] |= 1 << (token & 7)
    if unless_alone:
        fewer = bits.copy()
        for token in unless_alone:
            fewer[token >> 3] &= 255 ^ 1 << (token & 7)
        bits = fewer if fewer.any() else bits
    with np.errstate(invalid="ignore"):  # An infinite logit becomes NaN, which the sampler reports.
        logits += _BYTE_BIAS.take(bits, axis=0).ravel()[: logits.size]


def _consume(matcher: LLMatcher, token: int) -> None:
    if not matcher.is_stopped():  # Once it has stopped, its mask holds only stop tokens.
        matcher.consume_token(token)
    _raise_fault(matcher)


def _raise_fault(matcher: LLMatcher) -> None:
    """A failure is logged, so it leaves out the library's own message, which may quote the grammar and the reply."""
    if matcher.is_error():
        raise GenerationFailed(
            "The grammar reached a dead end, or grew too complex to enforce. Correct or simplify it."
        )
