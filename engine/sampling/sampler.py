"""From one row of logits to one token. Nothing here sorts the whole vocabulary on an ordinary step."""

import math
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from engine.errors import GenerationFailed
from engine.request import Sampling

Logits = NDArray[np.float32]
Ids = NDArray[np.intp]

_GROUP = 32
_BLOCK = 512
_GREEDY_BELOW = 1e-5
_FEW = 128  # So many logits are quicker in lists. Each call of NumPy takes microseconds, and may give up the GIL.
LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


class Sampler:
    """One choice's penalties and random numbers. It draws one number a token, from a generator of its own."""

    def __init__(self, sampling: Sampling, prompt_ids: Sequence[int], index: int, vocab_size: int) -> None:
        self._temperature = sampling.temperature or 0.0
        self._top_k = max(sampling.top_k or 0, 0)
        self._top_p = 1.0 if sampling.top_p is None else sampling.top_p
        self._min_p = sampling.min_p or 0.0
        self._presence, self._frequency = sampling.presence_penalty, sampling.frequency_penalty
        self._repetition = sampling.repetition_penalty or 1.0
        self._random = np.random.default_rng(None if sampling.seed is None else [sampling.seed % 2**64, index])
        self._bias_ids = np.fromiter(sampling.logit_bias, np.intp)
        self._bias = np.fromiter(sampling.logit_bias.values(), np.float32)

        self._penalized = bool(self._presence or self._frequency or self._repetition != 1)
        # Every token seen so far, and how often the reply has used it. Only the repetition penalty minds the prompt.
        seen = sorted({id for id in prompt_ids if id < vocab_size}) if self._repetition != 1 else []
        self._places = {id: at for at, id in enumerate(seen)}
        self._seen = np.array(seen, np.intp)
        self._counts = np.zeros(len(seen), np.float32)
        self._recent: deque[int] | None = None
        if self._penalized and (window := sampling.penalty_window):
            self._recent = deque((id for id in prompt_ids[-window:] if id < vocab_size), window)
            self._count_recent()

    @property
    def adjusts(self) -> bool:
        return bool(self._seen.size or self._bias.size)

    @property
    def reach(self) -> int:
        """How many of the largest logits `draw` can choose from. 0 is all."""
        return 1 if self._temperature < _GREEDY_BELOW or self._top_p == 0 else self._top_k

    def adjust(self, logits: Logits) -> None:
        if self._seen.size:
            values = logits[self._seen]
            values = np.where(values > 0, values / self._repetition, values * self._repetition)
            logits[self._seen] = values - self._frequency * self._counts - self._presence * np.sign(self._counts)
        if self._bias.size:
            logits[self._bias_ids] += self._bias

    def record(self, token: int) -> None:
        if not self._penalized:
            return
        if self._recent is not None:
            self._recent.append(token)
            self._count_recent()
            return
        if token not in self._places:
            self._places[token] = len(self._places)
            self._seen = np.append(self._seen, token)
            self._counts = np.append(self._counts, np.float32(0))
        self._counts[self._places[token]] += 1

    def draw(self, logits: Logits) -> int:
        """Temperature, then top_k, top_p and min_p, as in transformers. It may overwrite `logits`."""
        if self.reach == 1:
            token = int(logits.argmax())  # The first NaN, if there is one.
            _require_finite(logits[token])
            return token
        if not 0 < self._top_k < logits.size:
            return self._draw_from_all(logits)
        if self._top_k > _FEW:
            ids = largest(logits, self._top_k)
            return int(ids[self._draw_from_all(logits[ids])])
        ids = falling(logits, self._top_k)
        return self.draw_from_top(ids.tolist(), logits[ids].tolist())

    def draw_from_top(self, ids: Sequence[int], logits: Sequence[float]) -> int:
        """From the `reach` largest logits, largest first."""
        highest = _require_finite(logits[0])
        if self.reach == 1:
            return ids[0]
        weights = [math.exp((logit - highest) / self._temperature) for logit in logits]
        sums = list(accumulate(weights))
        count = bisect_left(sums, self._top_p * sums[-1]) + 1
        while weights[count - 1] < self._min_p:
            count -= 1
        # In order of id, so that rounding, which may swap two near logits, seldom changes the token.
        order = sorted(range(count), key=ids.__getitem__)
        sums = list(accumulate(map(weights.__getitem__, order)))
        return ids[order[bisect_right(sums, self._random.random() * sums[-1])]]

    def _draw_from_all(self, logits: Logits) -> int:
        weights = logits
        weights -= peak(weights)
        weights /= self._temperature
        np.exp(weights, out=weights)
        if self._top_p == 1 and not self._min_p:
            return _pick(weights, self._random.random())
        kept = self._kept(weights)
        return int(kept[_pick(weights[kept], self._random.random())])

    def _count_recent(self) -> None:
        self._seen, counts = np.unique(np.array(self._recent, np.intp), return_counts=True)
        self._counts = counts.astype(np.float32)

    def _kept(self, weights: Logits) -> Ids:
        """Places, in order. The largest weight is 1, so min_p is a plain threshold."""
        if self._top_p == 1:
            return np.flatnonzero(weights >= self._min_p)
        total = float(weights.sum())
        # Weights under this floor cannot add up to what top_p leaves out, so they need no sorting.
        floor = max(self._min_p, total * (1 - self._top_p) / weights.size)
        places = np.flatnonzero(weights >= floor)
        candidates = weights[places]
        ordered = np.sort(candidates)[::-1]
        count = min(int(ordered.cumsum(dtype=np.float64).searchsorted(self._top_p * total)) + 1, ordered.size)
        keep = candidates > ordered[count - 1]
        keep[np.flatnonzero(candidates == ordered[count - 1])[: count - np.count_nonzero(keep)]] = True
        return np.compress(keep, places)


