"""Start-up time, and whether the first request pays for anything that start-up left undone."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from benchmarks import peers
from benchmarks.baseline import baseline_plan
from benchmarks.figures import Figure, Trial, interleave, ratios, scaled
from benchmarks.plan import BenchmarkError, Plan
from benchmarks.sections.speed import memory
from benchmarks.servers import describe, engine_config, start
from tests.support.paths import ROOT

_REQUESTS = 10
_STREAMS = 8
_REPLY_TOKENS = 8


def start_up(plan: Plan) -> Iterator[Figure | str]:
    """A first start, a warm start against a bare load of its sessions, and the first request against the tenth."""
    with tempfile.TemporaryDirectory() as empty:
        plan = replace(plan, cache_dir=Path(empty))
        with start(plan) as first:
            yield f"{describe(first.client)}."
            yield Figure("First start, with the decoder check", "s", [first.seconds])
            # Made here, because making a prompt calls the server, and would warm the one that is being timed.
            prompts = [first.client.prompt(plan.sizes.short_prompt) for _ in range(_REQUESTS)]
            with ThreadPoolExecutor(_STREAMS) as pool:
                long = [first.client.prompt(plan.sizes.prompt) for _ in range(_STREAMS)]
                list(pool.map(first.client.cold, long, [_REPLY_TOKENS] * _STREAMS))
            yield from memory(f"after that and {_STREAMS} requests at once", first, 1)

        def warm() -> dict[str, float]:
            with start(plan) as server:
                idle = server.private_bytes()
                seconds = [server.client.cold(prompt, _REPLY_TOKENS).seconds for prompt in prompts]
            return {"start": server.seconds, "memory": idle, "first": seconds[0], "tenth": seconds[-1]}

        def baseline() -> dict[str, float]:
            with start(baseline_plan(plan)) as server:
                return {"start": server.seconds}

        def llama() -> dict[str, float]:
            began = time.perf_counter()
            with peers.llama(plan, 1, plan.sizes.long_context):
                return {"start": time.perf_counter() - began}

        trials: dict[str, Trial] = {"warm": warm, "bare": lambda: {"start": _bare_load(plan)}}
        if plan.baseline_python:
            seconds = baseline()["start"]
            yield Figure("First start: baseline", "s", [seconds])
            yield Figure("First start: ours / baseline", "x", [first.seconds / seconds])
            trials["baseline"] = baseline
        if plan.llama_python:
            trials["llama"] = llama
        found = interleave(trials, plan.sizes.slow_rounds)
    ours, bare = found["warm"], found["bare"]["start"]
    yield Figure("Warm start", "s", ours["start"])
    if "baseline" in found:
        yield Figure("Warm start: baseline", "s", found["baseline"]["start"])
        yield Figure("Warm start: ours / baseline", "x", ratios(ours["start"], found["baseline"]["start"]))
    yield Figure("Bare load of the same sessions", "s", bare)
    if "llama" in found:
        yield Figure("llama.cpp's load, with no server or warm-up", "s", found["llama"]["start"])
    yield Figure("Private memory after the start", "GB", scaled(ours["memory"], 1e-9))
    yield Figure("First request", "ms", scaled(ours["first"], 1e3))
    yield Figure("Tenth request", "ms", scaled(ours["tenth"], 1e3))
    yield Figure("First request / tenth", "x", ratios(ours["first"], ours["tenth"]), at_most=1.2)


def _bare_load(plan: Plan) -> float:
    options = {
        "model": plan.model,
        "precision": plan.precision,
        "vision": False,
        "audio": False,
        "cache_dir": str(plan.cache_dir),
        "config": engine_config(plan),
        "launched": time.time(),
    }
    command = [sys.executable, "-m", "benchmarks.bare_load", json.dumps(options)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BenchmarkError(f"The bare load failed:\n{done.stderr[-2000:]}")
    return float(done.stdout.splitlines()[-1])
