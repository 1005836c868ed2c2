"""How the decoder scales: measured up to this machine's threads, and projected beyond them."""

import contextlib
import ctypes
import heapq
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.figures import Figure, interleave, ratios
from benchmarks.plan import Plan, Skipped
from benchmarks.sections.kernels import load_text_model
from benchmarks.sections.speed import prefill_and_decode
from benchmarks.servers import start
from engine.core.batch import Batch, Row
from engine.core.runner import Runner
from engine.kv_cache.manager import KVCacheManager

_PROJECTED = 8, 16
_MOST_IDLE = 10  # Percent, for a chunk of 64 tokens deep in a context on 16 threads.
_LOG_SIZE = 1 << 20


@dataclass(frozen=True)
class Trace:
    """One step on one thread, in seconds."""

    serial: float
    sections: list[list[float]]
    """The tasks of each parallel section."""

    def seconds(self, threads: int) -> float:
        """If each task goes to the first free thread, and neither memory nor waking a thread takes time."""
        total = self.serial
        for tasks in self.sections:
            free = [0.0] * threads
            for task in tasks:
                heapq.heapreplace(free, free[0] + task)
            total += max(free)
        return total

    def serial_share(self, threads: int) -> float:
        """The part of that time that perfectly divided work would not take."""
        return 1 - self.seconds(1) / threads / self.seconds(threads)


def quickest(traces: Sequence[Trace]) -> Trace:
    """Each part's least time, since one task that was interrupted would hold up its whole section."""
    sections = zip(*(each.sections for each in traces), strict=True)
    return Trace(min(each.serial for each in traces), [np.min(tasks, axis=0).tolist() for tasks in sections])


def scaling(plan: Plan) -> Iterator[Figure | str]:
    """Prefill and decode from 1 thread to all, and a projection to 8 and 16 where the machine has fewer."""
    yield from _measured(plan)
    if plan.threads < max(_PROJECTED):
        yield from _projected(plan)


def _measured(plan: Plan) -> Iterator[Figure]:
    counts = sorted({plan.threads, *(2**n for n in range(plan.threads.bit_length()))})
    with contextlib.ExitStack() as stack:
        servers = {str(count): stack.enter_context(start(plan, {"text": "cpu", "threads": count})) for count in counts}
        trials = {count: partial(prefill_and_decode, server.client, plan.sizes) for count, server in servers.items()}
        found = interleave(trials, plan.sizes.slow_rounds)
    for key, title in (("prefill", f"Prefill, {plan.sizes.prompt} tokens"), ("decode", "Decode")):
        yield Figure(f"{title}: 1 thread", "tokens/s", found["1"][key])
        for count in counts[1:]:
            yield Figure(f"{title}: {count} threads / 1", "x", ratios(found[str(count)][key], found["1"][key]))


def _projected(plan: Plan) -> Iterator[Figure | str]:
    model = load_text_model(plan)
    with contextlib.closing(model):
        if not (kernels := model.sessions["decoder"].kernels):
            raise Skipped("The projection needs the decoder on our CPU kernels.")
        yield (
            "The projections come from each task's time on one thread. They leave out memory bandwidth and the cost of "
            "waking a thread, so they are upper bounds. The context before each step is empty cache."
        )
        deep = min(4 * plan.sizes.long_context, model.info.context - 64)
        for tokens, context in ((1, plan.sizes.short_prompt), (13, deep), (64, deep), (256, 0)):
            step = _step(model.runner, min(tokens, model.runner.cache.limits.chunk), context)
            step()
            traces: dict[int, list[Trace]] = {threads: [] for threads in (1, *_PROJECTED)}
            for _ in range(plan.sizes.rounds):
                for threads, found in traces.items():
                    found.append(trace(kernels.library, step, threads))
            best = {threads: quickest(found) for threads, found in traces.items()}
            name = f"Projected, {tokens} tokens after {context}"
            for threads in _PROJECTED:
                speedup = best[1].seconds(1) / best[threads].seconds(threads)
                yield Figure(f"{name}: {threads} threads / 1", "x", [speedup])
            most = max(_PROJECTED)
            target = _MOST_IDLE if tokens == 64 else None
            yield Figure(f"{name}: serial share on {most}", "%", [100 * best[most].serial_share(most)], at_most=target)


def _step(runner: Runner, tokens: int, context: int) -> Callable[[], object]:
    manager, chunk = KVCacheManager(runner.cache), runner.cache.limits.chunk
    table = manager.empty_table()
    for at in range(0, context, chunk):
        manager.extend(table, at, min(at + chunk, context))
    manager.extend(table, context, context + tokens)
    return partial(runner.execute, Batch([Row(table, context, range(tokens), 1)]))


def trace(library: Path, step: Callable[[], object], threads: int) -> Trace:
    """The kernels divide their work as for so many threads, and time their own tasks: see `section_log` in ort.c."""
    log = np.full(_LOG_SIZE, 0.0)
    fields = (ctypes.c_size_t * 3).in_dll(ctypes.CDLL(str(library)), "section_log")
    fields[:] = [log.ctypes.data, log.ctypes.data + log.nbytes, threads]
    try:
        began = time.perf_counter()
        step()
        seconds = time.perf_counter() - began
    finally:
        fields[:] = [0, 0, 0]
    sections, at = [], 0
    while count := int(log[at]):
        sections.append(log[at + 1 : at + 1 + count].tolist())
        at += 1 + count
    return Trace(seconds - sum(map(sum, sections)), sections)
