"""Gathers the inputs of all requests into short runs, on a thread of its own."""

import contextlib
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError

import numpy as np

from engine.arrays import Floats
from engine.core.sequence import as_failure
from engine.errors import STOPPING, DeviceLost, Overloaded
from engine.pooling.runner import PoolingRunner
from engine.pooling.tokenizer import Input

_SHORTEST = 0.75
"""In a padded run, each input is at least this share of the longest one's length."""
NO_CAPTURE = threading.Lock()
"""Held for a run on a GPU and for a capture of graphs, which admits no other user of the GPU."""


class _Job:
    def __init__(self, inputs: Sequence[Input]) -> None:
        self.inputs = inputs
        self.left = sorted((len(input), index) for index, input in enumerate(inputs))
        """The length and index of each that no run has taken yet."""
        self.rows: dict[int, Floats] = {}
        self.future: Future[Floats] = Future()

    def take(self, shortest: float, longest: int) -> tuple[int, int] | None:
        """The longest that is left within these lengths."""
        at = bisect_right(self.left, (longest, len(self.inputs))) - 1
        return self.left.pop(at) if at >= 0 and self.left[at][0] >= shortest else None

    def end(self, error: Exception | None = None) -> None:
        with contextlib.suppress(InvalidStateError):  # It was cancelled meanwhile.
            if error:
                self.future.set_exception(error)
            else:
                self.future.set_result(np.array([self.rows[index] for index in range(len(self.inputs))]))


_Run = dict[_Job, list[int]]


class Batcher:
    """Requests take turns to lead a run, so a query waits for a run of each bulk job and never for its end."""

    def __init__(
        self, runner: PoolingRunner, run_tokens: int, on_lost: Callable[[DeviceLost], None], on_gpu: bool = False
    ) -> None:
        self._on_gpu = on_gpu
        self._runner, self._run_tokens, self._on_lost = runner, run_tokens, on_lost
        self._jobs: deque[_Job] = deque()
        self._changed, self._closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._loop, name="engine-pooling", daemon=True)
        self._thread.start()

    def submit(self, inputs: Sequence[Input]) -> Future[Floats]:
        """A row for each of at least one input. Cancelling the future drops those that are left."""
        job = _Job(inputs)
        with self._changed:
            if self._closed:
                raise Overloaded(STOPPING)
            self._jobs.append(job)
            self._changed.notify()
        return job.future

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()
        for job in self._jobs:
            job.end(Overloaded(STOPPING))

    def _loop(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._closed)
                if self._closed:
                    return
                run = self._plan()
            if run:
                with NO_CAPTURE if self._on_gpu else contextlib.nullcontext():
                    self._execute(run)
            with self._changed:
                self._jobs.rotate(-1)  # Only now, so that whoever came meanwhile is ahead of the leader.
                self._jobs = deque(job for job in self._jobs if not job.future.done())

    def _plan(self) -> _Run:
        """The leader's longest input, and as many of anyone's that suit it as `run_tokens` has room for."""
        run, pads = _Run(), self._runner.pads
        jobs = [job for job in self._jobs if not job.future.done()]
        width = jobs[0].left[-1][0] if jobs else 0
        room = max(self._run_tokens, width)
        padded = width if pads else 0
        for job in jobs:
            while room >= padded and (taken := job.take(_SHORTEST * padded, width if pads else room)):
                length, index = taken
                run.setdefault(job, []).append(index)
                room -= width if pads else length
        return run

    def _execute(self, run: _Run) -> None:
        """If a run fails, each request's share is tried alone, so that only those at fault end."""
        try:
            rows = iter(self._runner.run([job.inputs[index] for job, indices in run.items() for index in indices]))
        except Exception as error:
            if isinstance(error, DeviceLost):
                self._on_lost(error)
            for job, indices in run.items():
                if len(run) > 1:
                    self._execute({job: indices})
                else:
                    job.end(as_failure(error))
            return
        for job, indices in run.items():
            job.rows |= zip(indices, rows, strict=False)
            if not job.left:
                job.end()
