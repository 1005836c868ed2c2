"""Runs a document's reader in a process of its own, since a bad file can crash it or keep it busy for hours."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import psutil

from engine.errors import InvalidRequest
from engine.media.faults import damaged
from engine.media.lease import Lease

SECONDS = 60
STEP_SECONDS = 20
"""Between one record and the next."""
_MEMORY = 2 << 30
_POLL_SECONDS = 0.05

Record = dict[str, Any]


def run(
    script: Path, arguments: Sequence[object], data: bytes, lease: Lease
) -> tuple[list[Record], InvalidRequest | None]:
    """The records that the script printed, one to a line, and what cut it short, if anything did."""
    command = [sys.executable, "-P", str(script), *map(str, arguments)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # NumPy's idle threads would count as memory.
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as printed:
        given.write(data)
        given.seek(0)
        with subprocess.Popen(
            command, stdin=given, stdout=printed, stderr=subprocess.DEVNULL, env=environment
        ) as child:
            try:
                _limit_memory(child.pid)
                failure = _wait(child, printed, lease)
            finally:
                child.kill()
        printed.seek(0)
        return [json.loads(line) for line in printed if line.endswith(b"\n")], failure


def _limit_memory(pid: int) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(psutil.Error, ValueError, OSError):  # It has ended, or a lower limit is set.
            psutil.Process(pid).rlimit(psutil.RLIMIT_DATA, (_MEMORY, _MEMORY))


def _wait(child: subprocess.Popen[bytes], printed: IO[bytes], lease: Lease) -> InvalidRequest | None:
    started = progressed = time.monotonic()
    size = 0
    while True:
        lease.check()
        with contextlib.suppress(subprocess.TimeoutExpired):
            return damaged("it cannot be read") if child.wait(_POLL_SECONDS) else None
        now = time.monotonic()
        if (latest := os.fstat(printed.fileno()).st_size) > size:
            size, progressed = latest, now
        if now - started > SECONDS or now - progressed > STEP_SECONDS:
            return InvalidRequest(
                f"it could not be read in {SECONDS} s, or a page of it in {STEP_SECONDS} s. Send fewer pages, or "
                "export it again."
            )
