"""llama.cpp's own server, driven over HTTP as ours is."""

import contextlib
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import httpx

from benchmarks.client import Client, Usage
from benchmarks.plan import BenchmarkError, Plan, Skipped
from benchmarks.servers import REQUEST_SECONDS
from tests.support.server import free_port

_SLOTS = 8
_SLOT_TOKENS = 2048


class LlamaClient(Client):
    def __init__(self, http: httpx.Client) -> None:
        super().__init__(http)
        self.defaults = {"timings_per_token": True}

    def version(self) -> str:
        return f"llama-server {self.call('/props').json()['build_info']}"

    def count(self, messages: list[dict[str, Any]]) -> int:
        text = self.call("/apply-template", {"messages": messages}).json()["prompt"]
        return len(self.call("/tokenize", {"content": text, "add_special": True}).json()["tokens"])

    def usage(self, chunk: Mapping[str, Any]) -> Usage | None:
        if not (timings := chunk.get("timings")):
            return None
        return Usage(timings["prompt_n"] + timings["cache_n"], timings["cache_n"], timings["predicted_n"])


def gguf_file(plan: Plan, model: str, prefix: str = "") -> Path:
    """The conversion of a hub id or a folder, which is named after it."""
    if not (plan.llama_server and plan.gguf_folder):
        raise Skipped("It needs --llama-server and --gguf-folder.")
    path = plan.gguf_folder / f"{prefix}{Path(model).name}.gguf"
    if not path.is_file():
        raise BenchmarkError(f"There is no {path}. docs/development/benchmarks.md shows how to convert {model}.")
    return path


@contextlib.contextmanager
def llama_server(plan: Plan, model: Path, projector: Path | None = None) -> Iterator[LlamaClient]:
    port = free_port()
    settings = {
        "--model": model,
        "--host": "127.0.0.1",
        "--port": port,
        "--threads": plan.threads,
        "--parallel": _SLOTS,
        "--ctx-size": _SLOTS * _SLOT_TOKENS,
        "--cache-ram": 0,  # Saving a slot for later costs time, and no prompt here comes twice.
    }
    if projector:
        settings["--mmproj"] = projector
    command = [str(plan.llama_server), *(str(part) for pair in settings.items() for part in pair)]
    command.append("--kv-unified")  # Its default, which --parallel would switch off.
    # It closes a connection that was idle for a few seconds, and a request could cross its goodbye.
    limits = httpx.Limits(keepalive_expiry=1)
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=REQUEST_SECONDS, limits=limits, trust_env=False
        ) as http,
    ):
        try:
            while not _ready(http):
                if process.poll() is not None:
                    log.seek(0)
                    raise BenchmarkError(f"llama-server did not start:\n{log.read()[-2000:]}")
                time.sleep(0.05)
            yield LlamaClient(http)
        finally:
            process.kill()


def _ready(http: httpx.Client) -> bool:
    """It answers with a 503 while it loads."""
    try:
        return http.get("/health").is_success
    except httpx.TransportError:
        return False
