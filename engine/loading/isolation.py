"""Runs a probe in a child process, because a fault in our C ends a process, and one on a GPU poisons it."""

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from engine.errors import EngineError, GenerationFailed, OutOfMemory, StartupError
from engine.loading.probes import Rows
from engine.runtime.devices.base import Device
from engine.runtime.devices.cpu import CPU
from engine.runtime.session import Executable

_SECONDS = 900  # Far more than any honest trial takes.
_KILLED, _NO_ROOM = -9, 74
_INTERRUPTED = (-2, -15, 0xC000013A)  # SIGINT, SIGTERM, and Ctrl+C on Windows.


class Inconclusive(GenerationFailed):
    """The probe's end says nothing about the candidate."""


def try_out(probe: Callable[[], Rows], executable: Executable) -> Rows:
    """Raises GenerationFailed. Weights that no disk would take cannot be handed to a child either."""
    graph, device = executable.graph, executable.target.device
    try:
        apart = device != CPU or (graph.kernels and not graph.held)
        result = run_apart(probe, device) if apart else probe()
    except (StartupError, OSError) as error:
        raise Inconclusive(str(error)) from error
    if not np.isfinite(result).all():
        raise GenerationFailed("its results are not finite")
    return result


def run_apart(probe: Callable[[], Rows], device: Device, seconds: float = _SECONDS) -> Rows:
    with tempfile.TemporaryDirectory() as name:
        task, answer = Path(name, "task"), Path(name, "answer")
        task.write_bytes(pickle.dumps((probe, device)))
        # Not multiprocessing, which would import and so run the caller's own script again.
        program = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve(*sys.argv[1:])"
        try:
            child = subprocess.run([sys.executable, "-c", program, task, answer], capture_output=True, timeout=seconds)
        except subprocess.TimeoutExpired as error:
            raise Inconclusive(f"its trial took over {seconds} s") from error
        if answer.exists():
            result: Rows | EngineError = pickle.loads(answer.read_bytes())
            if isinstance(result, EngineError):
                raise result
            return result
    if child.returncode == _KILLED:
        raise OutOfMemory("its trial was killed, most likely for lack of memory")
    if child.returncode == _NO_ROOM:
        raise Inconclusive(f"its trial could not write to {tempfile.gettempdir()}")
    if child.returncode in _INTERRUPTED:
        raise Inconclusive("its trial was interrupted")
    last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    raise GenerationFailed(f"its trial crashed with status {child.returncode}: {last_line}")


def serve(task: str, answer: str) -> None:
    """The child's side. The answer's file appears whole or not at all."""
    probe, device = pickle.loads(Path(task).read_bytes())
    device.detect()  # It loads the libraries.
    try:
        result = probe()
    except EngineError as error:
        result = error
    written = Path(answer).with_suffix(".new")
    try:
        written.write_bytes(pickle.dumps(result))
    except OSError:
        sys.exit(_NO_ROOM)
    written.replace(answer)
