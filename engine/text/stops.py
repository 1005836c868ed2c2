"""Stop strings over a text that arrives in pieces."""

from collections import deque
from collections.abc import Iterable

from engine.text.reply_parser import Parsed, ReplyParser
from engine.text.tokenizer import Tokenizer


class Stops:
    """Holds back whatever could be the start of a stop string, so that none ever leaks."""

    def __init__(self, stops: Iterable[str], include: bool) -> None:
        self.matched: str | None = None
        self._stops = tuple(stop for stop in stops if stop)
        self._include = include
        self._held = ""

    def feed(self, text: str, armed: bool = True) -> str:
        """The text that is safe to send. A stop string that is completed while not `armed` is ordinary text."""
        if not self._stops or not text:
            return text
        old, text = len(self._held), self._held + text
        # The match that ends first wins, as it would if the text came letter by letter.
        found = [
            (start + len(stop), start, stop)
            for stop in (self._stops if armed else ())
            if (start := text.find(stop, max(old - len(stop) + 1, 0))) >= 0
        ]
        if found:
            end, start, self.matched = min(found)
            self._held = ""
            return text[: end if self._include else start]
        safe = min(_start_of_partial(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class ControlStops:
    """Stop strings that spell a control token. The parsed text leaves those out, so they match the reply as written."""

    def __init__(self, stops: Iterable[str], include: bool, tokenizer: Tokenizer) -> None:
        spelling = [stop for stop in stops if any(isinstance(piece, int) for piece in tokenizer.split(stop))]
        self._stops = Stops(spelling, include)
        self._verbatim = ReplyParser(tokenizer, spell_controls=True) if spelling else None
        self._held: deque[tuple[str, Parsed]] = deque()
        self._safe = 0
        """How many characters of the held tokens are no part of a stop string."""

    @property
    def matched(self) -> str | None:
        return self._stops.matched

    def feed(self, token: int, parsed: Parsed, armed: bool) -> list[Parsed]:
        """What this token and earlier ones were parsed as, as far as it is safe to send."""
        if self._verbatim is None:
            return [parsed]
        written = self._verbatim.feed(token).text
        self._held.append((written, parsed))
        self._safe += len(self._stops.feed(written, armed))
        released = []
        while self._held and (self.matched or len(self._held[0][0]) <= self._safe):
            written, (text, reasoning, calls) = self._held.popleft()
            cut, self._safe = written[self._safe :], max(self._safe - len(written), 0)
            released.append(Parsed(text.removesuffix(cut), reasoning.removesuffix(cut), calls))
        return released

    def flush(self) -> list[Parsed]:
        held, self._held = self._held, deque()
        return [parsed for _, parsed in held]


def _start_of_partial(text: str, stop: str) -> int:
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
