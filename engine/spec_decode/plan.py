"""How many tokens to draft for each stream: as many as give the most tokens a second."""

from collections.abc import Sequence
from typing import NamedTuple

from engine.spec_decode.costs import Costs

_LEAST_CHANCE = 0.05
"""A less likely token is never drafted. It would gain less than a step's time can be measured to."""


class Outlook(NamedTuple):
    """One source's guesses for one stream."""

    acceptance: float
    """The chance that a token is right, if those before it are."""
    most: int

    def chances(self) -> list[float]:
        """Each token's chance of being used."""
        chances = (self.acceptance**n for n in range(1, self.most + 1))
        return [chance for chance in chances if chance >= _LEAST_CHANCE]


class Plan(NamedTuple):
    runs: int
    """Of the drafter."""
    counts: list[int]
    """Each stream's draft tokens."""
    from_drafter: list[bool]
    tokens_per_second: float = 0


def best_plan(lookups: Sequence[Outlook], drafts: Sequence[Outlook], costs: Costs) -> Plan:
    """Each stream has an outlook for a lookup, which is free, and for the drafter."""
    streams = len(lookups)
    by_lookup = [lookup.chances() for lookup in lookups]
    by_drafter = [
        draft.chances() if draft.acceptance > lookup.acceptance else []
        for lookup, draft in zip(lookups, drafts, strict=True)
    ]
    most = sum(max(len(one), len(other)) for one, other in zip(by_lookup, by_drafter, strict=True))
    seconds = costs.step_seconds(range(streams, streams + most + 1)) if most else []
    if not seconds:
        return Plan(0, [0] * streams, [False] * streams)

    def with_runs(runs: int) -> Plan:
        drafted = [chances[:runs] for chances in by_drafter]
        tokens = [(chance, n) for n in range(streams) for chance in drafted[n] or by_lookup[n]]
        tokens.sort(reverse=True)
        expected, drafting = float(streams), runs * costs.drafter_seconds
        rates = [expected / (seconds[0] + drafting)]
        for (chance, _), step in zip(tokens, seconds[1:], strict=False):
            expected += chance
            rates.append(expected / (step + drafting))
        counts = [0] * streams
        for _, n in tokens[: rates.index(max(rates))]:
            counts[n] += 1
        return Plan(runs, counts, list(map(bool, drafted)), max(rates))

    return max(map(with_runs, range(max(map(len, by_drafter)) + 1)), key=lambda plan: plan.tokens_per_second)
