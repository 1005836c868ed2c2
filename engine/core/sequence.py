"""An admitted request (a job), and the state of each of its choices (a sequence)."""

import logging
import time
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from engine.arrays import Floats
from engine.core.batch import Row
from engine.core.choice import Choice
from engine.core.prompt_scores import PromptScores
from engine.errors import EngineError, GenerationFailed
from engine.generation import Generation
from engine.kv_cache.manager import BlockTable, Prefix
from engine.status import Report
from engine.text.prompt import TokenizedPrompt

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Job:
    generation: Generation
    prompt: TokenizedPrompt
    choices: list[Choice]
    max_tokens: int
    submitted: float
    prepared: float
    first_token: float | None = None
    generated: int = 0
    features: list[NDArray[np.float32]] = field(default_factory=list)
    """The encoder rows of the prompt's placeholders so far. Only the encoder's thread appends."""
    error: EngineError | None = None
    """Set by any thread. The core then ends the job with it."""
    scores: PromptScores | None = None

    @property
    def unscored(self) -> range:
        return self.scores.due if self.scores else range(0)

    @property
    def encoded(self) -> bool:
        return len(self.features) == len(self.prompt.placeholders)

    def report(self) -> Report:
        """For a job that has ended."""
        now, ends = time.monotonic(), [choice.finished for choice in self.choices if choice.finished]
        return Report(
            id=self.generation.id,
            outcome="error" if self.error or not ends else ends[-1].reason,
            prompt_tokens=len(self.prompt.ids),
            cached_tokens=self.generation.cached_tokens,
            completion_tokens=self.generated,
            prepared=self.prepared - self.submitted,
            first_token=self.first_token and self.first_token - self.submitted,
            ended=now - self.submitted,
        )


class Status(Enum):
    WAITING = auto()
    PAUSED = auto()
    """Its reader has fallen behind."""
    PREFILLING = auto()
    DECODING = auto()
    """Only its latest token is left to compute."""
    FINISHED = auto()


class Sequence:
    """Only the core's thread touches it. Sequences sort in their order of arrival."""

    def __init__(self, rank: int, job: Job, choice: Choice) -> None:
        self._rank, self.job, self.choice = rank, job, choice
        self.ids = list(job.prompt.ids)
        self.prefix = Prefix(list(self.ids))
        for place in job.prompt.placeholders:  # Negative, so that no token equals it.
            self.prefix.keys[place.start : place.end] = [~int.from_bytes(place.item.key)] * place.item.length
        if job.prompt.salt:  # Every prefix starts here.
            self.prefix.keys[0] = ~int.from_bytes(job.prompt.salt + str(self.prefix.keys[0]).encode())
        self.status = Status.WAITING
        self.table = BlockTable({})
        """Its blocks, while it is running."""
        self.computed = 0
        """How many positions its blocks hold."""
        self.breakpoints = {*job.prompt.breakpoints, len(self.ids)}
        """Lengths from which another sequence is likely to go on."""
        self.follows: tuple[Sequence, int] | None = None
        """While it waits: a running sequence that is computing its beginning, and that beginning's length."""
        self.draft: list[int] = []
        """The proposer's guess of what follows `ids`."""
        self.hidden: Floats | None = None
        """The hidden state from which its latest token was drawn, if its latest row drew one."""

    def __lt__(self, other: "Sequence") -> bool:
        return self._rank < other._rank

    @property
    def running(self) -> bool:
        return self.status in (Status.PREFILLING, Status.DECODING)

    @property
    def pending(self) -> int:
        return len(self.ids) - self.computed

    @property
    def generated(self) -> int:
        return len(self.ids) - len(self.job.prompt.ids)

    @property
    def reusable(self) -> int:
        """The positions before the first whose logits are needed. The cache holds no logits."""
        due = self.job.unscored
        return (due.start if due else len(self.ids)) - 1

    @property
    def behind_leader(self) -> bool:
        if self.follows is None:
            return False
        leader, shared = self.follows
        return leader.status is Status.PREFILLING and leader.computed < shared

    def start(self, table: BlockTable, cached: int) -> None:
        self.table = table
        self.follows = None
        self.advance(cached, [])

    def stop(self, status: Status) -> None:
        """A runner may keep state under a weak reference to the table, so it is let go."""
        self.status = status
        self.table = BlockTable({})
        self.computed = 0

    def advance(self, computed: int, tokens: list[int], hidden: Floats | None = None) -> None:
        self.computed = computed
        self.hidden = hidden
        self.ids += tokens
        self.prefix.keys += tokens
        self.draft = []
        self.status = Status.DECODING if self.pending == 1 else Status.PREFILLING
        self.job.generated += len(tokens)
        if tokens and self.job.first_token is None:
            self.job.first_token = time.monotonic()
            for place in self.job.prompt.placeholders:  # The prompt is computed, so its media leave their budget.
                place.item.discard()

    def row(self, most: int, most_wanted: int = 1) -> Row:
        """Its next `most` positions or fewer. What is left of a bidirectional item is a row to itself, and whole."""
        if self.status is Status.DECODING and self.generated:
            return Row(self.table, self.computed, self.ids[-1:], 1)
        start, end, bidirectional = self.computed, self.computed + min(most, self.pending), False
        if due := self.job.unscored:
            # Only a row's last positions get logits, so it ends where the run of scores does.
            end = min(end, self.reusable + most_wanted, due.stop - (due.stop < len(self.ids)))
        for place in self.job.prompt.placeholders:
            if place.item.bidirectional and place.start < end and start < place.end:
                bidirectional = place.start <= start
                end = place.end if bidirectional else place.start
                break
        embeddings = [
            (place.start, rows) for place, rows in zip(self.job.prompt.placeholders, self.job.features, strict=True)
        ]
        row = Row(self.table, 0, self.ids, len(self.ids) - self.reusable, embeddings, bidirectional).part(start, end)
        return replace(row, targets=self.ids[due.start : end + 1]) if due else row


def as_failure(error: Exception) -> GenerationFailed:
    """What a request's reader is told."""
    if isinstance(error, EngineError):
        kind = type(error) if isinstance(error, GenerationFailed) else GenerationFailed
        log.error("A request failed: %s", error)
        return kind(str(error))
    log.error("A request met an internal error", exc_info=error)
    return GenerationFailed(f"Internal error ({type(error).__name__}). Please report it, with the server's log.")
