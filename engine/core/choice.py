"""One of a request's replies: it samples each token within the rules, and hands it to its OutputProcessor."""

from dataclasses import replace

import numpy as np

from engine.events import Event, Finished, FinishReason, Token
from engine.request import Sampling
from engine.sampling.sampler import Logits, Logprobs, Sampler
from engine.sampling.scores import ListedLogprobs, Scores, Shortlist
from engine.structured_output.rules import Rules
from engine.text.output_processor import OutputProcessor
from engine.text.tokenizer import Tokenizer


class Choice:
    """Only the core's thread uses it."""

    def __init__(
        self,
        sampling: Sampling,
        max_tokens: int,
        tokenizer: Tokenizer,
        ends: frozenset[int],
        sampler: Sampler,
        rules: Rules,
        output: OutputProcessor,
    ) -> None:
        self._sampling, self._max_tokens, self._tokenizer, self._ends = sampling, max_tokens, tokenizer, ends
        self._sampler, self._rules, self._output = sampler, rules, output
        self._stop_ids = frozenset(sampling.stop_token_ids) | (frozenset() if sampling.ignore_eos else ends)

    @property
    def finished(self) -> Finished | None:
        return self._output.finished

    @property
    def first_scored(self) -> int | None:
        """The first position of the prompt whose log-probability is asked for."""
        return None if self._sampling.prompt_logprobs is None else self._sampling.prompt_logprobs_start

    def score(self, id: int, given: Logits | Shortlist | None) -> Token:
        """A token of the prompt, by the logits of the position before it. Raises GenerationFailed."""
        if given is None:
            return self._token(id, None)
        logits = given.fetch() if isinstance(given, Shortlist) else given
        rank = 1 + int(np.count_nonzero(logits > logits[id]))
        return replace(self._token(id, Logprobs(logits), self._sampling.prompt_logprobs), rank=rank)

    def advance(self, given: Logits | Shortlist) -> tuple[int | None, list[Event]]:
        """Choose a token from one position's logits, which it may overwrite. Raises GenerationFailed."""
        if not self._max_tokens:
            end = self._output.finished = Finished(self._output.index, "length", 0)
            return None, [end]
        sampling, scores = self._sampling, Scores(given, self._tokenizer.size)
        logprobs = None
        if sampling.logprobs is not None:
            logprobs = given.logprobs() if isinstance(given, Shortlist) else Logprobs(given)
        early = self._output.count < sampling.min_tokens
        if self._sampler.adjusts:
            self._sampler.adjust(scores.whole())
        self._rules.restrict(scores, self._stop_ids | self._ends if early else ())
        id = scores.draw(self._sampler)
        self._sampler.record(id)
        if id in self._stop_ids or (id in self._ends and self._rules.closing):
            return id, self._output.stop(self._token(id, logprobs, sampling.logprobs))
        self._rules.accept(id)
        last: FinishReason | None = None
        if self._output.count + 1 >= self._max_tokens:
            last = "stop" if self._rules.complete else "length"
        return id, self._output.add(self._token(id, logprobs, sampling.logprobs), last)

    def abort(self) -> list[Event]:
        return self._output.abort()

    def _token(self, id: int, logprobs: Logprobs | ListedLogprobs | None, top: int | None = None) -> Token:
        spelling = self._tokenizer.spelling
        if logprobs is None:
            return Token(id, spelling(id))
        likeliest = logprobs.likeliest(top or 0)
        return Token(id, spelling(id), logprobs.of(id), tuple(Token(i, spelling(i), logprobs.of(i)) for i in likeliest))
