"""Many requests of every kind to the pocket model, whose answers are known, with a tenth of them abandoned midway."""

import contextlib
import http.client
import itertools
import multiprocessing
import random
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection

import httpx
import numpy as np
from websockets import WebSocketException

from benchmarks.client import Client
from benchmarks.figures import Figure
from benchmarks.plan import POCKET_MODEL, BenchmarkError, Plan
from benchmarks.sections.soak_requests import EMBEDDING_MODEL, KINDS, WrongAnswer
from benchmarks.servers import describe, start
from engine import EngineConfig

_CLIENTS = 16
_STRETCHES = 10
_WARM_UP_STRETCHES = 2
_POLL_SECONDS = 0.05


def soak(plan: Plan) -> Iterator[Figure | str]:
    """30,000 mixed requests to the pocket model: no wrong answer, no failure, flat memory and a prompt /health."""
    plan = replace(plan, model=POCKET_MODEL, precision="auto")
    # The prefix cache is small enough to fill during the warm-up, and to evict from then on.
    config = {"prefix_cache_mb": 8, "draft_tokens": EngineConfig().draft_tokens, "precision": {"embedding": "fp32"}}
    variables = {"GEMMA_ENABLE_VISION": True, "GEMMA_ENABLE_AUDIO": True, "GEMMA_EMBEDDING_MODEL": EMBEDDING_MODEL}
    total, outcomes, memory = plan.sizes.soak_requests, Counter[str](), []
    with start(plan, config, **variables) as server, ThreadPoolExecutor(_CLIENTS) as pool:
        yield f"{describe(server.client)}, {_CLIENTS} clients."
        with _health_times(server.client.http.base_url) as waits:
            began = time.perf_counter()
            for stretch in range(_STRETCHES):
                numbers = range(total * stretch // _STRETCHES, total * (stretch + 1) // _STRETCHES)
                outcomes.update(pool.map(partial(_request, server.client), numbers))
                memory.append(server.private_bytes())
            seconds = time.perf_counter() - began
        time.sleep(0.5)  # The last clients to hang up are noticed a step or two later.
        health, children = server.client.health(), server.process.children()

    faults = {outcome: count for outcome, count in outcomes.items() if outcome not in ("right", "abandoned")}
    yield from (f"{count} x {outcome}" for outcome, count in itertools.islice(faults.items(), 5))
    wrong = sum(count for outcome, count in faults.items() if outcome.startswith("Wrong"))
    settled = memory[_WARM_UP_STRETCHES - 1]
    yield Figure("Right answers", "", [outcomes["right"]])
    yield Figure("Abandoned midway", "", [outcomes["abandoned"]])
    yield Figure("Wrong answers", "", [wrong], at_most=0)
    yield Figure("Failed requests", "", [sum(faults.values()) - wrong], at_most=0)
    left = health["running"] + health["waiting"] + len(children)
    yield Figure("Requests and child processes left over", "", [left], at_most=0)
    yield Figure("Rate", "requests/s", [total / seconds])
    yield Figure("Private memory after the warm-up", "MB", [settled / 1e6])
    yield Figure("Its greatest growth", "%", [100 * (max(memory[_WARM_UP_STRETCHES:]) / settled - 1)], at_most=5)
    yield Figure("/health, the 99th percentile", "ms", [1000 * float(np.percentile(waits, 99))])
    yield Figure("/health, the slowest", "ms", [1000 * max(waits)], at_most=250)


def _request(client: Client, number: int) -> str:
    chance, leave = random.Random(number), number % 10 == 9
    (kind,) = chance.choices(list(KINDS), [share for _, share in KINDS.values()])
    try:
        KINDS[kind][0](client, chance, leave)
    except WrongAnswer as error:
        return f"Wrong answer to {kind}: {error}"
    except (BenchmarkError, httpx.HTTPError, WebSocketException, OSError) as error:
        return f"Failed {kind}: {error!r}"
    return "abandoned" if leave else "right"


@contextlib.contextmanager
def _health_times(url: httpx.URL) -> Iterator[list[float]]:
    """The list is filled on leaving. A process of its own polls, so that it does not wait for the clients' GIL."""
    context, waits = multiprocessing.get_context("spawn"), list[float]()
    ours, theirs = context.Pipe()
    context.Process(target=_poll_health, args=(url.netloc.decode(), theirs), daemon=True).start()
    theirs.close()
    ours.recv()
    yield waits
    ours.send("stop")
    waits += ours.recv()


def _poll_health(address: str, pipe: Connection) -> None:
    connection, waits = http.client.HTTPConnection(address), []
    pipe.send("ready")
    while not pipe.poll(_POLL_SECONDS):
        began = time.perf_counter()
        connection.request("GET", "/health")
        connection.getresponse().read()
        waits.append(time.perf_counter() - began)
    pipe.send(waits)
