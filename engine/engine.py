"""The engine's front door. Every method may be called from any thread."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar, overload

from engine.config import Component, Options
from engine.core.bulk import in_order
from engine.core.encoder_queue import EncoderQueue
from engine.core.engine_core import EngineCore
from engine.core.intake import Intake
from engine.core.scheduler import Scheduler
from engine.core.sequence import Job
from engine.errors import STOPPING, DeviceLost, EngineError, GenerationFailed, InvalidRequest, Overloaded, StartupError
from engine.events import Reply
from engine.generation import Generation
from engine.loading.chat_model import ChatModel, download_chat_model, load_chat_model
from engine.loading.loader import GpuLost, LoadedModel, as_startup_errors
from engine.loading.memo import Memo
from engine.loading.pooling_model import PoolingModel, download_pooling_model, load_pooling_models, pooling_models
from engine.media.lease import Lease, MediaBudget
from engine.pooling.batcher import NO_CAPTURE
from engine.pooling_engine import PoolingEngine
from engine.request import Chat, MediaOptions, Message, RawPrompt, Request, Sampling
from engine.runtime import host
from engine.spec_decode.speculator import Speculator
from engine.status import Footprint, Report, Stats, served_name

log = logging.getLogger(__name__)
T = TypeVar("T")
RequestLike = Request | str | Sequence[Message | Mapping[str, Any]] | Chat | RawPrompt

MOST_CHOICES = 16


class Engine(PoolingEngine):
    """Make one with `Engine.load`, and close it, or use it in a `with` block."""

    def __init__(self, model: ChatModel, options: Options, pooling: Mapping[Component, PoolingModel]) -> None:
        super().__init__(options, pooling)
        self._chat_model: ChatModel | None = model
        self._loaded[:0] = [LoadedModel(each.loan, each.sessions) for each in (model, model.drafter) if each]
        self.footprint = Footprint.of(model.info.components)
        self.info = replace(
            model.info,
            name=served_name(options),
            components={name: placed for each in self._loaded for name, placed in each.placements.items()},
            pooling=self.pooling_info,
        )
        config = options.config
        self._intake = Intake(config.max_running + config.max_waiting)
        self._media_budget = MediaBudget(int(config.media_memory_mb * 1e6))
        self._jobs: dict[Job, Lease] = {}
        self._observers: list[Callable[[Report], None]] = []
        self._speculator = Speculator(model.draft_runner)
        self._scheduler = Scheduler(model.runner, self._speculator, config)
        on_cpu = model.info.components["decoder"].device == "cpu"
        self._core = EngineCore(self._scheduler, model.runner, self._ended, on_cpu)
        try:
            with as_startup_errors(options.model):
                self._core.call(partial(_capture, model.runner.capture))
                if model.draft_runner:
                    self._core.call(partial(_capture, model.draft_runner.capture))
        except StartupError:
            self._core.stop()
            super().close()
            raise
        self._encoder_queue = EncoderQueue(int(config.encoder_cache_mb * 1e6), self._core.wake, self._core.crash)
        # A thread for each request that the intake lets in. Their leases say how many of them work at once.
        self._preparers = ThreadPoolExecutor(config.max_running + config.max_waiting, "engine-prepare")

    @classmethod
    def load(cls, options: Options | None = None, memo: Memo | None = None) -> "Engine":
        """Fetch, check, load and warm up a model. Raises StartupError. Loads that share a `memo` are quicker."""

        def load(options: Options) -> Engine:
            pooling = load_pooling_models(options)  # First, since the KV cache takes what memory is left.
            return cls(load_chat_model(options, memo), options, pooling)

        return _or_on_the_cpu(load, options or Options())

    @classmethod
    def load_apart(cls, options: Options, memo: Memo) -> tuple[PoolingEngine, "Engine"]:
        """As `load`, but the embedding and reranking models get an engine of their own."""

        def load(options: Options) -> tuple[PoolingEngine, Engine]:
            pooling = PoolingEngine(options, load_pooling_models(options))
            options = replace(options, embedding_model=None, rerank_model=None)
            return pooling, cls(load_chat_model(options, memo), options, {})

        return _or_on_the_cpu(load, options)

    @staticmethod
    def download(options: Options) -> Path:
        """Only fetch the files, and return their folder. Raises StartupError."""
        for kind, name in pooling_models(options).items():
            download_pooling_model(kind, name, options)
        for name in options.config.models:
            download_chat_model(options.of_listed(name))
        return download_chat_model(options)

    def generate(self, request: RequestLike, sampling: Sampling | None = None) -> Reply:
        """Answer one request, and wait for the whole reply. `sampling` is for a bare prompt."""
        if (request := _request(request, sampling)).n > 1:
            raise InvalidRequest(f"n is {request.n}, and generate gives one reply. Use submit(request).result().", "n")
        return self._submit_in_turn(request).result()[0]

    @overload
    def generate_all(
        self,
        requests: Iterable[RequestLike],
        sampling: Sampling | None = None,
        *,
        return_errors: Literal[False] = False,
    ) -> Iterator[Reply]: ...

    @overload
    def generate_all(
        self, requests: Iterable[RequestLike], sampling: Sampling | None = None, *, return_errors: bool
    ) -> Iterator[Reply | EngineError]: ...

    def generate_all(
        self, requests: Iterable[RequestLike], sampling: Sampling | None = None, *, return_errors: bool = False
    ) -> Iterator[Reply | EngineError]:
        """Answer any number of requests, many at a time, and yield each one's `n` replies in order.

        A request's error is raised in its turn or, with `return_errors`, yielded once in place of its replies.
        """
        if isinstance(requests, str | Mapping | Request):
            raise InvalidRequest("generate_all takes a list of requests. For one, use generate.")
        at_once = 2 * self.options.config.max_running  # So that the next is prepared when one ends.
        return in_order(lambda each: self._submit_in_turn(_request(each, sampling)), requests, at_once, return_errors)

    def submit(self, request: RequestLike) -> Generation:
        """Check a request, decode its media and queue it. Raises InvalidRequest or Overloaded."""
        request = _request(request)
        self._intake.enter(len(self._scheduler.paused_since))
        return self._admit(request, self._media_budget.lease(), time.monotonic())

    async def asubmit(self, request: RequestLike) -> Generation:
        """`submit`, off the event loop. Cancelling the call cancels the request."""
        request = _request(request)
        self._intake.enter(len(self._scheduler.paused_since))
        lease = self._media_budget.lease()
        future = self._hand_over(partial(self._admit, request, lease, time.monotonic()))
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            lease.release()
            future.add_done_callback(_cancel_unclaimed)
            raise

    def check(self, request: RequestLike) -> None:
        """Raise the InvalidRequest that `submit` would, and run nothing."""
        with self._media_budget.lease() as lease:
            self._prepare(_request(request), lease, time.monotonic())

    async def acheck(self, request: RequestLike) -> None:
        """`check`, off the event loop."""
        with self._media_budget.lease() as lease:
            await asyncio.wrap_future(
                self._off_loop(partial(self._prepare, _request(request), lease, time.monotonic()))
            )

    def tokenize(self, prompt: RequestLike, media: MediaOptions | None = None) -> list[int]:
        """The ids that the model would be given."""
        with self._media_budget.lease() as lease:
            return self._ids(_request(prompt), media, lease)

    async def atokenize(self, prompt: RequestLike, media: MediaOptions | None = None) -> list[int]:
        """`tokenize`, off the event loop. It decodes media, so it takes a place in the queue like a request."""
        request = _request(prompt)

        def counted() -> list[int]:
            try:
                return self._ids(request, media, lease)
            finally:
                self._intake.leave()

        self._intake.enter(len(self._scheduler.paused_since))
        with self._media_budget.lease() as lease:
            return await asyncio.wrap_future(self._hand_over(counted))

    def encode(self, text: str, special: bool = True) -> list[int]:
        """A text's ids, with nothing added. With `special`, the control tokens that it spells count."""
        return self._model.input_processor.encode(text, special)

    def detokenize(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self._model.input_processor.detokenize(ids, skip_special_tokens)

    def abort(self, id: str | None) -> int:
        """Cancel the admitted requests with this id, or all of them, and say how many there were."""
        generations = [job.generation for job in self._jobs.copy() if id in (None, job.generation.id)]
        for generation in generations:
            generation.cancel()
        return len(generations)

    def flush_cache(self) -> None:
        """Requests submitted from now on reuse nothing that was cached before."""
        self._encoder_queue.clear()
        self._model.input_processor.documents.cache.clear()
        self._core.send(self._scheduler.cache.flush)

    def observe(self, callback: Callable[[Report], None]) -> None:
        """Have `callback` told how each admitted request went. All streams wait for it, so keep it quick."""
        self._observers.append(callback)

    def stats(self) -> Stats:
        scheduler, use = self._scheduler, self.component_use()
        running = 0 if self._core.crashed else len({sequence.job for sequence in scheduler.running.copy().values()})
        return Stats(
            healthy=not self._core.crashed,
            running=running,
            waiting=max(0, self._intake.count - running),
            cache_bytes=scheduler.cache.used_bytes,
            cache_budget_bytes=scheduler.cache.config.limits.budget,
            prefix_cache_bytes=scheduler.cache.prefix_bytes,
            encoder_cache_bytes=self._encoder_queue.cache.nbytes,
            steps=scheduler.steps,
            preemptions=scheduler.preemptions,
            drafted_tokens=scheduler.drafted,
            accepted_draft_tokens=scheduler.accepted,
            component_seconds={name: seconds for name, (seconds, _) in use.items()},
            component_runs={name: runs for name, (_, runs) in use.items()},
            drafter_guesses=self._speculator.guesses,
            drafter_hits=self._speculator.hits,
        )

    def drain(self) -> None:
        """Refuse new requests, and give those held `shutdown_seconds` to finish. It returns at once."""
        super().drain()
        self._intake.closed = True
        self._core.deadline = min(self._core.deadline, time.monotonic() + self.options.config.shutdown_seconds)

    def close(self) -> None:
        """Drain, wait for the end, and free the models' memory."""
        self.drain()
        self._intake.wait_until_empty(max(0, self._core.deadline - time.monotonic()))
        self._stop_pooling(self._core.deadline)
        self._core.stop()
        self._speculator.close()
        self._encoder_queue.close()
        self._preparers.shutdown(wait=False)
        self._chat_model = None
        for model in self._loaded:
            model.close()
        host.give_back_memory()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _model(self) -> ChatModel:
        if (model := self._chat_model) is None:
            raise Overloaded(STOPPING)
        return model

    def _on_lost(self, error: DeviceLost) -> None:
        self._core.crash(error)

    def _ids(self, request: Request, media: MediaOptions | None, lease: Lease) -> list[int]:
        with lease.turn("text"):
            prompt = self._model.decoding.prompt(request)
            return self._model.input_processor.process(prompt, media or request.media, lease, request.cache_salt).ids

    def _submit_in_turn(self, request: Request) -> Generation:
        self._intake.wait_to_enter()
        return self._admit(request, self._media_budget.lease(), time.monotonic())

    def _off_loop(self, work: Callable[[], T]) -> Future[T]:
        try:
            return self._preparers.submit(work)
        except RuntimeError as error:
            raise Overloaded(STOPPING) from error

    def _hand_over(self, work: Callable[[], T]) -> Future[T]:
        """Hand the caller's place in the intake to `work`, or give it up if `work` never runs."""
        try:
            future = self._off_loop(work)
        except Overloaded:
            self._intake.leave()
            raise
        future.add_done_callback(lambda done: self._intake.leave() if done.cancelled() else None)
        return future

    def _admit(self, request: Request, lease: Lease, submitted: float) -> Generation:
        job = None
        try:
            job = self._prepare(request, lease, submitted)
            self._jobs[job] = lease
            self._core.send(job)
        except BaseException:
            if job:
                del self._jobs[job]
            lease.release()
            self._intake.leave()
            raise
        self._encoder_queue.encode(job)
        return job.generation

    def _prepare(self, request: Request, lease: Lease, submitted: float) -> Job:
        model = self._model
        with lease.turn("text"):
            request = replace(request, prompt=model.input_processor.resolved(request.prompt))
            model.decoding.check(request)
            request = replace(request, prompt=model.decoding.prompt(request))
            prompt, max_tokens = model.input_processor.fitted(request, lease)
            choices = model.decoding.choices(request, prompt.ids, max_tokens)
            notices = *prompt.notices, *model.decoding.notices(request)
        generation = Generation(request.id, len(prompt.ids), notices, self._core.wake)
        return Job(generation, prompt.salted(request.cache_salt), choices, max_tokens, submitted, time.monotonic())

    def _ended(self, job: Job) -> None:
        self._jobs.pop(job).release()
        self._intake.leave()
        report = job.report()
        for observer in self._observers:
            try:
                observer(report)
            except Exception:
                log.exception("An observer failed")


def _or_on_the_cpu(load: Callable[[Options], T], options: Options) -> T:
    try:
        return load(options)
    except GpuLost as error:
        if options.require_gpu or options.decoder != "auto":
            raise
        log.warning("Running on the CPU. %s", str(error))
    return load(replace(options, config=options.config.on_cpu()))


def _capture(capture: Callable[[], None]) -> None:
    """Capture a runner's graphs. A failure only makes decoding slower, so it is not fatal."""
    try:
        with NO_CAPTURE:
            capture()
    except DeviceLost:
        raise
    except GenerationFailed as error:
        log.warning("GPU graph capture failed, so decoding will be slower: %s", error)


def _request(given: RequestLike, sampling: Sampling | None = None) -> Request:
    if isinstance(given, Request) and sampling:
        raise InvalidRequest(
            "A Request has its own sampling. Pass `sampling` only with a prompt that is not a Request.", "sampling"
        )
    request = given if isinstance(given, Request) else Request(given, sampling or Sampling())
    if not 1 <= request.n <= MOST_CHOICES:
        raise InvalidRequest(f"n is {request.n}. Use 1 to {MOST_CHOICES}.", "n")
    return request


def _cancel_unclaimed(future: Future[Generation]) -> None:
    if not future.cancelled() and not future.exception():
        future.result().cancel()
