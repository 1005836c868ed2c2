"""Requests that arrive as they do in use: at random, or all at once."""

import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.client import Messages, Timing
from benchmarks.figures import Figure, interleave, scaled
from benchmarks.plan import Plan
from benchmarks.servers import connect, describe

_BURST, _BURST_PROMPT = 8, 20


def mixed(plan: Plan) -> Iterator[Figure | str]:
    """Prompts of varied length that arrive at random: throughput, time to first token, and the gaps between tokens."""
    sizes, random = plan.sizes, np.random.default_rng(0)
    count = sizes.mixed_requests
    lengths = random.permutation(np.geomspace(sizes.short_prompt // 2, 2 * sizes.prompt, count).astype(int))
    replies = random.integers(sizes.reply // 2, 3 * sizes.reply // 2, count)
    with connect(plan) as client, ThreadPoolExecutor(count) as pool:
        prompts = [client.prompt(int(length)) for length in lengths]
        # As fast as they could be answered one at a time, so only batching keeps the queue short.
        pace = client.cold(client.prompt(int(lengths.mean())), sizes.reply).seconds
        yield f"{describe(client)}."
        yield f"{count} prompts of {min(lengths)} to {max(lengths)} tokens, {pace:.2g} s apart on average."

        def send(messages: Messages, reply: int, delay: float) -> Timing:
            time.sleep(delay)
            return client.cold(messages, reply)

        timings = list(pool.map(send, prompts, replies.tolist(), np.sort(random.uniform(0, pace * count, count))))
    seconds = max(timing.marks[-1][0] for timing in timings) - min(timing.sent for timing in timings)
    yield Figure("Prompt tokens", "tokens/s", [float(lengths.sum() / seconds)])
    yield Figure("Generated tokens", "tokens/s", [float(replies.sum() / seconds)])
    gaps = [(b - a) / (n - m) for timing in timings for (a, m), (b, n) in itertools.pairwise(timing.marks)]
    for name, values in (("First token", [timing.first_token for timing in timings]), ("Gap between tokens", gaps)):
        for title, percent in (("median", 50), ("95th percentile", 95)):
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
