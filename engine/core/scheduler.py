"""Plans each step, and takes in its outcome. It knows no model: only sequences, blocks and a budget of tokens."""

import itertools
import operator
import time
from bisect import insort
from collections.abc import Iterable

from engine.config import EngineConfig
from engine.core.batch import Batch, Row, Sampled
from engine.core.outbox import Output
from engine.core.prompt_scores import PromptScores
from engine.core.runner import Runner
from engine.core.sequence import Job, Sequence, Status, as_failure
from engine.errors import EngineError, GenerationFailed
from engine.events import Event
from engine.kv_cache.block_pool import shared_length
from engine.kv_cache.manager import BlockTable, KVCacheManager
from engine.spec_decode.proposer import Proposer, Stream

BACKLOG = 1024
"""Unread events at which a request is paused and gives up its blocks."""
_SHARED_CHUNK = 4
"""While streams are running, long prompts get this fraction of the budget between their tokens."""
_DEEP = 16384
"""Attention's time grows with the context, so beside others a prompt's share shrinks for each so many positions."""
_OLDEST_TURN = 4
"""The shortest prompt goes first, but for every so many steps, when the oldest does."""
_WORTH_SHARING = 16
"""Fewer tokens than this are quicker to compute again than to wait for."""
_SCORED = 64
"""The most positions of prompts that a step scores. Each has a row of logits: 1 MB, with Gemma's vocabulary."""
_BEFORE_BREAKPOINT = 64
"""A prompt that parts from another this near to a breakpoint still finds the sliding layers' window."""


