"""Times a decoder or another component. These functions run in a child process."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from engine.arrays import Feed, Floats
from engine.core.batch import Row
from engine.diagnostics.dummy_weights import TOKENS
from engine.kv_cache.config import CacheLimits
from engine.loading.probes import PoolingProbe
from engine.pooling.runner import PoolingRunner
from engine.request import Sampling
from engine.runner.decoder import Decoder
from engine.runner.dummy_run import DummyRun
from engine.runtime.session import Executable
from engine.sampling.sampler import Sampler
from engine.sampling.scores import Scores

_STEPS = 64
_LEAST_STEPS = 4
"""The first compiles shaders, and the second may be captured."""
_PROMPTS_SECONDS = 15
_STEPS_SECONDS = 3


def decoder_rates(decoder: Decoder, embedder: Executable, threads: int, prompt: int, streams: Sequence[int]) -> Floats:
    """Tokens a second: of prefill, and of decode for each number of streams whose prompts were computed in time.

    They include the host's share of a step: the lookup, the inputs, and sampling as Gemma does by default.
    """
    count = max(2, *streams)
    limits = CacheLimits(2**62, prompt + _STEPS * len(streams), prompt, count)
    runner = decoder.runner({"decoder": decoder.open(threads), "embed_tokens": embedder.open(threads)}, limits)
    runner.capture()
    dummy_run, sampler = DummyRun(runner), Sampler(Sampling(temperature=1, top_k=64, top_p=0.95), [], 0, 0)
    ends = {dummy_run.table(): 0 for _ in range(count)}

    def step(tokens: int, some: slice) -> None:
        rows = [Row(table, ends[table], [n % TOKENS for n in range(tokens)], 1) for table in list(ends)[some]]
        ends.update((row.table, row.end) for row in rows)
        for result in dummy_run.step(rows):
            Scores(result.at(0), decoder.vocab_size).draw(sampler)

    prompts = _seconds((partial(step, prompt, slice(n, n + 1)) for n in range(count)), 2, _PROMPTS_SECONDS)
    rates = [prompt / np.median(prompts[1:])]
    for at_once in (each for each in streams if each <= len(prompts)):
        steps = _seconds([partial(step, 1, slice(at_once))] * _STEPS, _LEAST_STEPS, _STEPS_SECONDS)
        rates.append(at_once / np.median(steps[2:]))
    return np.array(rates, np.float32)


def encoder_seconds(encoder: Executable, threads: int, feeds: Sequence[Feed]) -> Floats:
    session = encoder.open(threads)
    return _once_warm(lambda: [session.run(feed) for feed in feeds])


def pooling_seconds(model: Executable, threads: int, probe: PoolingProbe) -> Floats:
    return _once_warm(partial(PoolingRunner(model.open(threads), probe.pooler).run, probe.inputs))


def _once_warm(run: Callable[[], object]) -> Floats:
    return np.array([min(_seconds([run] * 5, 2, 1)[1:])], np.float32)


def _seconds(runs: Iterable[Callable[[], object]], least: int, enough_seconds: float) -> list[float]:
    """What each took. It stops early once there are `least` of them and they have taken long enough."""
    seconds: list[float] = []
    for run in runs:
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
        if len(seconds) >= least and sum(seconds) > enough_seconds:
            break
    return seconds
