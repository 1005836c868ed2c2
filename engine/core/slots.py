"""Which sequences hold the runner's slots, and which wait for one."""

from bisect import insort

from engine.core.sequence import Job, Sequence
from engine.errors import OutOfMemory
from engine.kv_cache.prefix_cache import PrefixCache, shared_length
from engine.runner.base import Runner

_WORTH_SHARING = 16
"""Fewer tokens than this are quicker to compute again than to wait for or to save."""


class Slots:
    def __init__(self, runner: Runner, cache: PrefixCache, most_running: int) -> None:
        self._runner, self._cache, self._most_running = runner, cache, most_running
        # Both are in order of arrival.
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.preemptions = 0

    @property
    def full(self) -> bool:
        return len(self.running) >= self._most_running

    def has_share(self, job: Job) -> bool:
        """Whether its choices hold half of the slots. The rest are for others, however long those choices run."""
        return 2 * sum(other.job is job for other in self.running) >= self._most_running

    def queue(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=lambda other: other.slot)

    def follows_another(self, sequence: Sequence) -> bool:
        """Whether a running sequence is about to compute this one's beginning. If so, it is asked to save it."""
        reusable, leaders = sequence.keys[:-1], [other for other in self.running if other.computed < len(other.ids) - 1]
        for leader in leaders:
            shared = shared_length(reusable, leader.keys)
            least = 1 if leader.job is sequence.job else _WORTH_SHARING
            if shared > leader.computed and shared - self._cache.match(reusable).length >= least:
                leader.marks.add(shared)
                return True
        return False

    def start(self, sequence: Sequence) -> bool:
        """Give a waiting sequence a slot, filled from the prefix cache as far as can be. False if there is no room."""
        reusable = sequence.keys[:-1]  # The last position is computed for its logits.
        self._cache.match(reusable)  # So that making room evicts this entry last.
        if not self._reserve(sequence, len(sequence.ids)):
            return False
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=lambda other: other.slot)
        match = self._cache.match(reusable)
        if match.snapshot:
            self._runner.restore(sequence.slot, match.snapshot, match.length)
        if match.shared - match.length >= _WORTH_SHARING:
            sequence.marks.add(match.shared)  # Two prompts part here, so a third may well do so.
        sequence.computed = match.length
        return True

    def grow(self, sequence: Sequence) -> None:
        """Make room for a running sequence's next token. The youngest give way, which may be this one."""
        while sequence in self.running and not self._reserve(sequence, len(sequence.ids)):
            youngest = self.running[-1]
            self.leave(youngest, save=True)
            self.queue(youngest)
            self.preemptions += 1

    def leave(self, sequence: Sequence, *, save: bool) -> None:
        """Take a sequence out, wherever it is."""
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        if sequence in self.running:
            self.running.remove(sequence)
            if save and sequence.computed:
                self._cache.save(sequence.slot, sequence.keys[: sequence.computed])
        self._runner.release(sequence.slot)
        sequence.computed = 0

    def _reserve(self, sequence: Sequence, length: int) -> bool:
        while True:
            try:
                if self._runner.reserve(sequence.slot, length):
                    return True
            except OutOfMemory:  # The device has less than the budget: another program has taken some, say.
                if not self._cache.nbytes and all(other is sequence for other in self.running):
                    raise
            if not self._cache.evict():
                return False
