"""What a step and a drafter's run cost on this machine, learned from real ones."""

from collections import deque

_SAMPLES = 16
_FRESH_STEPS = 256
"""A size that has not run for so many steps is measured again."""


class _Timing:
    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=_SAMPLES)
        self.seconds = 0.0
        """The least sample, since a busy moment only adds time. 0 until there are two: the first pays for memory."""
        self.step = 0

    def add(self, seconds: float, step: int) -> None:
        self._samples.append(seconds)
        self.step = step
        if len(self._samples) > 1:
            self.seconds = min(self._samples)


class Costs:
    """For one number of streams, with contexts of about one length.

    What has not been measured is taken to be as cheap as it could be. So it is tried if it might pay, and only then.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._by_tokens: dict[int, _Timing] = {}
        self._drafter = _Timing()

    @property
    def drafter_seconds(self) -> float:
        """For one position of all streams."""
        return self._drafter.seconds

    def record_drafter(self, seconds: float) -> None:
        self._drafter.add(seconds, self._steps)

    def record_step(self, tokens: int, seconds: float) -> None:
        self._steps += 1
        self._by_tokens.setdefault(tokens, _Timing()).add(seconds, self._steps)
        for size in [size for size, timing in self._by_tokens.items() if self._steps - timing.step > _FRESH_STEPS]:
            del self._by_tokens[size]

    def step_seconds(self, sizes: range) -> list[float]:
        """For steps of so many tokens, up to twice the largest that has been measured.

        A step costs no less than a smaller one, and no less for each token than a larger one. Past the largest, a
        token adds no less than those before it did.
        """
        known = {size: timing.seconds for size, timing in self._by_tokens.items() if timing.seconds}
        if not known:
            return []
        # Noise only adds time, so a larger step's time bounds a smaller one's.
        known = {size: min(seconds for other, seconds in known.items() if other >= size) for size in known}
        smallest, largest = min(known), max(known)
        slope = (known[largest] - known[smallest]) / max(1, largest - smallest)
        estimates = []
        for size in range(sizes.start, min(sizes.stop, 2 * largest + 1)):
            if size in known:
                estimates.append(known[size])
            elif size > largest:
                estimates.append(known[largest] + slope * (size - largest))
            else:
                estimates.append(max(seconds * min(1, size / other) for other, seconds in known.items()))
        return estimates
