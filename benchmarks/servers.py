"""The servers that a run starts, each in a process of its own on loopback."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import httpx
import psutil

from benchmarks.client import Client
from benchmarks.plan import BenchmarkError, Plan, Skipped
from tests.support.server import launch

REQUEST_SECONDS = 1800


@dataclass(frozen=True)
class Started:
    client: Client
    process: psutil.Process
    seconds: float
    """From the start of the process to the first answer of /health."""

    def private_bytes(self) -> int:
        """Memory that no file backs. Mapped weights are left out, since the system can drop and share them."""
        if psutil.LINUX:
            memory = self.process.memory_info()
            return int(memory.rss - memory.shared)
        return int(self.process.memory_full_info().uss)


def engine_config(plan: Plan, changes: Mapping[str, Any] | None = None) -> dict[str, Any]:
    # Speculation is off unless a section asks for it: a model that repeats itself would flatter it.
    return {**plan.config, "threads": plan.threads, "draft_tokens": 0, **(changes or {})}


@contextlib.contextmanager
def start(plan: Plan, config: Mapping[str, Any] | None = None, **variables: object) -> Iterator[Started]:
    """Serve the plan's model without its encoders. `config` and `variables` change that."""
    if plan.url:
        raise Skipped("It starts servers of its own, so it does not run with --url.")
    usual = {
        "GEMMA_MODEL": plan.model,
        "GEMMA_PRECISION": plan.precision,
        "GEMMA_CACHE_DIR": plan.cache_dir,
        "GEMMA_ENABLE_VISION": False,
        "GEMMA_ENABLE_AUDIO": False,
    }
    if plan.python:
        usual["PYTHONPATH"] = ""  # Otherwise that Python would import this checkout.
        usual["UVICORN_TIMEOUT_KEEP_ALIVE"] = REQUEST_SECONDS  # An older one drops idle connections as clients do.
    with launch(engine_config(plan, config), plan.python or sys.executable, **(usual | variables)) as server:
        began = time.perf_counter()
        server.http.timeout = REQUEST_SECONDS
        while not _answers(server.http):
            if server.process.poll() is not None:
                raise BenchmarkError(f"The server did not start:\n{server.log[-2000:]}")
            time.sleep(0.05)
        yield Started(Client(server.http), psutil.Process(server.process.pid), time.perf_counter() - began)


@contextlib.contextmanager
def connect(plan: Plan, **variables: object) -> Iterator[Client]:
    """The server at --url, or else a new one."""
    if plan.url:
        headers = {"X-API-Key": key} if (key := os.environ.get("GEMMA_API_KEY")) else {}
        with httpx.Client(base_url=plan.url, headers=headers, timeout=REQUEST_SECONDS, trust_env=False) as http:
            yield Client(http)
    else:
        with start(plan, None, **variables) as server:
            yield server.client


def describe(client: Client) -> str:
    health = client.health()
    decoder = health["components"]["decoder"]
    where = f"{decoder['precision']} on the {decoder['device'].upper()}, {health['kernels']} kernels"
    return f"{health['model']}, {health['decoder']} decoder, {where}"


def _answers(http: httpx.Client) -> bool:
    try:
        http.get("/health")
    except httpx.TransportError:
        return False
    return True
