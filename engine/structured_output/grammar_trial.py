"""Tries a large grammar in a child process first.

llguidance recurses once for each link in a chain of rules or references, so a long chain overflows the stack and
takes its process along. Some grammars also compile for minutes, and a thread cannot be stopped.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from engine import child_process
from engine.media.lease import Lease

SAFE_LENGTH = 1024
"""A grammar of this many characters can do neither."""
SECONDS = 10
_MAX_STEPS = 500_000
_SCRIPT = Path(__file__).with_name("compile_script.py")


class TooComplex(ValueError):
    pass


class Budget:
    """Bounds our own analysis of a schema or grammar, which may take far more steps than it has characters."""

    def __init__(self) -> None:
        self._steps = _MAX_STEPS

    def spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise TooComplex(f"its parts combine in more than {_MAX_STEPS:,} ways. Simplify it.")


@contextlib.contextmanager
def tried(grammar: str) -> Iterator[None]:
    """Compile it inside the block, which is entered if that is safe, whether or not the grammar is valid."""
    if len(grammar) <= SAFE_LENGTH:
        yield
        return
    lease = Lease.current()
    with lease.turn("grammar"):
        status = child_process.run(_SCRIPT, data=grammar.encode(), seconds=SECONDS, check=lease.check).status
        if status is None:
            raise TooComplex(f"it is too large to compile in {SECONDS} s. Simplify it.")
        if status:
            raise TooComplex("its rules or references nest too deeply to compile. Flatten it.")
        yield
