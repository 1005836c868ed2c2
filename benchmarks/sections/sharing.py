"""What requests gain from each other, and what they cost each other."""

import contextlib
import itertools
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.client import Client, exactly, said
from benchmarks.figures import Figure, interleave, ratios, scaled
from benchmarks.plan import BenchmarkError, Plan, Sizes
from benchmarks.servers import connect, describe

_ANSWER_TOKENS = 16
_CALM_STEPS = 16
_CHATS = 16
_STREAM_TOKENS = 3000
_SPARE_CONTEXT = 128


def follow_up(plan: Plan) -> Iterator[Figure | str]:
    """The first token of a long chat's next turn, against the same chat cold."""
    with connect(plan) as client:
        yield f"{describe(client)}."
        length = min(plan.sizes.chat, client.context() - _SPARE_CONTEXT)

        def two_turns() -> dict[str, float]:
            opening = client.prompt(length)
            cold = client.cold(opening, _ANSWER_TOKENS)
            warm = client.chat([*opening, said(cold.text, "assistant"), said("And what comes next?")], max_tokens=1)
            return {"cold": cold.first_token, "warm": warm.first_token, "new": warm.prompt_tokens - warm.cached_tokens}

        found = interleave({"ours": two_turns}, plan.sizes.slow_rounds)["ours"]
    yield Figure(f"First token, {length}-token chat: cold", "ms", scaled(found["cold"], 1e3))
    yield Figure("First token: next turn", "ms", scaled(found["warm"], 1e3))
    yield Figure("Tokens of the next turn that were not cached", "", found["new"])
    yield Figure("First token: cold / next turn", "x", ratios(found["cold"], found["warm"]), at_least=10)


def system_prompt(plan: Plan) -> Iterator[Figure | str]:
    """The KV cache that 16 running chats hold when they share a long system prompt, against what one holds."""
    with connect(plan) as client:
        yield f"{describe(client)}."
        length = min(plan.sizes.chat, client.context() - 4 * _SPARE_CONTEXT)
        system, held = said(client.prompt(length)[0]["content"], "system"), []
        with contextlib.ExitStack() as streams:
            for chat in range(_CHATS):
                stream = client.follow([system, said(f"{chat} is my number.")], **exactly(3 * _SPARE_CONTEXT))
                next(streams.enter_context(contextlib.closing(stream)))
                metrics = client.metrics()
                held.append(metrics["gemma_cache_bytes"] - metrics["gemma_prefix_cache_bytes"])
            if metrics["gemma_requests_running"] < _CHATS:
                raise BenchmarkError(f"{_CHATS} chats never ran together. Is max_running lower than that?")
    yield Figure(f"KV cache of one chat behind {length} tokens", "MB", [held[0] / 1e6])
    yield Figure(f"KV cache of {_CHATS}, with their replies so far", "MB", [held[-1] / 1e6])


def pause(plan: Plan) -> Iterator[Figure | str]:
    """The longest wait of a running stream while a long prompt is admitted."""
    with connect(plan) as client:
        yield f"{describe(client)}."
        length = min(plan.sizes.intruder, client.context() - 2)
        found = interleave({"ours": lambda: _intrude(client, plan.sizes, length)}, plan.sizes.slow_rounds)["ours"]
    yield Figure("Ordinary step", "ms", scaled(found["step"], 1e3))
    yield Figure(f"First token of the {length}-token prompt", "s", found["admitted"])
    yield Figure("Longest pause", "ms", scaled(found["pause"], 1e3))
    yield Figure("Longest pause, in ordinary steps", "", ratios(found["pause"], found["step"]), at_most=15)


def _intrude(client: Client, sizes: Sizes, length: int) -> dict[str, float]:
    intruder, reply = client.prompt(length), min(_STREAM_TOKENS, client.context() - _SPARE_CONTEXT)
    # With log-probabilities, a token that has no text still gets a chunk, and is not taken for a pause.
    stream = client.follow(client.prompt(sizes.short_prompt), logprobs=True, **exactly(reply))
    with contextlib.closing(stream), ThreadPoolExecutor(1) as pool:
        *_, timing = itertools.islice(stream, _CALM_STEPS + 1)
        admission = pool.submit(client.cold, intruder, 1)
        if not any(admission.done() for _ in stream):
            raise BenchmarkError("The stream ended before the long prompt was admitted.")
        next(stream)  # A pause that began before the prompt's first token ends here at the latest.
    gaps = [later - earlier for (earlier, _), (later, _) in itertools.pairwise(timing.marks)]
    calm, disturbed = gaps[:_CALM_STEPS], gaps[_CALM_STEPS:]
    return {"step": statistics.median(calm), "pause": max(disturbed), "admitted": admission.result().first_token}
