"""Runs a script in a process of its own, for work that may crash, hang or take too much memory.

multiprocessing would import, and so run, the caller's own script again.
"""

import contextlib
import math
import os
import runpy
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, NamedTuple

import psutil

_POLL_SECONDS = 0.05


class Exit(NamedTuple):
    status: int | None
    """None if it took too long."""
    output: bytes
    last_error: str
    """The last line of its stderr."""


def run(
    script: Path | str,
    arguments: Sequence[object] = (),
    data: bytes = b"",
    *,
    seconds: float,
    silent_seconds: float = math.inf,
    memory: int | None = None,
    check: Callable[[], None] = lambda: None,
) -> Exit:
    """`data` is its stdin, and `silent_seconds` the longest wait for a line of output. `check` may raise to end it."""
    command = [sys.executable, "-P", __file__, str(os.getpid()), str(script), *map(str, arguments)]
    # NumPy's idle threads would count as memory.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    pipe, lines = subprocess.PIPE, list[bytes]()
    with (
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment) as child,
        ThreadPoolExecutor(3, "engine-child") as pipes,
    ):
        try:
            assert child.stdin and child.stdout and child.stderr
            _limit_memory(child.pid, memory)
            pipes.submit(_write, child.stdin, data)
            pipes.submit(lines.extend, child.stdout)
            errors = pipes.submit(child.stderr.read)
            status = _wait(child, lines, seconds, silent_seconds, check)
        finally:
            child.kill()
    return Exit(status, b"".join(lines), errors.result().decode(errors="replace").strip().rpartition("\n")[2])


def _write(stdin: IO[bytes], data: bytes) -> None:
    with contextlib.suppress(OSError), stdin:  # The child may end without reading it.
        stdin.write(data)


def _limit_memory(pid: int, memory: int | None) -> None:
    if memory and sys.platform == "linux":
        with contextlib.suppress(psutil.Error, ValueError, OSError):  # It has ended, or a lower limit is set.
            psutil.Process(pid).rlimit(psutil.RLIMIT_DATA, (memory, memory))


def _wait(
    child: subprocess.Popen[bytes], lines: list[bytes], seconds: float, silent_seconds: float, check: Callable[[], None]
) -> int | None:
    started = last_line = time.monotonic()
    count = 0
    while True:
        check()
        with contextlib.suppress(subprocess.TimeoutExpired):
            return child.wait(_POLL_SECONDS)
        now = time.monotonic()
        if len(lines) > count:
            count, last_line = len(lines), now
        if now - started > seconds or now - last_line > silent_seconds:
            return None


def _exit_after(parent: int) -> None:
    """A server that is killed cannot end its children."""
    with contextlib.suppress(psutil.NoSuchProcess):
        psutil.Process(parent).wait()
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_after, args=[int(sys.argv[1])], daemon=True).start()
    del sys.argv[:2]
    runpy.run_path(sys.argv[0], run_name="__main__")
