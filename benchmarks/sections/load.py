"""Requests that arrive as they do in use: at random, or all at once."""

import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from benchmarks.client import Client, Messages, Timing
from benchmarks.figures import Figure, interleave, scaled
from benchmarks.plan import Plan, Sizes
from benchmarks.servers import connect, describe

_BURST, _BURST_PROMPT = 8, 20


def mixed(plan: Plan) -> Iterator[Figure | str]:
    """Prompts of varied length that arrive at random: throughput, time to first token, and the gaps between tokens."""
    with connect(plan) as client:
        pace = mixed_pace(client, plan.sizes)
        lengths = _mixed_lengths(plan.sizes)
        yield f"{describe(client)}."
        yield f"{len(lengths)} prompts of {min(lengths)} to {max(lengths)} tokens, {pace:.2g} s apart on average."
        yield from mixed_load(client, plan.sizes, pace)


def mixed_pace(client: Client, sizes: Sizes) -> float:
    """The seconds that an average request takes alone. At that pace, only batching keeps the queue short."""
    return client.cold(client.prompt(int(_mixed_lengths(sizes).mean())), sizes.reply).seconds


def _mixed_lengths(sizes: Sizes) -> NDArray[np.int64]:
    return np.geomspace(sizes.short_prompt // 2, 2 * sizes.prompt, sizes.mixed_requests).astype(np.int64)


def mixed_load(client: Client, sizes: Sizes, pace: float) -> Iterator[Figure]:
    """Every call has the same lengths and times of arrival."""
    count, random = sizes.mixed_requests, np.random.default_rng(0)
    lengths = random.permutation(_mixed_lengths(sizes))
    replies = random.integers(sizes.reply // 2, 3 * sizes.reply // 2, count)
    prompts = [client.prompt(int(length)) for length in lengths]
    with ThreadPoolExecutor(count) as pool:

        def send(messages: Messages, reply: int, delay: float) -> Timing:
            time.sleep(delay)
            return client.cold(messages, reply)

        timings = list(pool.map(send, prompts, replies.tolist(), np.sort(random.uniform(0, pace * count, count))))
    seconds = max(timing.marks[-1][0] for timing in timings) - min(timing.sent for timing in timings)
    yield Figure("Prompt tokens", "tokens/s", [float(lengths.sum() / seconds)])
    yield Figure("Generated tokens", "tokens/s", [float(replies.sum() / seconds)])
    gaps = [(b - a) / (n - m) for timing in timings for (a, m), (b, n) in itertools.pairwise(timing.marks)]
    for name, values in (("First token", [timing.first_token for timing in timings]), ("Gap between tokens", gaps)):
        for title, percent in (("median", 50), ("95th percentile", 95), ("longest", 100)):
            yield Figure(f"{name}: {title}", "ms", [1e3 * float(np.percentile(values, percent))])


def burst(plan: Plan) -> Iterator[Figure | str]:
    """The passes over the weights that eight short prompts take when they arrive together."""
    with connect(plan) as client, ThreadPoolExecutor(_BURST) as pool:
        yield f"{describe(client)}."

        def trial() -> dict[str, float]:
            prompts, runs = [client.prompt(_BURST_PROMPT) for _ in range(_BURST)], "gemma_component_runs_total/decoder"
            before, timings = client.metrics()[runs], list(pool.map(client.cold, prompts, [1] * _BURST))
            return {"passes": client.metrics()[runs] - before, "last": max(timing.first_token for timing in timings)}

        found = interleave({"ours": trial}, plan.sizes.rounds)["ours"]
    yield Figure(f"Passes for {_BURST} prompts of {_BURST_PROMPT} tokens", "", found["passes"], at_most=2)
    yield Figure("The last first token", "ms", scaled(found["last"], 1e3))