class Logprobs:
    """The model's own distribution, before penalties, grammars and temperature."""

    def __init__(self, logits: Logits) -> None:
        self._shifted = logits - peak(logits)
        self._normalizer = math.log(np.exp(self._shifted).sum())

    def of(self, token: int) -> float:
        return max(float(self._shifted[token]) - self._normalizer, LOWEST_LOGPROB)

    def likeliest(self, count: int) -> list[int]:
        if not count:
            return []
        return [int(id) for id in falling(self._shifted, min(count, self._shifted.size))]


def peak(logits: Logits) -> float:
    return _require_finite(logits.max())


def falling(values: Logits, count: int) -> Ids:
    """The places of the `count` largest values, largest first. Of equal values, the first."""
    if values.size <= _BLOCK:
        order = (-values).argsort(kind="stable")
        if math.isnan(values[order[-1]]):
            _require_finite(values[order[-1]])
        return order[:count]
    places = largest(values, count)
    return places[(-values[places]).argsort(kind="stable")]


def largest(values: Logits, count: int) -> Ids:
    """The places of the `count` largest values, in order of place."""
    groups = values.size // _GROUP
    if groups <= 2 * count:
        return _largest(values, count)
    # The largest values all lie in the groups with the largest maxima. A group is a column, so that the one pass
    # over the vocabulary is vectorized.
    best = _largest(values[: groups * _GROUP].reshape(_GROUP, groups).max(axis=0), count)
    members = (np.arange(_GROUP)[:, None] * groups + best).ravel()
    candidates = np.concatenate([members, np.arange(groups * _GROUP, values.size)])
    return candidates[_largest(values[candidates], count)]


def _largest(values: Logits, count: int) -> Ids:
    """Of equal values, the first. Sorting keeps its speed when most are equal, which argpartition does not."""
    ordered = np.sort(values)
    if math.isnan(ordered[-1]):
        _require_finite(ordered[-1])
    keep = values > ordered[-count]
    keep[np.flatnonzero(values == ordered[-count])[: count - np.count_nonzero(keep)]] = True
    return np.flatnonzero(keep)


def _pick(weights: Logits, chance: float) -> int:
    """Invert the cumulative sum: first over blocks, since a running sum over a vocabulary is slow."""
    if weights.size <= _BLOCK:
        return _invert(weights, chance)[0]
    block, chance = _invert(np.add.reduceat(weights, np.arange(0, weights.size, _BLOCK)), chance)
    return block * _BLOCK + _invert(weights[block * _BLOCK : (block + 1) * _BLOCK], chance)[0]


def _invert(weights: Logits, chance: float) -> tuple[int, float]:
    """The place that `chance` falls on, and how far into it. A weight of zero is never hit."""
    sums = weights.cumsum(dtype=np.float64)
    point = min(chance * sums[-1], math.nextafter(sums[-1], 0))
    at = int(sums.searchsorted(point, side="right"))
    return at, (point - (sums[at - 1] if at else 0.0)) / float(weights[at])


def _require_finite(value: float | np.float32) -> float:
    if not math.isfinite(value):
        raise GenerationFailed(
            "The model produced logits that are not finite. If this repeats, try another Options.precision."
        )
    return float(value)
