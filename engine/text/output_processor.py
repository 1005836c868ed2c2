"""One reply's tokens to its events: detokenized, parsed, and cut at a stop string."""

from collections.abc import Iterable

from engine.events import Delta, Event, Finished, FinishReason, Token
from engine.request import Sampling, ToolCall
from engine.text.reply_parser import Parsed, ReplyParser
from engine.text.stops import ControlStops, Stops
from engine.text.tokenizer import Tokenizer


class OutputProcessor:
    def __init__(
        self, index: int, sampling: Sampling, tokenizer: Tokenizer, parser: ReplyParser, verbatim: ReplyParser | None
    ) -> None:
        """With `verbatim`, the text comes from it, and `parser` only tells the rules where the thought is."""
        self.index, self.count = index, 0
        self.finished: Finished | None = None
        self._sampling, self._parser, self._verbatim = sampling, parser, verbatim
        self._stops = Stops(sampling.stop, sampling.include_stop)
        self._control_stops = ControlStops(sampling.stop, sampling.include_stop, tokenizer)
        self._called = False

    def add(self, token: Token, last: FinishReason | None) -> list[Event]:
        """`last` is the reason to give if the reply may have no more tokens."""
        self.count += 1
        parts = self._through_stops(self._control_stops.feed(token.id, self._parse(token.id), self._armed))
        if self._stops.matched is not None:
            return [self._delta(parts, (token,)), self._end("stop", self._stops.matched)]
        if self._control_stops.matched is not None:
            return self._finish("stop", [], (token,), self._control_stops.matched, parts)
        return self._finish(last, [], (token,), sent=parts) if last else [self._delta(parts, (token,))]

    def stop(self, token: Token) -> list[Event]:
        self.count += 1
        return self._finish("stop", [self._parse(token.id)] if self._sampling.include_stop else [], (token,), token.id)

    def abort(self) -> list[Event]:
        return [] if self.finished else self._finish("abort", [], ())

    def _parse(self, id: int) -> Parsed:
        parsed = self._parser.feed(id)
        return self._verbatim.feed(id) if self._verbatim else parsed

    @property
    def _armed(self) -> bool:
        return self.count > self._sampling.min_tokens

    def _through_stops(self, parts: Iterable[Parsed]) -> list[Parsed]:
        """Stop strings of plain text apply to the answer, not to the thought or a call's arguments."""
        passed = []
        for parsed in parts:
            if self._stops.matched is not None:
                break
            text = self._stops.feed(parsed.text, self._armed)
            self._called |= bool(parsed.calls)
            if parsed.calls or parsed.reasoning:
                text += self._stops.flush()
            passed.append(Parsed(text, parsed.reasoning, parsed.calls))
        return passed

    def _finish(
        self,
        reason: FinishReason,
        parts: list[Parsed],
        tokens: tuple[Token, ...],
        matched: int | str | None = None,
        sent: Iterable[Parsed] = (),
    ) -> list[Event]:
        """`sent` has been through the stop strings already; `parts` and what the parser still holds have not."""
        rest = [*self._control_stops.flush(), *parts, (self._verbatim or self._parser).finish()]
        delta = self._delta([*sent, *self._through_stops(rest), Parsed(self._stops.flush())], tokens)
        end = self._end(reason, matched if self._stops.matched is None else self._stops.matched)
        return [end] if delta == Delta(self.index) else [delta, end]

    def _delta(self, parts: list[Parsed], tokens: tuple[Token, ...]) -> Delta:
        text = thought = ""
        calls: tuple[ToolCall, ...] = ()
        for part in parts:
            text += part.text
            thought += part.reasoning
            calls += part.calls
        return Delta(self.index, text, thought, calls, tokens)

    def _end(self, reason: FinishReason, matched: int | str | None) -> Finished:
        reason = "tool_calls" if reason == "stop" and self._called else reason
        self.finished = Finished(self.index, reason, self.count, self._parser.reasoning_tokens, matched)
        return self.finished
