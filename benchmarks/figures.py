"""Repeated measurements, their ratios and their targets."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

Trial = Callable[[], Mapping[str, float]]
Samples = dict[str, list[float]]

# A thread pool spins for a moment after its last job, which would slow the next contestant.
_SETTLE_SECONDS = 0.05


@dataclass(frozen=True)
class Figure:
    name: str
    unit: str
    values: Sequence[float]
    at_least: float | None = None
    at_most: float | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def met(self) -> bool | None:
        """Whether the median meets the target; None without one."""
        if self.at_least is not None:
            return self.median >= self.at_least
        return None if self.at_most is None else self.median <= self.at_most


def interleave(trials: Mapping[str, Trial], rounds: int, *, warm_up: bool = False) -> dict[str, Samples]:
    """Run each trial once a round, in an order that reverses every round, so that drift favors none.

    The result is indexed by contestant, then by what its trial measured. A warm-up round is not kept.
    """
    samples: dict[str, Samples] = {name: defaultdict(list) for name in trials}
    for number in range(-warm_up, rounds):
        for name in reversed(list(trials)) if number % 2 else trials:
            time.sleep(_SETTLE_SECONDS)
            measured = trials[name]()
            if number >= 0:
                for key, value in measured.items():
                    samples[name][key].append(value)
    return {name: dict(values) for name, values in samples.items()}


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    """Round by round: neighbors in time share the machine's mood, and medians taken apart do not."""
    return [a / b for a, b in zip(above, below, strict=True)]


def scaled(values: Iterable[float], factor: float) -> list[float]:
    return [value * factor for value in values]


def table(figures: Iterable[Figure]) -> str:
    """In Markdown."""
    rows = [("Figure", "Median", "Range", "Runs", "Target")]
    for figure in figures:
        values, median = figure.values, f"{_number(figure.median)} {figure.unit}".strip()
        spread = f"{_number(min(values))} to {_number(max(values))}" if len(values) > 1 else ""
        rows.append((figure.name, median, spread, str(len(values)), _verdict(figure)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _verdict(figure: Figure) -> str:
    if figure.met is None:
        return ""
    bound = f"at most {figure.at_most:g}" if figure.at_least is None else f"at least {figure.at_least:g}"
    return f"{bound}: {'met' if figure.met else 'MISSED'}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
