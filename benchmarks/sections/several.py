"""Several models in one server: waking one, loading one beside another's stream, two at once, and idle memory."""

import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.client import Client, Timing, exactly, joint_rate
from benchmarks.figures import Figure, interleave, ratios, scaled
from benchmarks.plan import BenchmarkError, Plan
from benchmarks.servers import Started, describe, start
from engine.core.engine_core import TRIM_SECONDS

_OTHER = "other"
_STREAMS = 8


def several_models(plan: Plan) -> Iterator[Figure | str]:
    """The plan's model is served twice, as the main one and as a listed one, with its encoders if it has any."""
    model = plan.media_model or plan.model
    config = {"models": {_OTHER: {"model": model, "precision": plan.precision}}, "prefix_cache_mb": 0}
    media = dict.fromkeys(("GEMMA_ENABLE_VISION", "GEMMA_ENABLE_AUDIO"), plan.media_model is not None)
    with start(plan, config, GEMMA_MODEL=model, **media) as server:
        client, rounds = server.client, plan.sizes.rounds
        yield f"{describe(client)}."
        yield from _idle_pages(plan, server)
        pauses = [_longest_pause(plan, client) for _ in range(1 + rounds)]
        yield Figure("A stream's longest pause while another model first loads", "s", pauses[:1], at_most=0.5)
        yield Figure("The same while it wakes", "s", pauses[1:], at_most=0.5)
        yield from _two_at_once(plan, client)
        _unload(client, _OTHER)
        resident, private, wakes = [], [], []
        for _ in range(rounds):
            before = server.process.memory_info().rss
            _unload(client, client.health()["model"])
            resident.append(server.process.memory_info().rss / before)
            private.append(server.private_bytes())
            began = time.perf_counter()
            client.call("/api/generate", {"stream": False})
            wakes.append(time.perf_counter() - began)
    yield Figure("Resident memory, unloaded / loaded", "x", resident)
    yield Figure("Private memory with no model loaded", "MB", scaled(private, 1e-6))
    yield Figure("Waking", "s", wakes, at_most=2)


def _unload(client: Client, name: str) -> None:
    client.call("/api/generate", {"model": name, "keep_alive": 0, "stream": False})


def _idle_pages(plan: Plan, server: Started) -> Iterator[Figure]:
    client = server.client
    with ThreadPoolExecutor(_STREAMS) as pool:
        list(pool.map(client.cold, [client.prompt(plan.sizes.prompt) for _ in range(_STREAMS)], [16] * _STREAMS))
    busy = server.private_bytes()
    time.sleep(TRIM_SECONDS + 1)
    yield Figure(
        f"Memory given back when idle, after {_STREAMS} requests", "MB", [(busy - server.private_bytes()) / 1e6]
    )


def _longest_pause(plan: Plan, client: Client) -> float:
    _unload(client, _OTHER)
    with ThreadPoolExecutor(1) as pool:
        loading = None
        for timing in client.follow(client.prompt(plan.sizes.short_prompt), **exactly(client.context() // 2)):
            loading = loading or pool.submit(client.call, "/api/generate", {"model": _OTHER, "stream": False})
            if loading.done():
                loading.result()
                return max(later - earlier for (earlier, _), (later, _) in itertools.pairwise(timing.marks))
    raise BenchmarkError("The stream ended before the other model was loaded.")


def _two_at_once(plan: Plan, client: Client) -> Iterator[Figure]:
    def stream(name: str) -> Timing:
        return client.chat(client.prompt(plan.sizes.short_prompt), model=name, **exactly(4 * plan.sizes.reply))

    def both() -> dict[str, float]:
        with ThreadPoolExecutor(2) as pool:
            if (rate := joint_rate(list(pool.map(stream, ("main", _OTHER))))) is None:
                raise BenchmarkError("The two models never ran together.")
        return {"rate": rate}

    found = interleave({"one": lambda: {"rate": stream("main").decode_rate}, "two": both}, plan.sizes.slow_rounds)
    shares = ratios(found["two"]["rate"], found["one"]["rate"])
    yield Figure("Decode of two models together / of one", "x", shares, at_least=0.9)
