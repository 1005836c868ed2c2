"""Tries a large grammar in a child process first.

llguidance recurses once for each link in a chain of rules or references, so a long chain overflows the stack and
takes its process along. Some grammars also compile for minutes, and a thread cannot be stopped.
"""

import subprocess
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

SAFE_LENGTH = 1024
"""A grammar of this many characters can do neither."""
SECONDS = 10
_MAX_STEPS = 500_000
_STACK_BYTES = 2 * 2**20  # Less than the server's own threads have.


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


def try_out(grammar: str) -> None:
    """Returns if it is safe to compile, valid or not."""
    if len(grammar) <= SAFE_LENGTH:
        return
    command = [sys.executable, "-P", __file__]  # As a script, so that the child imports nothing of ours.
    try:
        child = subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=SECONDS, check=False)
    except subprocess.TimeoutExpired as error:
        raise TooComplex(f"it is too large to compile in {SECONDS} s. Simplify it.") from error
    if child.returncode:
        raise TooComplex("its rules or references nest too deeply to compile. Flatten it.")


def _compile(grammar: str) -> None:
    if not LLMatcher.validate_grammar(grammar):
        LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile, args=[sys.stdin.buffer.read().decode()]).start()
