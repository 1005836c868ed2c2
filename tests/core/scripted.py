"""A runner and a choice with no model behind them. The next token is a function of everything that the slot holds."""

import zlib
from dataclasses import dataclass

import numpy as np

from engine import Delta, Finished, Generation, OutOfMemory, Token
from engine.core.sequence import Job
from engine.inputs.prompt import Prompt
from engine.runtime.memory import Budget

VOCABULARY = 3  # So few that prompts share prefixes and drafts are often right.


def successor(held):
    return zlib.crc32(repr(held).encode()) % VOCABULARY


def lone_reply(ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(successor(ids))
    return ids[len(ids) - count :]


@dataclass
class Saved:
    held: list
    earliest: int

    @property
    def length(self):
        return len(self.held)

    nbytes = length


class ScriptedRunner:
    """A position costs one byte. `fault` names the method that fails next."""

    def __init__(self, budget=10**6, chunk=8, batches=True, sliding=False):
        self.budget, self.context, self.chunk, self.batches = Budget(budget), budget, chunk, batches
        self.sliding, self.fault = sliding, None
        self.held, self.reserved, self.last_start, self.runs = {}, {}, {}, []

    def _maybe_fail(self, method):
        if self.fault == method:
            self.fault = None
            raise OutOfMemory("scripted") if method != "run" else RuntimeError("scripted")

    def reserve(self, slot, length):
        self._maybe_fail("reserve")
        more = max(0, length - self.reserved.get(slot, 0))
        if not self.budget.allows(more):
            return False
        self.budget.used += more
        self.reserved[slot] = self.reserved.get(slot, 0) + more
        self.held.setdefault(slot, [])
        return True

    def release(self, slot):
        self.budget.used -= self.reserved.pop(slot, 0)
        self.held.pop(slot, None)

    def run(self, rows):
        self._maybe_fail("run")
        assert len(rows) <= 1 or (self.batches and all(len(row.ids) == 1 for row in rows))
        self.runs.append(rows)
        results = []
        for row in rows:
            assert row.start <= len(self.held[row.slot]) and 0 < len(row.ids) <= self.chunk
            held = self.held[row.slot] = self.held[row.slot][: row.start] + list(row.ids)
            assert len(held) <= self.reserved[row.slot]
            for offset, features in row.embeddings:
                held[row.start + offset : row.start + offset + len(features)] = features[:, 0].tolist()
            self.last_start[row.slot] = row.start
            tokens = [successor(held[:end]) for end in range(len(held) - row.wanted + 1, len(held) + 1)]
            results.append(np.eye(VOCABULARY)[tokens])
        return results

    def snapshot_bytes(self, slot, length):
        return length

    def snapshot(self, slot, length):
        self._maybe_fail("snapshot")
        assert length <= len(self.held[slot])
        return Saved(self.held[slot][:length], min(length, self.last_start.get(slot, length)) * self.sliding)

    def restore(self, slot, snapshot, length):
        self._maybe_fail("restore")
        assert snapshot.earliest <= length <= snapshot.length
        self.held[slot], self.last_start[slot] = snapshot.held[:length], length


class Greedy:
    def __init__(self, index, count):
        self.index, self.count, self.made, self.finished = index, count, 0, None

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


def job(ids, count, n=1, **prompt):
    generation = Generation("id", len(ids), (), lambda: None)
    return Job(generation, Prompt(list(ids), **prompt), [Greedy(index, count) for index in range(n)], count, 0, 0)


def tokens(job):
    return [[token.id for token in reply.tokens] for reply in job.generation.result()]
