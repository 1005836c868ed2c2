"""A runner and a choice with no model behind them. The next token is a function of all that the blocks hold."""

import zlib

import numpy as np
import onnx_ir as ir

from engine import Delta, Finished, Generation, Token
from engine.core.runner import RowResult, Runner
from engine.core.sequence import Job
from engine.kv_cache.config import CacheConfig, CacheLimits, CacheTensor
from engine.text.prompt import TokenizedPrompt

VOCABULARY = 3  # So few that prompts share prefixes and drafts are often right.


def successor(held):
    return zlib.crc32(repr(held).encode()) % VOCABULARY


def lone_reply(ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(successor(ids))
    return ids[len(ids) - count :]


class ScriptedRunner(Runner):
    """A position costs one byte in each pool. It reads and writes its blocks as attention would.

    A slot holds its whole sequence up to there, so a stale, misplaced or missing one shows. `faults` is the number
    of runs that fail next, after they have written.
    """

    def __init__(
        self, budget=10**6, chunk=8, windows=(0,), block_size=4, running=16, prefix_bytes=10**6, longest_item=0
    ):
        tensors = [CacheTensor("", (block_size,), ir.DataType.UINT8, window) for window in windows]
        self.cache = CacheConfig.fit(
            tensors, block_size, CacheLimits(budget, 2000, chunk, running, prefix_bytes, longest_item)
        )
        self.slots, self.runs, self.faults = {}, [], 0
        self.seconds = 0
        """A run takes 10, and 1 more for each token."""

    def execute(self, batch):
        size = self.cache.block_size
        for window, source, target in batch.copies:
            for offset in range(size):
                self.slots[window, target, offset] = self.slots.get((window, source, offset))
        self.runs.append(batch.rows)
        self.seconds += 10 + sum(len(row.ids) for row in batch.rows)
        results = [RowResult(self._run(row)) for row in batch.rows]
        if self.faults:
            self.faults -= 1
            raise RuntimeError("scripted")
        return results

    def _slot(self, row, window, position):
        index, offset = divmod(position, self.cache.block_size)
        assert 0 <= row.table.blocks[window][index] < self.cache.blocks[window]
        return window, row.table.blocks[window][index], offset

    def _run(self, row):
        inputs = list(row.ids)
        for offset, features in row.embeddings:
            inputs[offset : offset + len(features)] = features[:, 0].tolist()
        for window in row.table.blocks:
            held = self.slots[self._slot(row, window, row.start - 1)] if row.start else ()
            for position in range(max(0, row.start + 1 - window) if window else 0, row.start):
                assert self.slots[self._slot(row, window, position)] == held[: position + 1]
            for position, value in enumerate(inputs, row.start):
                held = self.slots[self._slot(row, window, position)] = (*held, value)
        return np.eye(VOCABULARY)[[successor(list(held[:end])) for end in range(row.end - row.wanted + 1, row.end + 1)]]


class Greedy:
    def __init__(self, index, count, first_scored=None):
        self.index, self.count, self.made, self.finished = index, count, 0, None
        self.first_scored = first_scored

    def score(self, id, logits):
        """The rank stands for what the model predicted there."""
        return Token(id, b"", rank=None if logits is None else int(logits.argmax()))

    def advance(self, logits):
        assert not self.finished
        token, self.made = int(logits.argmax()), self.made + 1
        events = [Delta(self.index, tokens=(Token(token, b""),))]
        return token, events + (self._finish("length") if self.made == self.count else [])

    def abort(self):
        return self._finish("abort")

    def _finish(self, reason):
        assert not self.finished
        self.finished = Finished(self.index, reason, self.made)
        return [self.finished]


def job(ids, count, n=1, first_scored=None, **prompt):
    generation = Generation("id", len(ids), (), lambda: None)
    choices = [Greedy(index, count, first_scored) for index in range(n)]
    return Job(generation, TokenizedPrompt(list(ids), **prompt), choices, count, 0, 0)


def tokens(job):
    return [[token.id for token in reply.tokens] for reply in job.generation.result()]
