"""One fixed exercise for a decoder, and a measure of how far two decoders' logits lie apart."""

import itertools
from dataclasses import dataclass

import numpy as np

from engine.core.batch import Row
from engine.errors import GenerationFailed
from engine.inputs.tokenizer import Tokenizer
from engine.kv_cache.config import Limits
from engine.loading.candidate import Built
from engine.models.family import Family
from engine.request import Chat
from engine.runner.base import Logits, Rehearsal
from engine.runner.model_runner import ModelRunner
from engine.runtime.graph import Graph
from engine.runtime.session import Session

# Ordinary prose, as the model's own reply: where a model is unsure, honest rounding moves its logits a long way.
_TEXT = (
    "The ferry left the harbour at seven, as it did every morning, with forty passengers and a crate of hens on board. "
    "The sea was calm and the captain, who had made the crossing for thirty years, let the new mate take the wheel. "
    "Halfway over, a fog came down so thick that nobody could see the bow. The mate slowed the engine and sounded the "
    "horn twice a minute, as the rules require. A bell answered from somewhere to the left, and the captain said that "
    "it was the buoy off the north reef, which meant that the tide had carried them half a mile from their course. "
    "They turned south, and reached the island only twelve minutes late. "
)
_CHUNK = 128
_SHORT = (19, 41)
_DRAFT = _ALONE = 3
_LOOKUP_ROUNDING = 0.02
ROUNDED = 0.25
"""The limit on `distance` for kernels that round. docs/architecture.md has the measurements behind it."""


@dataclass(frozen=True)
class Probe:
    ids: list[int]
    embedder: Graph
    threads: int
    bidirectional: bool
    """Whether the model has such rows."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, family: Family, embedder: Graph, threads: int) -> "Probe":
        # Long enough for the sliding layers to give blocks back, and for faults that spare short prompts.
        length = max(320, (family.text.sliding_window or 0) + _CHUNK)
        pieces = family.chat_format(tokenizer).render(Chat("Tell me a story."))
        start = (tokenizer.encode(p) if isinstance(p, str) else [p] for p in pieces if isinstance(p, str | int))
        ids = itertools.chain(*start, itertools.cycle(tokenizer.encode(_TEXT)))
        return cls(list(itertools.islice(ids, length)), embedder, threads, family.longest_item > 0)

    def run(self, decoder: Built, at_once: bool = False) -> Logits:
        """[positions, vocabulary], from steps of every shape.

        A long prompt comes in chunks, and two short ones beside its last. Then all three decode twice, first with a
        draft among them. Then the long one and a short one each decode alone, which replays the CUDA graphs for both
        lengths of context with changing inputs.
        `at_once` gives the same logits from one step, for a reference that unpacks all its weights in each.
        """
        embedder, total = Session("embed_tokens", self.embedder, "cpu", self.threads), len(self.ids)
        limits = Limits(2**62, total, total if at_once else _CHUNK, running=3)
        runner = decoder.runner(decoder.session(self.threads), embedder, limits)
        if isinstance(runner, ModelRunner):
            runner.capture()
        rehearsal = Rehearsal(runner)
        tables, done = [rehearsal.table() for _ in range(3)], [0, 0, 0]

        def row(sequence: int, count: int, wanted: int) -> Row:
            start, done[sequence] = done[sequence], done[sequence] + count
            picture = self.bidirectional and (start, count) == (_CHUNK, _CHUNK)
            return Row(tables[sequence], start, self.ids[start : start + count], min(wanted, count), (), picture)

        chunks, rest = divmod(total - _DRAFT - _ALONE - 2, _CHUNK)
        steps = [[row(0, _CHUNK, 3 * bool(n))] for n in range(chunks)]
        steps += [[row(n, count, 3) for n, count in enumerate((rest + 1, *_SHORT))]]
        steps += [
            [row(0, _DRAFT, _DRAFT), row(1, 1, 1), row(2, 1, 1)],
            [row(n, 1, 1) for n in range(3)],
            *([row(n, 1, 1)] for n in (0, 1) for _ in range(_ALONE)),
        ]
        return np.concatenate([rehearsal.run(rows) for rows in ([list(itertools.chain(*steps))] if at_once else steps)])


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


def within(found: Logits, reference: Logits, limit: float) -> float:
    """The distance. Raises GenerationFailed if it is over the limit."""
    if not (gap := distance(found, reference)) <= limit:
        raise GenerationFailed(f"its results differ from the reference by {gap:.2g}, over the limit of {limit}")
    return gap
