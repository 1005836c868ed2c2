"""The proposer: it drafts from lookups and from a drafter, as far as their hits pay for their measured cost."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from engine.errors import DeviceLost
from engine.spec_decode.costs import Costs
from engine.spec_decode.lookup import Lookup
from engine.spec_decode.plan import Outlook, best_plan
from engine.spec_decode.proposer import Drafter, Stream

log = logging.getLogger(__name__)

_STREAM_MEMORY = 0.97
"""What a stream's counts of hits and tries keep of their weight with each token."""
_USUAL_MEMORY = 0.99
"""The same for the acceptance over all streams, with each try."""
_FIRST_ACCEPTANCE = 0.6
_PRIOR_TRIES = 4
"""A new stream starts as if it had had so many tries, with the usual acceptance."""
_TRIAL_SHARE = 0.005
"""The share of the time that goes to trying a drafter that does not pay, to notice when it begins to."""
_SHORT_CONTEXT = 2048
"""Costs are kept apart for each doubling of the streams' total context from here."""


@dataclass
class _State:
    lookup: Lookup
    length: int
    hits: float
    tries: float = _PRIOR_TRIES
    guess: list[int] = field(default_factory=list)
    """What the drafter expects after `length` tokens. It is scored whether or not it was drafted."""


class Speculator:
    def __init__(self, drafter: Drafter | None = None, clock: Callable[[], float] = time.perf_counter) -> None:
        self._drafter = drafter
        self._clock = clock
        self._states: WeakKeyDictionary[Hashable, _State] = WeakKeyDictionary()
        self._costs: defaultdict[tuple[int, int], Costs] = defaultdict(Costs)
        self._load = 0, 0
        self._usual = _FIRST_ACCEPTANCE
        self._trial_seconds = 0.0
        self.guesses = self.hits = 0
        """The drafter's tokens that followed only right ones, and those of them that were right."""

    def propose(self, streams: Sequence[Stream]) -> list[list[int]]:
        self._load = len(streams), (sum(len(stream.ids) for stream in streams) // _SHORT_CONTEXT).bit_length()
        if not streams:
            return []
        costs, states = self._costs[self._load], list(map(self._follow, streams))
        lookups, drafts = [], []
        for stream, state in zip(streams, states, strict=True):
            lookups.append(state.lookup.outlook(stream.most))
            # One more try in the divisor keeps a lone hit from looking like certainty.
            drafts.append(Outlook(state.hits / (state.tries + 1), stream.most if self._serves(stream) else 0))
        plan = best_plan(lookups, drafts, costs)
        if plan.runs or self._trial_seconds > costs.drafter_seconds:
            self._run_drafter(list(filter(self._serves, streams)), max(plan.runs, 1), costs)
        return [
            state.guess[:count] if from_drafter else state.lookup.draft(count)
            for state, count, from_drafter in zip(states, plan.counts, plan.from_drafter, strict=True)
        ]

    def record(self, streams: int, tokens: int, seconds: float) -> None:
        self._trial_seconds += _TRIAL_SHARE * seconds
        if streams == self._load[0]:
            self._costs[self._load].record_step(tokens, seconds)

    def close(self) -> None:
        """Let go of the drafter, which holds the KV cache."""
        self._drafter = None

    def _serves(self, stream: Stream) -> bool:
        return self._drafter is not None and stream.hidden is not None and stream.most > 0

    def _follow(self, stream: Stream) -> _State:
        if (state := self._states.get(stream.key)) is None:
            state = _State(Lookup(stream.ids[:-1]), len(stream.ids), _PRIOR_TRIES * self._usual)
            self._states[stream.key] = state
        state.lookup.follow(stream.ids)
        new = stream.ids[state.length :]
        state.hits *= _STREAM_MEMORY ** len(new)
        state.tries *= _STREAM_MEMORY ** len(new)
        for guess, token in zip(state.guess, new, strict=False):
            self._score(state, guess == token)
            if guess != token:
                break
        state.length, state.guess = len(stream.ids), []
        return state

    def _score(self, state: _State, hit: bool) -> None:
        state.hits += hit
        state.tries += 1
        self.hits += hit
        self.guesses += 1
        self._usual += max(1 - _USUAL_MEMORY, 1 / (_PRIOR_TRIES + self.guesses)) * (hit - self._usual)

    def _run_drafter(self, streams: Sequence[Stream], count: int, costs: Costs) -> None:
        if not (self._drafter and streams):
            return
        began = self._clock()
        try:
            guesses = self._drafter.draft(streams, count)
        except DeviceLost:
            raise
        except Exception as error:
            log.warning("Continuing without the draft model, which failed: %s", error)
            self._drafter = None
            return
        costs.record_drafter((self._clock() - began) / count)
        self._trial_seconds = 0
        for stream, guess in zip(streams, guesses, strict=True):
            self._states[stream.key].guess = guess
