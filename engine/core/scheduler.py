"""One step: end what is over, start what fits, give each stream a token, and compute a piece of one prompt."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterator

from engine.config import EngineConfig
from engine.core.sequence import Job, Sequence
from engine.core.slots import Slots
from engine.errors import EngineError, GenerationFailed, OutOfMemory
from engine.events import Event
from engine.kv_cache.prefix_cache import PrefixCache
from engine.runner.base import Logits, Row, Runner
from engine.runtime.session import DeviceLost

log = logging.getLogger(__name__)

BACKLOG = 1024
"""Unread events at which a request is paused and gives up its slots."""
_SHARED_CHUNK = 4
"""While streams are running, a prompt gets this fraction of a chunk between their tokens."""
_DEEP = 16384
"""Attention's time and memory grow with the context, so the chunk shrinks for each so many positions before it."""
_OLDEST_TURN = 4
"""The shortest prompt goes first, but for every so many steps, when the oldest does."""


class Scheduler:
    def __init__(self, runner: Runner, config: EngineConfig, on_end: Callable[[Job], None]) -> None:
        """`on_end` is called exactly once for each job, just before its reader can see the end."""
        self._runner, self._config, self._on_end = runner, config, on_end
        self.cache = PrefixCache(runner, int(config.prefix_cache_mb * 1e6))
        self.slots = Slots(runner, self.cache, config.max_running)
        self.jobs: dict[Job, list[Sequence]] = {}
        """Each job's unfinished sequences."""
        self.paused: dict[Job, float] = {}
        self._numbers = itertools.count()
        self.steps = self.drafted = self.accepted = 0

    def add(self, job: Job) -> None:
        self.jobs[job] = [Sequence(next(self._numbers), job, choice) for choice in job.choices]
        for sequence in self.jobs[job]:
            self.slots.queue(sequence)

    def step(self) -> bool:
        """False if there was nothing to run."""
        for job in list(self.jobs):
            self._review(job)
        self._admit()
        if not self.slots.running:
            return False
        self._decode()
        self._prefill()
        self.steps += 1
        return True

    def fail(self, job: Job, error: EngineError) -> None:
        if job in self.jobs:
            for sequence in self.jobs[job]:
                self.slots.leave(sequence, save=False)
            job.error = error
            self._end(job, [], error)

    def _review(self, job: Job) -> None:
        generation, now = job.generation, time.monotonic()
        if job.error:
            self.fail(job, job.error)
        elif generation.cancelled:
            with self._contained([job]):
                for sequence in list(self.jobs[job]):
                    self._retire(sequence, sequence.choice.abort())
        elif job not in self.paused:
            if generation.backlog >= BACKLOG:
                self.paused[job] = now
                with self._contained([job]):
                    for sequence in self.jobs[job]:
                        self.slots.leave(sequence, save=True)
        elif not generation.backlog:
            del self.paused[job]
            for sequence in self.jobs[job]:
                self.slots.queue(sequence)
        elif now - max(self.paused[job], generation.last_read) > self._config.stalled_client_seconds:
            self.fail(job, GenerationFailed("The client stopped reading. Read on, or raise stalled_client_seconds."))

    def _admit(self) -> None:
        for sequence in list(self.slots.waiting):
            job = sequence.job
            if self.slots.full:
                return
            if job not in self.jobs or not job.encoded or self.slots.has_share(job):
                continue
            if self.slots.follows_another(sequence):
                continue
            with self._contained([job]):
                if not self.slots.start(sequence):
                    return  # Later ones do not overtake it, or a long prompt might wait for ever.
                if sequence.choice is job.choices[0] and job.first_token is None:
                    job.generation.cached_tokens = sequence.computed

    def _decode(self) -> None:
        for sequence in list(self.slots.running):
            with self._contained([sequence.job]):
                self.slots.grow(sequence)
        streams = [sequence for sequence in self.slots.running if sequence.pending == 1]
        if len(self.slots.running) == len(streams) == 1:
            self._run(streams, 1, self._draft(streams[0]))
        elif streams:
            for batch in [streams] if self._runner.batches else [[stream] for stream in streams]:
                self._run(batch, 1, [])

    def _prefill(self) -> None:
        if prompts := [sequence for sequence in self.slots.running if sequence.pending > 1]:
            shortest = min(prompts, key=lambda sequence: sequence.pending)
            share = _SHARED_CHUNK if len(prompts) < len(self.slots.running) else 1
            chosen = shortest if self.steps % _OLDEST_TURN else prompts[0]
            share *= 1 + chosen.computed // _DEEP
            self._run([chosen], max(self._runner.chunk // share, 1), [])

    def _draft(self, sequence: Sequence) -> list[int]:
        left = sequence.job.max_tokens - sequence.generated
        draft = sequence.proposer.propose(min(self._config.draft_tokens, self._runner.chunk - 1, left - 1))
        if not draft or self._runner.snapshot_bytes(sequence.slot, sequence.computed) is None:
            return []
        with contextlib.suppress(EngineError):
            if self._runner.reserve(sequence.slot, len(sequence.ids) + len(draft)):
                return draft
        return []

    def _run(self, sequences: list[Sequence], most: int, draft: list[int]) -> None:
        sequences = [sequence for sequence in sequences if sequence.job in self.jobs]
        with self._contained([sequence.job for sequence in sequences]):
            rows = [sequence.row(most, draft) for sequence in sequences]
            for sequence, row, logits in zip(sequences, rows, self._runner.run(rows), strict=True):
                if sequence.job in self.jobs:
                    with self._contained([sequence.job]):
                        self._advance(sequence, row, logits, draft)

    def _advance(self, sequence: Sequence, row: Row, logits: Logits, draft: list[int]) -> None:
        sequence.computed = row.start + len(row.ids) - len(draft)
        passed = [mark for mark in sequence.marks if row.start < mark <= sequence.computed]
        self.drafted += len(draft)
        events: list[Event] = []
        for position, scores in enumerate(logits):
            token, new = sequence.choice.advance(scores)
            events += new
            sequence.append(token)
            if sequence.choice.finished or draft[position : position + 1] != [token]:
                break
            sequence.computed += 1
            self.accepted += 1
        if len(logits):
            sequence.job.first_token = sequence.job.first_token or time.monotonic()
        if not sequence.choice.finished:
            sequence.job.generation.put(events)  # Before the copying, which would delay a first token.
        for mark in sorted(passed, reverse=True):  # The longest first: it often serves for the others.
            self.cache.save(sequence.slot, sequence.keys[:mark])
        if sequence.choice.finished:
            self._retire(sequence, events)

    def _retire(self, sequence: Sequence, events: list[Event]) -> None:
        """`events` are its last."""
        job = sequence.job
        self.slots.leave(sequence, save=True)
        self.jobs[job].remove(sequence)
        if self.jobs[job]:
            job.generation.put(events)
        else:
            self._end(job, events, None)

    def _end(self, job: Job, events: list[Event], error: EngineError | None) -> None:
        del self.jobs[job]
        self.paused.pop(job, None)
        self._on_end(job)
        job.generation.put(events, last=True, error=error)

    @contextlib.contextmanager
    def _contained(self, jobs: list[Job]) -> Iterator[None]:
        """A failure inside ends these jobs and no others."""
        try:
            yield
        except DeviceLost:
            raise  # The core dies of it, so that the health check asks for a restart.
        except Exception as error:
            if isinstance(error, OutOfMemory):
                self.cache.clear()  # Or the next request would fare no better.
            for job in jobs:
                self.fail(job, as_failure(error))


def as_failure(error: Exception) -> GenerationFailed:
    """What a request's reader is told."""
    if isinstance(error, EngineError):
        kind = type(error) if isinstance(error, GenerationFailed) else GenerationFailed
        log.error("A request failed: %s", error)
        return kind(str(error))
    log.error("A request met an internal error", exc_info=error)
    return GenerationFailed(f"Internal error ({type(error).__name__}). Please report it, with the server's log.")
