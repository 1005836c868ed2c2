"""Runs a probe in a child process, because a fault in our C ends a process, and one on a GPU poisons it."""

import contextlib
import os
import pickle
import sys
from collections.abc import Callable

import numpy as np

from engine import child_process
from engine.arrays import Floats
from engine.errors import EngineError, GenerationFailed, OutOfMemory, StartupError
from engine.runtime.devices.base import Device
from engine.runtime.devices.cpu import CPU
from engine.runtime.session import Executable

_SECONDS = 900  # Far more than any honest trial takes.
_KILLED = -9
_INTERRUPTED = (-2, -15, 0xC000013A)  # SIGINT, SIGTERM, and Ctrl+C on Windows.


class Inconclusive(GenerationFailed):
    """The probe's end says nothing about the candidate."""


class TimedOut(Inconclusive):
    """The probe was ended for taking too long."""


def try_out(probe: Callable[[], Floats], executable: Executable) -> Floats:
    """Raises GenerationFailed. Weights that no disk would take cannot be handed to a child either."""
    graph, device = executable.graph, executable.target.device
    try:
        apart = device != CPU or (graph.kernels and not graph.held)
        result = run_apart(probe, device) if apart else probe()
    except (StartupError, OSError) as error:
        raise Inconclusive(str(error)) from error
    if not np.isfinite(result).all():
        raise GenerationFailed("its results contain NaN or infinity")
    return result


def run_apart(probe: Callable[[], Floats], device: Device, seconds: float = _SECONDS) -> Floats:
    status, output, last_error = child_process.run(__file__, data=pickle.dumps((probe, device)), seconds=seconds)
    with contextlib.suppress(pickle.UnpicklingError, EOFError):  # A whole answer counts, even if the exit crashes.
        result: Floats | EngineError = pickle.loads(output)
        if isinstance(result, EngineError):
            raise result
        return result
    if status is None:
        raise TimedOut(f"its test run took over {seconds} s")
    if status == _KILLED:
        raise OutOfMemory("its test run was killed, most likely for lack of memory")
    if status in _INTERRUPTED:
        raise Inconclusive("its test run was interrupted")
    raise GenerationFailed(f"its test run crashed with status {status}: {last_error}")


def _serve() -> None:
    """The child's side. Whatever a library prints goes to stderr, so that stdout holds only the answer."""
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)
        probe, device = pickle.load(sys.stdin.buffer)
        device.load_libraries()
        try:
            result = probe()
        except EngineError as error:
            result = error
        pickle.dump(result, answer)


if __name__ == "__main__":
    _serve()
