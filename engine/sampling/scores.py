"""One position's logits, of which only the likeliest are read unless more are asked for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from engine.sampling.sampler import LOWEST_LOGPROB, Ids, Logits, Logprobs, Sampler


@dataclass(slots=True)
class Shortlist:
    """The largest logits, largest first. Equal ones are in order of id."""

    ids: Ids
    logits: Logits
    normalizer: float | None
    """The log of the sum of exponentials, over the whole vocabulary. The CPU leaves it out."""
    fetch: Callable[[], Logits]
    """Gives the whole row. It works until the runner's next step."""

    def logprobs(self) -> "Logprobs | ListedLogprobs":
        return Logprobs(self.fetch()) if self.normalizer is None else ListedLogprobs(self, self.normalizer)


@dataclass(frozen=True)
class ListedLogprobs:
    """As `Logprobs`, but it fetches the row only for a token that is not listed."""

    shortlist: Shortlist
    normalizer: float

    def of(self, token: int) -> float:
        if not (found := self.shortlist.logits[self.shortlist.ids == token]).size:
            return Logprobs(self.shortlist.fetch()).of(token)
        return max(min(float(found[0]) - self.normalizer, 0), LOWEST_LOGPROB)

    def likeliest(self, count: int) -> list[int]:
        return [int(id) for id in self.shortlist.ids[:count]]


class Scores:
    """What one token is drawn from. Ids from `size` on are padding."""

    def __init__(self, given: Logits | Shortlist, size: int) -> None:
        self._given, self._size = given, size
        self._banned: set[int] = set()

    def whole(self) -> Logits:
        """The same array each time, to be changed in place."""
        if isinstance(self._given, Shortlist):
            self._given = self._given.fetch()
            self._given[list(self._banned)] = -np.inf
        return self._given[: self._size]

    def ban(self, tokens: Sequence[int]) -> None:
        if isinstance(self._given, Shortlist):
            self._banned.update(tokens)
        elif tokens:
            self._given[list(tokens)] = -np.inf

    def draw(self, sampler: Sampler) -> int:
        """It reads the whole row only if the shortlist may lack a token that the sampler can reach."""
        if (count := sampler.reach) and isinstance(short := self._given, Shortlist):
            ids, logits = short.ids[:count].tolist(), short.logits[:count].tolist()
            if max(ids) >= self._size or not self._banned.isdisjoint(ids):
                ids, logits = self._allowed(short)
            # One that ties with the last may have an equal that was left out.
            if len(ids) >= count and logits[count - 1] > short.logits[-1]:
                return sampler.draw_from_top(ids[:count], logits[:count])
        return sampler.draw(self.whole())

    def _allowed(self, short: Shortlist) -> tuple[list[int], list[float]]:
        ids, logits = [], []
        for id, logit in zip(short.ids.tolist(), short.logits.tolist(), strict=True):
            if id < self._size and id not in self._banned:
                ids.append(id)
                logits.append(logit)
        return ids, logits
