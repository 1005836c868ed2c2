"""Stop strings over a text that arrives in pieces."""

from collections.abc import Iterable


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


def _start_of_partial(text: str, stop: str) -> int:
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
