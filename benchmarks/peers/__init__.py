"""Other engines' own loops, each in its own process and with no HTTP, tokenizer or sampling to slow it.

A peer's script prints one JSON line when it is ready: {"version": ...}. It then answers each line
{"prompt": P, "reply": R, "streams": S} with {"prefill": ..., "decode": ...}, in tokens a second. It runs S sequences of
P random tokens, then R - 1 steps of one token each. P = 0 goes on with the sequences that it has.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import psutil

from benchmarks.plan import BenchmarkError, Plan


class Peer:
    def __init__(self, process: "subprocess.Popen[str]", log: IO[str]) -> None:
        self._process, self._log = process, log
        self.version: str = self._read()["version"]

    def run(self, prompt: int, reply: int, streams: int = 1) -> dict[str, float]:
        return self.ask({"prompt": prompt, "reply": reply, "streams": streams})

    def ask(self, job: dict[str, Any]) -> dict[str, Any]:
        print(json.dumps(job), file=self._process.stdin, flush=True)
        return self._read()

    def resident_bytes(self) -> int:
        return psutil.Process(self._process.pid).memory_info().rss

    def _read(self) -> dict[str, Any]:
        assert self._process.stdout
        if line := self._process.stdout.readline():
            return dict(json.loads(line))
        self._log.seek(0)
        raise BenchmarkError(f"The peer stopped:\n{self._log.read()[-2000:]}")


@contextlib.contextmanager
def _peer(python: Path | str, script: str, *arguments: object) -> Iterator[Peer]:
    command = [str(part) for part in (python, Path(__file__).with_name(script), *arguments)]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            yield Peer(process, log)
        finally:
            process.kill()


def llama(plan: Plan, streams: int, context: int) -> contextlib.AbstractContextManager[Peer | None]:
    """llama.cpp with room for `streams` sequences of `context` tokens; None if the plan has none."""
    if not (plan.llama_python and plan.gguf):
        return contextlib.nullcontext()
    return _peer(plan.llama_python, "llama_loop.py", plan.gguf, plan.threads, streams, context)


def embedder(plan: Plan, library: str, model: str) -> contextlib.AbstractContextManager[Peer]:
    assert plan.search_python
    return _peer(plan.search_python, "embedding_loop.py", library, model, plan.threads)


def genai(folder: Path, threads: int) -> contextlib.AbstractContextManager[Peer]:
    return _peer(sys.executable, "genai_loop.py", folder, threads)
