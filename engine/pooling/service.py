"""A loaded pooling model's requests: each is admitted, tokenized and handed to the batcher."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from engine.arrays import Floats
from engine.config import Options
from engine.core.intake import Intake
from engine.errors import STOPPING, DeviceLost, InvalidRequest, Overloaded
from engine.pooling.batcher import Batcher
from engine.pooling.pooler import normalized
from engine.pooling.runner import PoolingRunner
from engine.pooling.tokenizer import Input, PoolingTokenizer
from engine.status import PoolingInfo

T = TypeVar("T")

_TURN_SECONDS = 0.01


@dataclass(frozen=True, eq=False)
class Embeddings:
    vectors: Floats
    """[texts, dimensions]"""
    prompt_tokens: int
    truncated: tuple[int, ...]
    """The indices of the texts that were cut."""


class Ranked(NamedTuple):
    document: int
    """Its index among those given."""
    score: float
    """From 0 to 1: the sigmoid of the model's logit."""


@dataclass(frozen=True)
class Ranking:
    results: tuple[Ranked, ...]
    """The most relevant first."""
    prompt_tokens: int
    truncated: tuple[int, ...]
    """The indices of the documents that were cut, or beside which the query was."""


@dataclass(frozen=True)
class _Task(Generic[T]):
    inputs: Iterator[Input]
    """They are tokenized as they are read."""
    finish: Callable[[Floats, int, tuple[int, ...]], T]
    """Given the rows, the count of tokens, and the indices of the inputs that were cut."""


class PoolingService:
    """It has a queue of its own, so that a burst of embeddings keeps no chat out."""

    def __init__(
        self,
        runner: PoolingRunner,
        tokenizer: PoolingTokenizer,
        info: PoolingInfo,
        options: Options,
        on_lost: Callable[[DeviceLost], None],
    ) -> None:
        self.intake = Intake(options.config.max_running + options.config.max_waiting)
        self._truncate = options.embedding_truncate
        self.tokenizer = tokenizer
        self._dimensions = info.dimensions
        self._normalizes = runner.pooler.normalize
        device = runner.session.device
        self._batcher = Batcher(runner, device.pooling_batch, on_lost, device.type == "gpu")
        self._tokenizing = ThreadPoolExecutor(1, "engine-pooling-tokenize")
        self._no_rows = np.zeros((0, info.dimensions), np.float32)

    def embedding(
        self, texts: str | Iterable[str], prompt_name: str | None, dimensions: int | None, truncate: bool | None
    ) -> _Task[Embeddings]:
        truncate = self._truncate if truncate is None else truncate
        given = _strings([texts] if isinstance(texts, str) else texts, "input")
        if dimensions is not None and not 1 <= dimensions <= self._dimensions:
            raise InvalidRequest(f"dimensions is {dimensions}. Use 1 to {self._dimensions}.", "dimensions")

        def finish(rows: Floats, tokens: int, cut: tuple[int, ...]) -> Embeddings:
            rows = rows[:, :dimensions]
            return Embeddings(normalized(rows) if self._normalizes else rows, tokens, cut)

        return _Task(self.tokenizer.texts(given, prompt_name, truncate), finish)

    def reranking(
        self, query: str, documents: Iterable[str], truncate: bool, max_tokens_per_doc: int | None
    ) -> _Task[Ranking]:
        if not isinstance(query, str) or isinstance(documents, str):
            raise InvalidRequest("Give the query as a string, and the documents as a list of them.")
        if max_tokens_per_doc is not None and max_tokens_per_doc < 1:
            raise InvalidRequest(f"max_tokens_per_doc is {max_tokens_per_doc}. Use 1 or more.", "max_tokens_per_doc")
        given = _strings(documents, "documents")

        def finish(rows: Floats, tokens: int, cut: tuple[int, ...]) -> Ranking:
            logits = rows[:, 0].astype(np.float64)
            scores = np.exp(-np.logaddexp(0, -logits))
            order = np.argsort(-logits, kind="stable").tolist()
            return Ranking(tuple(Ranked(index, float(scores[index])) for index in order), tokens, cut)

        return _Task(self.tokenizer.pairs(query, given, truncate, max_tokens_per_doc), finish)

    def run(self, task: _Task[T]) -> T:
        self.intake.enter()
        try:
            if not (inputs := list(task.inputs)):
                return _finished(task, inputs, self._no_rows)
            future = self._batcher.submit(inputs)
            try:
                return _finished(task, inputs, future.result())
            finally:
                future.cancel()  # After Ctrl+C.
        finally:
            self.intake.leave()

    async def arun(self, task: _Task[T]) -> T:
        self.intake.enter()
        try:
            inputs: list[Input] = []
            while more := await asyncio.wrap_future(self._tokenize_some(task)):
                inputs += more
            rows = await asyncio.wrap_future(self._batcher.submit(inputs)) if inputs else self._no_rows
            return _finished(task, inputs, rows)
        finally:
            self.intake.leave()

    def close(self) -> None:
        self._tokenizing.shutdown(wait=False)
        self._batcher.close()

    def _tokenize_some(self, task: _Task[T]) -> Future[list[Input]]:
        """Requests take short turns, so a query never waits for the end of a bulk job, and one that is left stops."""

        def turn() -> list[Input]:
            inputs, end = [], time.monotonic() + _TURN_SECONDS
            for input in task.inputs:
                inputs.append(input)
                if time.monotonic() > end:
                    break
            return inputs

        try:
            return self._tokenizing.submit(turn)
        except RuntimeError as error:
            raise Overloaded(STOPPING) from error


def _finished(task: _Task[T], inputs: list[Input], rows: Floats) -> T:
    return task.finish(rows, sum(map(len, inputs)), tuple(index for index, input in enumerate(inputs) if input.cut))


def _strings(texts: Iterable[str], where: str) -> list[str]:
    given = list(texts)
    for index, text in enumerate(given):
        if not isinstance(text, str):
            raise InvalidRequest(f"{where}[{index}] is {type(text).__name__}. Give a string.", f"{where}[{index}]")
    return given
