"""A script that compiles the grammar on its stdin. It imports nothing of ours, which keeps its start short."""

import sys
import threading

from llguidance import LLMatcher, LLTokenizer

_STACK_BYTES = 2 * 2**20  # Less than the server's own threads have.


def _compile(grammar: str) -> None:
    if not LLMatcher.validate_grammar(grammar):
        LLMatcher(LLTokenizer("byte"), grammar, log_level=0).compute_bitmask()


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile, args=[sys.stdin.buffer.read().decode()]).start()
