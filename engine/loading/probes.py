"""Fixed exercises for components, and a measure of how far two results lie apart."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from engine.arrays import Feed, Floats
from engine.config import Component
from engine.errors import GenerationFailed
from engine.inputs.multimodal import MultiModalProcessor
from engine.layers.builder import FLOAT16
from engine.loading import attention_probe, isolation
from engine.models.chat_family import ChatFamily
from engine.pooling.pooler import Pooler
from engine.pooling.runner import PoolingRunner
from engine.pooling.tokenizer import Input, PoolingTokenizer
from engine.runtime.devices.cpu import CPU
from engine.runtime.session import Executable, Session
from engine.text.tokenizer import Tokenizer

E = TypeVar("E", bound=Executable)

_QUERY = "When does the ferry leave?"
_TEXTS = (
    "The ferry leaves at seven.",
    "Boats to the island sail every morning, unless there is fog.",
    "Knead the dough for ten minutes, and leave it to rise in a warm place until it has doubled.",
    "A compiler turns source code into instructions that a processor can run. " * 24,  # Over an attention segment.
)


class Probe(ABC, Generic[E]):
    """It is plain data, so that another process can run it."""

    @abstractmethod
    def run(self, executable: E, threads: int) -> Floats: ...

    def run_reference(self, executable: E, threads: int) -> Floats:
        """The same results, by the quickest way."""
        return self.run(executable, threads)

    def judge_alone(self, results: Floats) -> None:
        """With no reference, raise GenerationFailed if finite results are plainly wrong."""
        return

    def try_operators(self, executable: E, threads: int) -> list[str]:
        """Try any operators whose faults the whole model could hide. Returns findings, or raises GenerationFailed.

        In an encoder that is fused attention in float16. With float32 the whole model's limit is tight enough.
        """
        if executable.target.device == CPU or not executable.graph.half_attention:
            return []
        alone, feed, expected = attention_probe.encoder_case(executable.target, *executable.graph.half_attention)
        run = partial(_run_once, alone, feed, threads)
        return [attention_alone(run, alone, expected, attention_probe.LIMITS[FLOAT16])]


@dataclass(frozen=True)
class LookupProbe(Probe[Executable]):
    """A GPU's lookups have been silently wrong for some layouts, and past 2**31 elements, as Gemma 4's table has."""

    vocab_size: int

    @property
    def feed(self) -> Feed:
        return {"input_ids": np.linspace(0, self.vocab_size - 1, 32, dtype=np.int64)[None]}

    def run(self, executable: Executable, threads: int) -> Floats:
        return _one_row(list(executable.open(threads).run_all(self.feed).values()))


@dataclass
class _Recorder:
    session: Session
    feeds: list[Feed] = field(default_factory=list)
    outputs: list[NDArray[Any]] = field(default_factory=list)

    def run(self, feed: Feed) -> NDArray[Any]:
        self.outputs.append(self.session.run(feed))
        self.feeds.append(feed)
        return self.outputs[-1]


@dataclass(frozen=True)
class EncoderProbe(Probe[Executable]):
    """The picture or the sound of the encoder's warm-up."""

    feeds: Sequence[Feed]
    expected: Floats

    @classmethod
    def record(
        cls,
        family: ChatFamily,
        tokenizer: Tokenizer,
        component: Component,
        reference: Executable,
        threads: int,
        exercise: Callable[[MultiModalProcessor], None] = lambda processor: processor.warm_up(),
    ) -> "EncoderProbe":
        """Which inputs a warm-up makes depends on what the encoder answers, so they are recorded from a real run."""
        recorder = _Recorder(reference.open(threads))
        processor = family.multimodal(tokenizer, {component: recorder})
        assert processor
        exercise(processor)
        return cls(recorder.feeds, _one_row(recorder.outputs))

    def run_reference(self, executable: Executable, threads: int) -> Floats:
        return self.expected

    def run(self, executable: Executable, threads: int) -> Floats:
        return _one_row(list(map(executable.open(threads).run, self.feeds)))


@dataclass(frozen=True)
class PoolingProbe(Probe[Executable]):
    inputs: Sequence[Input]
    pooler: Pooler

    @classmethod
    def of(cls, component: Component, tokenizer: PoolingTokenizer, pooler: Pooler) -> "PoolingProbe":
        if component == "rerank":
            return cls(list(tokenizer.pairs(_QUERY, _TEXTS, True, None)), pooler)
        return cls(list(tokenizer.texts(_TEXTS, None, True)), pooler)

    def run(self, executable: Executable, threads: int) -> Floats:
        """A reranker's scores are compared as one row."""
        rows = PoolingRunner(executable.open(threads), self.pooler).run(self.inputs)
        return rows.reshape(1, -1) if executable.name == "rerank" else rows


def distance(results: Floats, reference: Floats) -> float:
    """std(results - reference) / std(reference), as the root mean square over the rows. Unrelated results give 1.4."""
    errors = (results - reference).std(axis=1) / reference.std(axis=1)
    return float(np.sqrt(np.mean(errors**2)))


def within(results: Floats, reference: Floats, limit: float) -> float:
    """The distance. Raises GenerationFailed if it is over the limit."""
    if not (gap := distance(results, reference)) <= limit:
        raise GenerationFailed(f"its results differ from the reference by {gap:.2g}, over the limit of {limit}")
    return gap


def attention_alone(run: Callable[[], Floats], executable: Executable, expected: Floats, limit: float) -> str:
    """The finding. Raises GenerationFailed."""
    try:
        gap = within(isolation.try_out(run, executable), expected, limit)
    except GenerationFailed as error:
        raise type(error)(f"in a test of its attention alone, {error}") from error
    return f"its attention alone is within {gap:.1g} of NumPy's"


def _run_once(executable: Executable, feed: Feed, threads: int) -> Floats:
    output: Floats = executable.open(threads).run(feed)
    return output


def _one_row(outputs: Sequence[NDArray[Any]]) -> Floats:
    """A padded token's own row may be all zeros, and has no distance."""
    return np.concatenate([output.reshape(1, -1) for output in outputs], axis=1, dtype=np.float32)
