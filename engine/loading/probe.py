"""One fixed exercise for a decoder, and a measure of how far two decoders' logits lie apart."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.errors import GenerationFailed
from engine.inputs.tokenizer import Tokenizer
from engine.loading.candidate import Built
from engine.runner.base import Logits, Row
from engine.runtime.graph import Graph
from engine.runtime.session import Session

# Ordinary prose: on random ids a real model is so unsure that honest rounding moves its logits a long way.
_TEXT = (
    "The ferry left the harbour at seven, as it did every morning, with forty passengers and a crate of hens on board. "
    "The sea was calm and the captain, who had made the crossing for thirty years, let the new mate take the wheel. "
    "Halfway over, a fog came down so thick that nobody could see the bow. The mate slowed the engine and sounded the "
    "horn twice a minute, as the rules require. A bell answered from somewhere to the left, and the captain said that "
    "it was the buoy off the north reef, which meant that the tide had carried them half a mile from their course. "
    "They turned south, and reached the island only twelve minutes late. "
)
_CHUNK = 64
_SHORT = (19, 41)
_STEPS = 4
_LOOKUP_ROUNDING = 0.02


@dataclass(frozen=True)
class Probe:
    ids: list[int]
    embedder: Graph
    threads: int

    @classmethod
    def of(cls, tokenizer: Tokenizer, text_config: Mapping[str, Any], embedder: Graph, threads: int) -> "Probe":
        # Long enough for the sliding caches to drop positions, and for faults that spare short prompts.
        length = max(320, (text_config.get("sliding_window") or 0) + 2 * _CHUNK)
        start = [] if tokenizer.bos is None else [tokenizer.bos]
        ids = itertools.chain(start, itertools.cycle(tokenizer.encode(_TEXT)))
        return cls(list(itertools.islice(ids, length)), embedder, threads)

    def run(self, decoder: Built) -> Logits:
        """[positions, vocabulary]: one long and two short prompts in chunks, steps of all three, then one alone."""
        embedder, total = Session("embed_tokens", self.embedder, "cpu", self.threads), len(self.ids)
        runner = decoder.runner(decoder.session(self.threads), embedder, 2**62, 2 * total, _CHUNK, 2 * total)
        lengths, results = [total - _STEPS - 1, *_SHORT], []
        image_at = 2 * _CHUNK if decoder.shape and decoder.shape.block else None  # To try the masked branch too.
        for slot, length in enumerate(lengths):
            runner.reserve(slot, total)
            for start in range(0, length, _CHUNK):
                ids = self.ids[start : min(start + _CHUNK, length)]
                results += runner.run([Row(slot, start, ids, min(2, len(ids)), bidirectional=start == image_at)])
        for step in range(_STEPS):
            results += runner.run([Row(slot, at + step, [self.ids[at + step]], 1) for slot, at in enumerate(lengths)])
        results += runner.run([Row(0, total - 1, self.ids[-1:], 1)])
        for slot in range(len(lengths)):
            runner.release(slot)
        return np.concatenate(results)


def try_embedder(session: Session, graph: Graph, vocab_size: int) -> None:
    """Warm it up, and compare a GPU's rows with the CPU's. Raises GenerationFailed.

    CUDA's lookups have been silently wrong, for some layouts and past 2**31 elements, which Gemma 4's table exceeds.
    """
    feed = {"input_ids": np.linspace(0, vocab_size - 1, 32, dtype=np.int64)[None]}
    found = session.run_all(feed)
    if session.device == "gpu":
        for name, rows in Session(session.name, graph, "cpu").run_all(feed).items():
            if not np.allclose(found[name], rows, _LOOKUP_ROUNDING, _LOOKUP_ROUNDING * np.abs(rows).mean()):
                raise GenerationFailed(
                    f"{session.name} gives other {name} on the GPU than on the CPU. "
                    'Set "embed": "cpu" in engine_config.json.'
                )


def distance(logits: Logits, reference: Logits) -> float:
    """The spread of the errors as a share of the logits' own spread, over all positions. Unrelated logits give 1.4."""
    errors = (logits - reference).std(axis=1) / reference.std(axis=1)
    return float(np.sqrt(np.mean(errors**2)))
