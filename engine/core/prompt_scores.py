"""Which of a prompt's tokens still need their log-probabilities. They outlast a preemption, so none is done twice."""

from collections.abc import Iterable

from engine.core.choice import Choice
from engine.events import Token
from engine.text.prompt import TokenizedPrompt


class PromptScores:
    def __init__(self, prompt: TokenizedPrompt, first: int, choice: Choice, tokens: list[Token]) -> None:
        """It fills `tokens`, from position `first` on."""
        self._prompt, self._first, self._choice, self._tokens = prompt, first, choice, tokens
        self.due = range(0)
        """The next run of positions to score, each from the logits of the one before. Empty once all are done."""
        self.add(())

    def add(self, scored: Iterable[Token]) -> None:
        """Nothing predicts the first token, and a media file's placeholders are not text. They get no score."""
        self._tokens.extend(scored)
        ids, start = self._prompt.ids, self._first + len(self._tokens)
        gaps = [(0, 1), *((place.start, place.end) for place in self._prompt.placeholders)]
        for begin, end in gaps:
            if begin <= start < end:
                self._tokens.extend(self._choice.score(id, None) for id in ids[start:end])
                start = end
        self.due = range(start, next((begin for begin, _ in gaps if begin > start), len(ids)))
