"""The engine's loop: schedule, execute, update. It has a thread of its own. Others reach it through its inbox."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from engine.core.batch import Batch, Row, Sampled
from engine.core.choice import Choice
from engine.core.outbox import Outbox, Output
from engine.core.runner import RowResult, Runner
from engine.core.scheduler import Scheduler
from engine.core.sequence import Job
from engine.errors import STOPPING, DeviceLost, EngineError, GenerationFailed, Overloaded
from engine.events import Event
from engine.runtime import host

log = logging.getLogger(__name__)

_IDLE_SECONDS = 0.25  # How late it may notice that a time limit has passed.
TRIM_SECONDS = 5.0
"""After this long without a request, memory that holds nothing goes back to the system."""
_TRIM_AGAIN_SECONDS = 60.0  # Work that never reaches the core, such as a refused upload, leaves free memory too.
_SHORT_STEP = 32
"""In tokens. Two models' steps this short take turns on the CPU, or their threads would spin against each other."""
_CPU_TURN = threading.Lock()


def step(
    scheduler: Scheduler,
    runner: Runner,
    send: Callable[[list[Output]], None],
    clock: Callable[[], float] = time.perf_counter,
    on_cpu: bool = False,
) -> bool:
    """False if there was nothing to run.

    The last step's events are sent as the decoder starts. Any sooner, their readers would hold up its preparation.
    """

    def flush() -> None:
        send(scheduler.take_outputs())

    if not (batch := scheduler.schedule()):
        flush()
        return False
    short = sum(len(row.ids) for row in batch.rows) <= _SHORT_STEP
    with _CPU_TURN if on_cpu and short else contextlib.nullcontext():
        began = clock()
        results = _execute(runner, Batch(batch.rows, batch.copies, flush))
    flush()
    scheduler.record(batch, clock() - began)
    choices = [scheduler.running[row.table].choice for row in batch.rows]
    scheduler.update(batch, map(_sample, choices, batch.rows, results))
    return True


def _execute(runner: Runner, batch: Batch) -> list[RowResult | Exception]:
    """If the batch fails, each row is tried alone, so that only those at fault end their requests."""
    try:
        return [*runner.execute(batch)]
    except DeviceLost:
        raise  # The core dies of it, so that the health check asks for a restart.
    except Exception as error:
        if len(batch.rows) == 1:
            return [error]
    alone = (_execute(runner, Batch([row]))[0] for row in batch.rows)
    return [each if isinstance(each, Exception) else RowResult(each.all_logits(), hidden=each.hidden) for each in alone]


def _sample(choice: Choice, row: Row, result: RowResult | Exception) -> Sampled | Exception:
    """Each token comes from the model's own logits. A draft only decides how many of them are of use."""
    if isinstance(result, Exception):
        return result
    tokens: list[int] = []
    events: list[Event] = []
    try:
        scores = [choice.score(id, result.at(at)) for at, id in enumerate(row.targets)]
        for at, guess in zip(range(len(scores), row.wanted), [*row.draft, None], strict=False):
            token, new = choice.advance(result.at(at))
            events += new
            if token is not None:
                tokens.append(token)
            if token != guess or choice.finished:
                break
    except Exception as error:
        return error
    if result.hidden is None or not tokens:
        return Sampled(tokens, events, scores)
    return Sampled(tokens, events, scores, result.hidden[len(scores) + len(tokens) - 1])


def trim(scheduler: Scheduler, runner: Runner) -> None:
    free = {window: list(pool.free_runs()) for window, pool in scheduler.cache.pools.items()}
    for tensor, buffer in runner.buffers().items():
        for blocks in free[tensor.window]:
            buffer.discard_rows(range(blocks.start * tensor.shape[0], blocks.stop * tensor.shape[0]))
    host.trim_heap()


class EngineCore:
    def __init__(self, scheduler: Scheduler, runner: Runner, on_end: Callable[[Job], None], on_cpu: bool) -> None:
        """`on_end` is called exactly once for each job, just before its reader can see the end."""
        self._scheduler = scheduler
        self._on_cpu = on_cpu
        self._outbox = Outbox(on_end)
        self._inbox: deque[Job | Callable[[], None]] = deque()
        self._lock, self._woken = threading.Lock(), threading.Event()
        self._refusal: Callable[[], EngineError] | None = None
        self.deadline = float("inf")
        """When it ends, and fails whatever is left."""
        self.crashed = False
        self._trim_at = time.monotonic() + _TRIM_AGAIN_SECONDS
        self._thread = threading.Thread(target=self._run, args=(runner,), name="engine-core", daemon=True)
        self._thread.start()

    def send(self, item: Job | Callable[[], None]) -> None:
        """A job to run, or something to call between steps."""
        with self._lock:
            if self._refusal:
                raise self._refusal()
            self._inbox.append(item)
        self.wake()

    def call(self, work: Callable[[], None]) -> None:
        """Do something on the core's thread, wait for it, and raise what it raises."""
        future: Future[None] = Future()

        def run() -> None:
            try:
                work()
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)

        self.send(run)
        future.result()

    def crash(self, error: Exception) -> None:
        """For a fault that another thread has met, and that only a restart clears."""

        def die() -> None:
            raise error

        with contextlib.suppress(EngineError):  # It has ended already.
            self.send(die)

    def wake(self) -> None:
        if not self._woken.is_set():  # Every reader calls this after every token, and setting takes a lock.
            self._woken.set()

    def stop(self) -> None:
        self.deadline = 0
        self.wake()
        self._thread.join()

    def _run(self, runner: Runner) -> None:
        """Only this thread holds the runner, so the KV cache is freed when it ends."""
        error: Callable[[], EngineError] = partial(Overloaded, STOPPING)
        try:
            while time.monotonic() < self.deadline:
                self._turn(runner)
        except BaseException:
            log.exception("The engine's worker has died")
            self.crashed = True
            error = partial(GenerationFailed, "The engine's worker has died. Restart the server.")
        with self._lock:
            self._refusal = error
        # The runner is not touched again, since it may be what failed.
        outputs = self._scheduler.take_outputs()
        for job in dict.fromkeys([*self._scheduler.jobs, *(item for item in self._inbox if isinstance(item, Job))]):
            job.error = error()
            outputs.append(Output(job, [], last=True, error=job.error))
        self._outbox.send(outputs)
        self._outbox.close()

    def _turn(self, runner: Runner) -> None:
        self._woken.clear()
        if self._inbox or self._scheduler.jobs:
            self._trim_at = time.monotonic() + TRIM_SECONDS
        elif time.monotonic() >= self._trim_at:
            self._trim_at = time.monotonic() + _TRIM_AGAIN_SECONDS
            trim(self._scheduler, runner)
        while self._inbox:
            if isinstance(item := self._inbox[0], Job):
                self._scheduler.add(item)
            else:
                item()
            self._inbox.popleft()
        if not step(self._scheduler, runner, self._outbox.send, on_cpu=self._on_cpu):
            self._woken.wait(_IDLE_SECONDS)
