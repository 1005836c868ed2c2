"""One of a request's replies, from logits to events."""

from engine.events import Delta, Event, Finished, FinishReason, Token
from engine.inputs.chat_format import Parsed, ReplyParser
from engine.inputs.tokenizer import Tokenizer
from engine.outputs.stops import Stops
from engine.request import Sampling
from engine.sampling.sampler import Logits, Logprobs, Sampler
from engine.structured_output.rules import Rules


class Choice:
    """Only the core's thread uses it."""

    def __init__(
        self,
        index: int,
        sampling: Sampling,
        max_tokens: int,
        tokenizer: Tokenizer,
        ends: frozenset[int],
        sampler: Sampler,
        rules: Rules,
        parser: ReplyParser,
        verbatim: ReplyParser | None,
    ) -> None:
        """With `verbatim`, the text comes from it, and `parser` only tells the rules where the thought is."""
        self.index = index
        self.finished: Finished | None = None
        self._sampling, self._max_tokens, self._tokenizer, self._ends = sampling, max_tokens, tokenizer, ends
        self._sampler, self._rules, self._parser, self._verbatim = sampler, rules, parser, verbatim
        self._stop_ids = frozenset(sampling.stop_token_ids) | (frozenset() if sampling.ignore_eos else ends)
        self._stops = Stops(sampling.stop, sampling.include_stop)
        self._count = 0
        self._called = False

    def advance(self, logits: Logits) -> tuple[int, list[Event]]:
        """Choose a token from `logits`, [vocabulary], which it may overwrite. Raises GenerationFailed."""
        sampling = self._sampling
        logprobs = None if sampling.logprobs is None else Logprobs(logits)
        logits = logits[: self._tokenizer.size]  # The rest is padding.
        early = self._count < sampling.min_tokens
        self._sampler.adjust(logits)
        self._rules.restrict(logits, self._stop_ids | self._ends if early else ())
        id = self._sampler.draw(logits)
        self._sampler.record(id)
        self._count += 1
        tokens = (self._token(id, logprobs),)

        if id in self._stop_ids or (id in self._ends and self._rules.closing):
            parts = [self._parse(id)] if sampling.include_stop else []
            return id, self._finish("stop", parts, tokens, id)
        self._rules.accept(id)
        parsed = self._through_stops(self._parse(id), armed=not early)
        if self._stops.matched is not None:
            return id, [self._delta([parsed], tokens), self._end("stop", self._stops.matched)]
        if self._count >= self._max_tokens:
            return id, self._finish("stop" if self._rules.complete else "length", [], tokens, sent=parsed)
        return id, [self._delta([parsed], tokens)]

    def abort(self) -> list[Event]:
        return [] if self.finished else self._finish("abort", [], ())

    def _token(self, id: int, logprobs: Logprobs | None) -> Token:
        spelling = self._tokenizer.spelling
        if logprobs is None:
            return Token(id, spelling(id))
        likeliest = logprobs.likeliest(self._sampling.logprobs or 0)
        return Token(id, spelling(id), logprobs.of(id), tuple(Token(i, spelling(i), logprobs.of(i)) for i in likeliest))

    def _parse(self, id: int) -> Parsed:
        parsed = self._parser.feed(id)
        return self._verbatim.feed(id) if self._verbatim else parsed

    def _through_stops(self, parsed: Parsed, armed: bool) -> Parsed:
        """Stop strings apply to the answer, not to the thought or a call's arguments."""
        text = self._stops.feed(parsed.text, armed)
        self._called |= bool(parsed.calls)
        if parsed.calls or parsed.reasoning:
            text += self._stops.flush()
        return Parsed(text, parsed.reasoning, parsed.calls)

    def _finish(
        self,
        reason: FinishReason,
        parts: list[Parsed],
        tokens: tuple[Token, ...],
        matched: int | None = None,
        sent: Parsed | None = None,
    ) -> list[Event]:
        """`sent` has been through the stop strings already; `parts` and what the parser still holds have not."""
        done = [sent] if sent else []
        for part in (*parts, (self._verbatim or self._parser).finish()):
            if self._stops.matched is None:
                done.append(self._through_stops(part, armed=self._count > self._sampling.min_tokens))
        delta = self._delta([*done, Parsed(self._stops.flush())], tokens)
        end = self._end(reason, matched if self._stops.matched is None else self._stops.matched)
        return [end] if delta == Delta(self.index) else [delta, end]

    def _delta(self, parts: list[Parsed], tokens: tuple[Token, ...]) -> Delta:
        texts, thoughts, calls = zip(*parts, strict=True)
        return Delta(self.index, "".join(texts), "".join(thoughts), sum(calls, ()), tokens)

    def _end(self, reason: FinishReason, matched: int | str | None) -> Finished:
        reason = "tool_calls" if reason == "stop" and self._called else reason
        self.finished = Finished(self.index, reason, self._count, self._parser.reasoning_tokens, matched)
        return self.finished
