"""The decoder's probe: a story, in steps of every shape."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from engine.arrays import Floats
from engine.config import Component
from engine.core.batch import Row
from engine.errors import GenerationFailed
from engine.kv_cache.config import CacheLimits
from engine.loading import attention_probe
from engine.loading.probes import Probe, attention_alone
from engine.models.chat_family import ChatFamily
from engine.request import Chat
from engine.runner.decoder import Decoder
from engine.runner.dummy_run import DummyRun
from engine.runtime.devices.cpu import CPU
from engine.runtime.session import Executable, Session
from engine.text.tokenizer import Tokenizer

# Ordinary prose, as the model's own reply: where a model is unsure, honest rounding moves its logits a long way.
_STORY = (
    "The ferry left the harbour at seven, as it did every morning, with forty passengers and a crate of hens on board. "
    "The sea was calm and the captain, who had made the crossing for thirty years, let the new mate take the wheel. "
    "Halfway over, a fog came down so thick that nobody could see the bow. The mate slowed the engine and sounded the "
    "horn twice a minute, as the rules require. A bell answered from somewhere to the left, and the captain said that "
    "it was the buoy off the north reef, which meant that the tide had carried them half a mile from their course. "
    "They turned south, and reached the island only twelve minutes late. "
)
_CHUNK = 128
_SHORT_PROMPTS = (19, 41)
_DRAFT = 3
_STEPS_ALONE = 3


@dataclass(frozen=True)
class DecoderProbe(Probe[Decoder]):
    """Its results are logits, [positions, vocabulary]."""

    ids: list[int]
    embedder: Executable
    bidirectional: bool
    """Whether the model has such rows."""

    @classmethod
    def of(cls, family: ChatFamily, tokenizer: Tokenizer, embedder: Executable) -> "DecoderProbe":
        # Long enough for the sliding layers to give blocks back, and for faults that spare short prompts.
        length = max(320, (family.text.sliding_window or 0) + _CHUNK)
        pieces = family.chat_format(tokenizer).render(Chat("Tell me a story."))
        start = (tokenizer.encode(p) if isinstance(p, str) else [p] for p in pieces if isinstance(p, str | int))
        ids = itertools.chain(*start, itertools.cycle(tokenizer.encode(_STORY)))
        return cls(list(itertools.islice(ids, length)), embedder, family.longest_item > 0)

    def run(self, executable: Decoder, threads: int) -> Floats:
        return self._run(executable, threads, self._steps(), _CHUNK)

    def run_reference(self, executable: Decoder, threads: int) -> Floats:
        """In one step, since exact kernels unpack all the weights in each."""
        return self._run(executable, threads, [list(itertools.chain(*self._steps()))], len(self.ids))

    def judge_alone(self, results: Floats) -> None:
        """The story must be likelier than random tokens are."""
        places = [at for step in self._steps() for _, tokens, wanted in step for at in tokens[len(tokens) - wanted :]]
        losses = [
            np.logaddexp.reduce(logits) - logits[self.ids[at + 1]]
            for at, logits in zip(places, results, strict=True)
            if at + 1 < len(self.ids)
        ]
        if (loss := float(np.mean(losses))) >= math.log(results.shape[1]):
            raise GenerationFailed(f"it predicts a test text no better than chance, with a loss of {loss:.3g}")

    def try_operators(self, executable: Decoder, threads: int) -> list[str]:
        """A GPU's attention, in the same steps but with random numbers for embeddings."""
        spec, target = executable.attention_spec(), executable.target
        if spec is None or target.device == CPU:
            return []
        ids = np.random.default_rng(0).integers(attention_probe.ROWS, size=len(self.ids)).tolist()
        probe = replace(self, ids=ids, embedder=attention_probe.embedder(spec.kinds))
        alone = attention_probe.decoder(spec.kinds, target, spec.backend.dtype)
        wanted = [(at, tokens) for step in self._steps() for _, tokens, n in step for at in tokens[len(tokens) - n :]]
        seen = [tokens.stop if self._is_picture(tokens) else at + 1 for at, tokens in wanted]
        expected = attention_probe.expected(spec.kinds, ids, [at for at, _ in wanted], seen)
        limit = attention_probe.LIMITS[spec.backend.dtype]
        return [attention_alone(partial(probe.run, alone, threads), alone, expected, limit)]

    def _is_picture(self, tokens: range) -> bool:
        return self.bidirectional and tokens == range(_CHUNK, 2 * _CHUNK)

    def _steps(self) -> list[list[tuple[int, range, int]]]:
        """Steps of every shape. A row is a sequence's number, its positions, and how many of their logits are wanted.

        A long prompt comes in chunks, and two short ones beside its last. Then all three decode twice, first with a
        draft among them. Then the long one and a short one each decode alone, which replays the captured graphs for
        both lengths of context with changing inputs.
        """
        ends = [0, 0, 0]

        def row(sequence: int, count: int, wanted: int) -> tuple[int, range, int]:
            ends[sequence] += count
            return sequence, range(ends[sequence] - count, ends[sequence]), min(wanted, count)

        chunks, rest = divmod(len(self.ids) - _DRAFT - _STEPS_ALONE - 2, _CHUNK)
        return [
            *([row(0, _CHUNK, 3 if chunk else 0)] for chunk in range(chunks)),
            [row(sequence, count, 3) for sequence, count in enumerate((rest + 1, *_SHORT_PROMPTS))],
            [row(0, _DRAFT, _DRAFT), row(1, 1, 1), row(2, 1, 1)],
            [row(sequence, 1, 1) for sequence in range(3)],
            *([row(sequence, 1, 1)] for sequence in (0, 1) for _ in range(_STEPS_ALONE)),
        ]

    def _run(self, decoder: Decoder, threads: int, steps: list[list[tuple[int, range, int]]], chunk: int) -> Floats:
        sessions: dict[Component, Session] = {
            "embed_tokens": self.embedder.open(threads),
            "decoder": decoder.open(threads),
        }
        runner = decoder.runner(sessions, CacheLimits(2**62, len(self.ids), chunk, running=3))
        runner.capture()
        dummy_run = DummyRun(runner)
        tables = [dummy_run.table() for _ in range(3)]

        def row(sequence: int, tokens: range, wanted: int) -> Row:
            picture = self._is_picture(tokens)
            return Row(tables[sequence], tokens.start, self.ids[tokens.start : tokens.stop], wanted, (), picture)

        return np.concatenate([dummy_run.run(list(itertools.starmap(row, step))) for step in steps])