class Scheduler:
    def __init__(self, runner: Runner, proposer: Proposer, config: EngineConfig) -> None:
        self._config = config
        self._proposer = proposer
        self._chunk = runner.cache.limits.chunk
        self._capabilities = runner.capabilities
        self._outputs: list[Output] = []
        self.cache = KVCacheManager(runner.cache)
        self.jobs: dict[Job, list[Sequence]] = {}
        """Each job's unfinished sequences."""
        self.paused_since: dict[Job, float] = {}
        self.waiting: list[Sequence] = []
        self.running: dict[BlockTable, Sequence] = {}
        self._blocked: tuple[Sequence, list[int]] | None = None
        """The waiting sequence that last found no room, and each pool's available blocks at that time."""
        self._ranks = itertools.count()
        self.steps = self.preemptions = self.drafted = self.accepted = 0

    def add(self, job: Job) -> None:
        if (first := job.choices[0].first_scored) is not None:
            job.scores = PromptScores(job.prompt, first, job.choices[0], job.generation.prompt_logprobs)
        self.jobs[job] = [Sequence(next(self._ranks), job, choice) for choice in job.choices]
        self.waiting += self.jobs[job]

    def schedule(self) -> Batch | None:
        """Every stream's next token and draft, and then pieces of prompts. None if there is nothing to run."""
        for job in list(self.jobs):
            self._review(job)
        rows: dict[BlockTable, Row] = {}
        self._place((each.row(1) for each in self._oldest_first() if each.status is Status.DECODING), rows)
        self._admit()
        self._place(self._prompt_rows(set(rows)), rows)
        self._add_drafts(rows)
        if not rows:
            return None
        copies, self.cache.copies = self.cache.copies, []
        return Batch(list(rows.values()), copies)

    def record(self, batch: Batch, seconds: float) -> None:
        """What the runner took. Only steps without prompts tell the proposer what a draft costs."""
        if all(self.running[row.table].status is Status.DECODING for row in batch.rows):
            self._proposer.record(len(batch.rows), sum(len(row.ids) for row in batch.rows), seconds)

    def update(self, batch: Batch, outcomes: Iterable[Sampled | Exception]) -> None:
        self.steps += 1
        for row, outcome in zip(batch.rows, outcomes, strict=True):
            if not (sequence := self.running.get(row.table)):  # Another choice of its request has failed.
                continue
            if isinstance(outcome, Exception):
                self.fail(sequence.job, as_failure(outcome))
            else:
                self._advance(sequence, row, outcome)
        self._propose()

    def take_outputs(self) -> list[Output]:
        """What there is to deliver since the last call. Each job gets exactly one that is its last."""
        outputs, self._outputs = self._outputs, []
        return outputs

    def fail(self, job: Job, error: EngineError) -> None:
        for sequence in self.jobs[job]:
            self._leave(sequence, Status.FINISHED, spoiled=True)
        job.error = error
        self._end(job, [], error)

    def _advance(self, sequence: Sequence, row: Row, sampled: Sampled) -> None:
        accepted = max(len(sampled.tokens) - 1, 0)
        drafted = len(row.draft)
        self.drafted += drafted
        self.accepted += accepted
        sequence.advance(row.end - drafted + accepted, sampled.tokens, sampled.hidden)
        if sequence.job.scores and sampled.scores:
            sequence.job.scores.add(sampled.scores)
        if sequence.choice.finished:
            self._retire(sequence, sampled.events)
            return
        if sampled.events:
            self._outputs.append(Output(sequence.job, sampled.events))
        near = any(row.start < point <= sequence.computed + _BEFORE_BREAKPOINT for point in sequence.breakpoints)
        self.cache.publish(row.table, sequence.prefix, row.start, sequence.computed, everything=near)

    def _propose(self) -> None:
        if not (self._config.draft_tokens and self._capabilities.many_logits):
            return
        sequences = [each for each in self.running.values() if each.status is Status.DECODING and each.generated]
        streams, room = [], self._capabilities.room(len(sequences), self._chunk)
        for each in sequences:
            most = min(self._config.draft_tokens, room, each.job.max_tokens - each.generated - 1)
            streams.append(Stream(each, each.ids, most, each.table.blocks, each.hidden))
        for sequence, draft in zip(sequences, self._proposer.propose(streams), strict=True):
            sequence.draft = draft

    def _review(self, job: Job) -> None:
        generation, now = job.generation, time.monotonic()
        if job.error:
            self.fail(job, job.error)
        elif generation.cancelled:
            try:
                for sequence in list(self.jobs[job]):
                    self._retire(sequence, sequence.choice.abort())
            except Exception as error:
                self.fail(job, as_failure(error))
        elif job not in self.paused_since:
            if generation.backlog >= BACKLOG:
                self.paused_since[job] = now
                for sequence in self.jobs[job]:
                    self._leave(sequence, Status.PAUSED)
        elif not generation.backlog:
            del self.paused_since[job]
            for sequence in self.jobs[job]:
                self._leave(sequence, Status.WAITING)
        elif now - max(self.paused_since[job], generation.last_read) > self._config.stalled_client_seconds:
            self.fail(job, GenerationFailed("The client stopped reading for longer than stalled_client_seconds."))

    def _admit(self) -> None:
        """Matching a long prompt takes milliseconds, so one that must wait is not matched again at every step."""
        most = self._config.max_running
        for sequence in list(self.waiting):
            job = sequence.job
            if len(self.running) >= most:
                return
            # One request's choices take at most half of the places, however long they run.
            if not job.encoded or 2 * sum(other.job is job for other in self.running.values()) >= most:
                continue
            if job.unscored and sequence.choice is not job.choices[0]:  # The first scores the prompt for all.
                continue
            if sequence.behind_leader:
                continue
            if self._still_blocked(sequence):
                return  # Later ones do not overtake it, or a long prompt might wait forever.
            match = self.cache.match(sequence.prefix, sequence.reusable)
            if self._follows_another(sequence, match.length):
                continue
            if not (table := self.cache.open(match, len(sequence.ids))):
                self._blocked = sequence, self.cache.available
                return
            self.waiting.remove(sequence)
            self.running[table] = sequence
            sequence.start(table, match.length)
            if match.shared - match.length >= _WORTH_SHARING:
                sequence.breakpoints.add(match.shared)  # Two prompts part here, so a third may well do so.
            if sequence.choice is job.choices[0] and job.first_token is None:
                job.generation.cached_tokens = match.length

    def _still_blocked(self, sequence: Sequence) -> bool:
        if self._blocked is None or self._blocked[0] is not sequence:
            return False
        return all(map(operator.le, self.cache.available, self._blocked[1]))

    def _follows_another(self, sequence: Sequence, cached: int) -> bool:
        """Whether a running sequence is about to compute this one's beginning. If so, it is asked to publish it."""
        for leader in self.running.values() if self.cache.reuses else ():
            if leader.status is Status.PREFILLING:
                shared = min(shared_length(sequence.prefix.keys, leader.prefix.keys), sequence.reusable)
                promised = leader.job is sequence.job or shared in leader.breakpoints
                if shared > leader.computed and shared - cached >= (1 if promised else _WORTH_SHARING):
                    leader.breakpoints.add(shared)
                    sequence.follows = leader, shared
                    return True
        return False

    def _prompt_rows(self, streams: set[BlockTable]) -> Iterable[Row]:
        """Short prompts share the whole budget. Beside streams, the long ones share only a part of it."""
        prompts = [sequence for sequence in self._oldest_first() if sequence.table not in streams]
        if self.steps % _OLDEST_TURN:
            prompts.sort(key=lambda sequence: sequence.pending)
        budget = max(self._chunk - len(streams), 1)
        share = long_budget = max(self._chunk // _SHARED_CHUNK, 1) if streams else budget
        scores = _SCORED if self._capabilities.many_logits else 1
        for sequence in prompts:
            if not sequence.running or (sequence.job.unscored and scores < 1):
                continue
            long = sequence.pending > share
            allowed = min(budget, long_budget) if long else budget
            if allowed <= 0:
                continue
            cost = 1 if len(self.running) == 1 else 1 + sequence.computed // _DEEP
            row = sequence.row(max(allowed // cost, 1), scores)
            yield row
            if sequence.running:  # It may have had to give way itself.
                scores -= len(row.targets)
                budget -= len(row.ids) * cost
                if long:
                    long_budget -= len(row.ids) * cost

    def _place(self, wanted: Iterable[Row], rows: dict[BlockTable, Row]) -> None:
        """Find blocks for each row. The youngest sequences give way, which may be the row's own."""
        for row in wanted:
            rows[row.table] = row
            while row.table in rows and not self.cache.extend(row.table, row.start, row.end):
                table, youngest = max(self.running.items(), key=lambda pair: pair[1])
                rows.pop(table, None)
                self._leave(youngest, Status.WAITING)
                self.preemptions += 1

    def _add_drafts(self, rows: dict[BlockTable, Row]) -> None:
        """They take only tokens and blocks that are left over."""
        budget = self._capabilities.room(sum(len(row.ids) for row in rows.values()), self._chunk)
        for row in list(rows.values()):
            draft = self.running[row.table].draft[:budget]
            if draft and self.cache.extend(row.table, row.start, row.end + len(draft)):
                rows[row.table] = Row(row.table, row.start, [*row.ids, *draft], 1 + len(draft), row.embeddings)
                budget -= len(draft)

    def _oldest_first(self) -> list[Sequence]:
        return sorted(self.running.values())

    def _leave(self, sequence: Sequence, status: Status, *, spoiled: bool = False) -> None:
        """Take a sequence from wherever it is, and give it a status in which it does not run."""
        if sequence.running:
            table = sequence.table
            if not spoiled and sequence.computed > table.reused:
                self.cache.publish(table, sequence.prefix, 0, sequence.computed, everything=True)
            self.cache.close(table, spoiled=spoiled)
            del self.running[table]
        elif sequence.status is Status.WAITING:
            self.waiting.remove(sequence)
        self._blocked = None
        sequence.stop(status)
        if status is Status.WAITING:
            insort(self.waiting, sequence)

    def _retire(self, sequence: Sequence, events: list[Event]) -> None:
        """`events` are its last."""
        job = sequence.job
        self._leave(sequence, Status.FINISHED)
        self.jobs[job].remove(sequence)
        if self.jobs[job]:
            self._outputs.append(Output(job, events))
        else:
            self._end(job, events, None)

    def _end(self, job: Job, events: list[Event], error: EngineError | None) -> None:
        del self.jobs[job]
        self.paused_since.pop(job, None)
        self._outputs.append(Output(job, events, last=True, error=error))
