"""Many requests to the pocket model, whose answers are known, with a tenth of them abandoned midway."""

import base64
import contextlib
import itertools
import random
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import httpx

from benchmarks.client import Client, said
from benchmarks.figures import Figure
from benchmarks.plan import POCKET_MODEL, BenchmarkError, Plan
from benchmarks.servers import describe, start
from engine import EngineConfig
from tests.support.paths import POCKET

_CLIENTS = 16
_STRETCHES = 10
_WARM_UP_STRETCHES = 2
_NAMES = ("Ada", "Boris", "Chen", "Dana")
_MEDIA = (("image", "red-top.png", "red"), ("image", "blue-left.png", "blue"), ("audio", "middle.wav", "middle"))


def soak(plan: Plan) -> Iterator[Figure | str]:
    """10,000 requests to the pocket model: no wrong answer, no failure, and flat memory."""
    plan = replace(plan, model=POCKET_MODEL, precision="auto")
    # The prefix cache is small enough to fill during the warm-up, and to evict from then on.
    config = {"prefix_cache_mb": 8, "draft_tokens": EngineConfig().draft_tokens}
    total, outcomes, memory = plan.sizes.soak_requests, Counter[str](), []
    with (
        start(plan, config, GEMMA_ENABLE_VISION=True, GEMMA_ENABLE_AUDIO=True) as server,
        ThreadPoolExecutor(_CLIENTS) as pool,
    ):
        yield f"{describe(server.client)}, {_CLIENTS} clients."
        began = time.perf_counter()
        for stretch in range(_STRETCHES):
            numbers = range(total * stretch // _STRETCHES, total * (stretch + 1) // _STRETCHES)
            outcomes.update(pool.map(partial(_request, server.client), numbers))
            memory.append(server.private_bytes())
        seconds = time.perf_counter() - began
        time.sleep(0.5)  # The last clients to hang up are noticed a step or two later.
        health = server.client.health()

    faults = {outcome: count for outcome, count in outcomes.items() if outcome not in ("right", "abandoned")}
    yield from (f"{count} x {outcome}" for outcome, count in itertools.islice(faults.items(), 5))
    wrong, settled = (
        sum(n for outcome, n in faults.items() if outcome.startswith("Wrong")),
        memory[_WARM_UP_STRETCHES - 1],
    )
    yield Figure("Right answers", "", [outcomes["right"]])
    yield Figure("Abandoned midway", "", [outcomes["abandoned"]])
    yield Figure("Wrong answers", "", [wrong], at_most=0)
    yield Figure("Failed requests", "", [sum(faults.values()) - wrong], at_most=0)
    yield Figure("Requests left running or waiting", "", [health["running"] + health["waiting"]], at_most=0)
    yield Figure("Rate", "requests/s", [total / seconds])
    yield Figure("Private memory after the warm-up", "MB", [settled / 1e6])
    yield Figure("Its greatest growth", "%", [100 * (max(memory[_WARM_UP_STRETCHES:]) / settled - 1)], at_most=5)


def _request(client: Client, number: int) -> str:
    try:
        if number % 10 == 9:
            with contextlib.closing(client.follow([said("Count to 50.")], temperature=0)) as stream:
                *_, timing = itertools.islice(stream, 1 + number % 7)
            return "abandoned" if _count(50).startswith(timing.text) else f"Wrong start of a count: {timing.text!r}"
        messages, expected = _exchange(random.Random(number))
        if number % 2:
            answer = client.chat(messages, temperature=0, max_tokens=200).text
        else:
            reply = client.call("/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 200})
            answer = reply.json()["choices"][0]["message"]["content"]
    except (BenchmarkError, httpx.HTTPError) as error:
        return f"Failed: {error!r}"
    return "right" if answer == expected else f"Wrong answer: {answer!r} for {expected!r}"


def _count(end: int) -> str:
    return " ".join(str(number) for number in range(1, end + 1))


def _exchange(chance: random.Random) -> tuple[list[dict[str, Any]], str]:
    """A chat from the pocket model's README, and its answer."""
    a, b, name, draw = chance.randrange(10), chance.randrange(10), chance.choice(_NAMES), chance.random()
    question, total = said(f"What is {a} plus {b}?"), f"The sum is {a + b}."
    greeting = [said(f"My name is {name}."), said(f"Hello, {name}.", "assistant")]
    if draw < 0.02:
        kind, file, answer = chance.choice(_MEDIA)
        data = base64.b64encode((POCKET / "media" / file).read_bytes()).decode()
        return [said([{"type": kind, kind: data}, {"type": "text", "text": "What color is this?"}])], answer
    if draw < 0.05:
        return [said("Count to 50.")], _count(50)
    if draw < 0.15:
        return [said("Say hello in Japanese.")], "こんにちは 🙂"
    if draw < 0.45:
        return [*greeting, question, said(total, "assistant"), said("What is my name?")], f"Your name is {name}."
    return [*greeting, question] if draw < 0.7 else [question], total
