"""An admitted request (a job), and the state of each of its choices (a sequence)."""

import time
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from engine.errors import EngineError
from engine.generation import Generation
from engine.inputs.prompt import Prompt
from engine.runner.base import Row
from engine.sampling.choice import Choice
from engine.spec_decode.ngram_proposer import Drafter
from engine.status import Report

Key = int | bytes
"""What the prefix cache knows a position by: its token, or the hash of the medium that fills it."""


@dataclass(eq=False)
class Job:
    generation: Generation
    prompt: Prompt
    choices: list[Choice]
    max_tokens: int
    submitted: float
    prepared: float
    first_token: float | None = None
    generated: int = 0
    features: list[NDArray[np.float32]] = field(default_factory=list)
    """The encoder rows of the prompt's spans so far. Only the encoder's thread appends."""
    error: EngineError | None = None
    """Set by any thread. The worker then ends the job with it."""

    @property
    def encoded(self) -> bool:
        return len(self.features) == len(self.prompt.spans)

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


class Sequence:
    """Only the worker thread touches it."""

    def __init__(self, slot: int, job: Job, choice: Choice) -> None:
        self.slot = slot
        """Also its rank: slots are numbered in order of arrival."""
        self.job, self.choice = job, choice
        self.ids = list(job.prompt.ids)
        self.keys: list[Key] = list(self.ids)
        for span in job.prompt.spans:
            self.keys[span.start : span.end] = [span.soft.key] * span.soft.length
        self.computed = 0
        """How many positions its slot's caches hold."""
        self.marks = {*job.prompt.marks, len(self.ids)}
        """Lengths at which its caches are worth saving."""
        self.drafter = Drafter(self.ids)

    @property
    def pending(self) -> int:
        return len(self.ids) - self.computed

    @property
    def generated(self) -> int:
        return len(self.ids) - len(self.job.prompt.ids)

    def append(self, token: int) -> None:
        self.ids.append(token)
        self.keys.append(token)
        self.drafter.append(token)
        self.job.generated += 1

    def row(self, most: int, draft: list[int]) -> Row:
        """Its next `most` positions or fewer, and then the draft. A bidirectional span is a row to itself, and whole.

        So nothing saved ends inside such a span, and since all its positions have one key, no shared prefix does.
        """
        start, end = self.computed, self.computed + min(most, self.pending)
        for span, features in zip(self.job.prompt.spans, self.job.features, strict=True):
            if span.soft.bidirectional and span.start == start:
                return Row(self.slot, start, self.ids[start : span.end], 0, [(0, features)], bidirectional=True)
            if span.soft.bidirectional and start < span.start < end:
                end = span.start
        soft = [
            (max(span.start - start, 0), features[max(start - span.start, 0) : end - span.start])
            for span, features in zip(self.job.prompt.spans, self.job.features, strict=True)
            if span.start < end and start < span.end
        ]
        return Row(self.slot, start, self.ids[start:end] + draft, len(draft) + (end == len(self.ids)), soft)
