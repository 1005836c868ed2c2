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
from engine.spec_decode.ngram_proposer import NgramProposer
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
    """The encoder rows of the prompt's placeholders so far. Only the encoder's thread appends."""
    error: EngineError | None = None
    """Set by any thread. The core then ends the job with it."""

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


class Sequence:
    """Only the core's thread touches it."""

    def __init__(self, slot: int, job: Job, choice: Choice) -> None:
        self.slot = slot
        """Also its rank: slots are numbered in order of arrival."""
        self.job, self.choice = job, choice
        self.ids = list(job.prompt.ids)
        self.keys: list[Key] = list(self.ids)
        for placeholder in job.prompt.placeholders:
            self.keys[placeholder.start : placeholder.end] = [placeholder.item.key] * placeholder.item.length
        self.computed = 0
        """How many positions its slot's caches hold."""
        self.marks = {*job.prompt.marks, len(self.ids)}
        """Lengths at which its caches are worth saving."""
        self.proposer = NgramProposer(self.ids)

    @property
    def pending(self) -> int:
        return len(self.ids) - self.computed

    @property
    def generated(self) -> int:
        return len(self.ids) - len(self.job.prompt.ids)

    def append(self, token: int) -> None:
        self.ids.append(token)
        self.keys.append(token)
        self.proposer.append(token)
        self.job.generated += 1

    def row(self, most: int, draft: list[int]) -> Row:
        """Its next `most` positions or fewer, and then the draft. A bidirectional item is a row to itself, and whole.

        So nothing saved ends inside such an item, and since all its positions have one key, no shared prefix does.
        """
        start, end = self.computed, self.computed + min(most, self.pending)
        for placeholder, features in zip(self.job.prompt.placeholders, self.job.features, strict=True):
            if placeholder.item.bidirectional and placeholder.start == start:
                return Row(self.slot, start, self.ids[start : placeholder.end], 0, [(0, features)], bidirectional=True)
            if placeholder.item.bidirectional and start < placeholder.start < end:
                end = placeholder.start
        runs = [
            (max(placeholder.start - start, 0), features[max(start - placeholder.start, 0) : end - placeholder.start])
            for placeholder, features in zip(self.job.prompt.placeholders, self.job.features, strict=True)
            if placeholder.start < end and start < placeholder.end
        ]
        return Row(self.slot, start, self.ids[start:end] + draft, len(draft) + (end == len(self.ids)), runs)
