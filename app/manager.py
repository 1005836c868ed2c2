"""The served models: when each is loaded, and which gives way when memory is short.

Only the event loop's thread uses it. Loading and closing run on threads of their own.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Collection, Coroutine, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from app.model_names import ModelNames
from app.served_model import ServedModel, State, User, on_a_thread
from engine import (
    STOPPING,
    Component,
    Engine,
    EngineError,
    GenerationFailed,
    Memo,
    ModelInfo,
    Options,
    Overloaded,
    Placement,
    PoolingEngine,
    StartupError,
    Stats,
    describe,
    estimate_footprint,
    host_memory,
    plain_name,
)

logger = logging.getLogger(__name__)

IDLE_SECONDS = 300.0
RETRY_SECONDS = 5.0
"""For this long after a failed load, requests get its reason without another attempt."""
SESSION_SECONDS = 30.0
"""How long a model waits for room that only the end of a live session can make."""


class Load(NamedTuple):
    """Over all models."""

    healthy: bool
    running: int
    waiting: int


class Observer(Protocol):
    def loaded(self, engine: Engine) -> None: ...

    def closing(self, engine: Engine) -> None: ...


class ModelManager:
    """`main` is loaded already, with `memo`, or else by whoever embeds the app. `pooling`'s models stay loaded."""

    def __init__(self, main: Engine, pooling: PoolingEngine, observer: Observer, memo: Memo | None) -> None:
        self.config = config = main.options.config
        taken = {plain_name(main.info.name), *(plain_name(each.name) for each in pooling.pooling_info.values())}
        if clash := next((name for name in config.models if plain_name(name) in taken), None):
            raise StartupError(
                f"models in engine_config.json has {clash!r}, which is already another model's name. Rename it."
            )
        self.pooling, self._observer = pooling, observer
        idle = config.idle_unload_seconds
        self.main = ServedModel(main.options, math.inf if idle is None or memo is None else idle, listed=False)
        self.main.fixed, self.main.memo = memo is None, memo or Memo()
        listed = (main.options.of_listed(name) for name in config.models)
        self.all = [self.main, *(ServedModel(each, IDLE_SECONDS if idle is None else idle, True) for each in listed)]
        self.names = ModelNames(self.all)
        self._budget = host_memory().total / 2 if config.models_memory_gb is None else config.models_memory_gb * 1e9
        self._making_room, self._changed = asyncio.Lock(), asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._stopping = False
        self._adopt(self.main, main)

    @property
    def main_info(self) -> ModelInfo:
        assert self.main.info
        return self.main.info

    @property
    def placements(self) -> dict[Component, Placement]:
        """Of the main model's components, and of the pooling models."""
        return {**self.main_info.components, **self.pooling.pooling_placements}

    @property
    def engines(self) -> list[Engine]:
        return [model.engine for model in self.all if model.engine and model.state is not State.CLOSING]

    def load(self, stats: Collection[Stats]) -> Load:
        """`stats` are those of its engines."""
        healthy = all(each.healthy for each in stats) and not self.pooling.device_lost
        waiting = sum(each.waiting for each in stats) + sum(len(model.waiting) for model in self.all)
        return Load(healthy, sum(each.running for each in stats), waiting)

    @contextlib.contextmanager
    def use(self, model: ServedModel, lasting: bool = False) -> Iterator[asyncio.Future[Engine]]:
        """Have it loaded, and keep it so inside the block. A live session is `lasting`."""
        user = User(asyncio.get_running_loop().create_future(), lasting)
        if model.state is not State.LOADED:
            self._check_may_wait(model)
        model.waiting.add(user)
        try:
            self._advance(model)
            yield user.granted
        finally:
            model.waiting.discard(user)
            model.users.discard(user)
            model.last_used = time.time()
            self._advance(model)

    async def set_idle_seconds(self, model: ServedModel, seconds: float) -> None:
        """Until it is next unloaded. If that is due at once, wait for it."""
        if model.state in (State.LOADED, State.LEAVING) and not model.fixed:
            model.idle_seconds = seconds
            self._advance(model)
        while model.state is State.CLOSING:
            await self._changed.wait()

    def drain(self) -> None:
        """Refuse whoever waits, and have the engines do the same."""
        self._stopping = True
        for model in self.all:
            self._refuse(model, Overloaded(STOPPING))
        for engine in (self.pooling, *self.engines):
            engine.drain()

    async def close(self) -> None:
        """A load that is under way is left to its thread, which cannot be interrupted."""
        self._stopping = True
        for task in self._tasks.copy():
            task.cancel()
        for model in self.all:
            if model.timer:
                model.timer.cancel()
            if model.engine and not model.fixed:
                await on_a_thread(model.engine.close)

    def _check_may_wait(self, model: ServedModel) -> None:
        if self._stopping:
            raise Overloaded(STOPPING)
        if model.failure and time.monotonic() < model.failure[1] + RETRY_SECONDS:
            raise GenerationFailed(model.failure[0])
        if len(model.waiting) >= (most := self.config.max_running + self.config.max_waiting):
            raise Overloaded(f"{most} requests already wait for {model.name} to load. Retry shortly.")

    def _advance(self, model: ServedModel) -> None:
        """Do what a change to its state or its users calls for."""
        if model.timer:
            model.timer.cancel()
        if model.state is State.LOADED:
            assert model.engine
            for user in model.waiting:
                if not user.granted.done():
                    user.granted.set_result(model.engine)
            model.users |= model.waiting
            model.waiting.clear()
            if not (model.users or model.fixed or self._stopping):
                self._unload_when_idle(model)
        elif model.state is State.UNLOADED and model.waiting and not model.loading:
            model.loading = self._spawn(self._load(model))
        self._changed.set()
        self._changed.clear()

    def _unload_when_idle(self, model: ServedModel) -> None:
        if (seconds := model.expires - time.time()) <= 0:
            self._unload(model, "it is idle")
        elif seconds < math.inf:
            model.timer = asyncio.get_running_loop().call_later(seconds, self._advance, model)

    async def _load(self, model: ServedModel) -> None:
        try:
            options = await on_a_thread(_fitted, model)
            model.footprint = model.footprint or await on_a_thread(estimate_footprint, options, model.memo)
            await self._wait_for_room(model)
            if model.state is State.LOADING:
                logger.info("Loading %s", model.name)
                self._adopt(model, await on_a_thread(Engine.load, options, model.memo))
        except Overloaded as error:
            self._refuse(model, error)
        except Exception as error:
            logger.error("Cannot load %s: %s", model.name, error, exc_info=not isinstance(error, EngineError))
            model.failure = model.explain(error), time.monotonic()
            model.state = State.UNLOADED
            self._refuse(model, GenerationFailed(model.failure[0]))
        model.loading = None
        self._advance(model)

    def _adopt(self, model: ServedModel, engine: Engine) -> None:
        if model.info and model.info.fingerprint != engine.info.fingerprint:
            logger.warning("The files of %s have changed since it was last loaded. It serves the new ones.", model.name)
        was_on_gpu = bool(model.footprint and model.footprint.on_gpu)
        model.footprint = engine.footprint._replace(on_gpu=engine.footprint.on_gpu or was_on_gpu)
        model.engine, model.last_info, model.state, model.last_used = engine, engine.info, State.LOADED, time.time()
        self._observer.loaded(engine)
        self._advance(model)

    def _refuse(self, model: ServedModel, error: EngineError) -> None:
        for user in model.waiting:
            if not user.granted.done():
                user.granted.set_exception(type(error)(str(error)))
        model.waiting.clear()

    async def _wait_for_room(self, model: ServedModel) -> None:
        """It ends with the model LOADING, unless nobody waits for it any more."""
        deadline = time.monotonic() + SESSION_SECONDS
        while held := await self._make_room(model):
            if time.monotonic() > deadline:
                raise Overloaded(
                    f"There is not enough memory for {model.name} while {held.name} has a realtime session open. "
                    "Retry when that has closed. On the CPU, models_memory_gb in engine_config.json makes more room."
                )
            await self._next_change()

    async def _make_room(self, model: ServedModel) -> ServedModel | None:
        """Loads take turns at this. If a held model is in the way, the turn ends, and that model is returned."""
        async with self._making_room:
            try:
                while model.waiting and (victims := self._in_the_way(model)):
                    if held := next((victim for victim in victims if victim.held), None):
                        return held
                    self._ask_to_leave(victims, model)
                    await self._next_change()
            finally:
                self._ask_to_leave([], model)
            if model.waiting:
                model.state = State.LOADING
            return None

    async def _next_change(self) -> None:
        """Or a second, since the free memory changes unannounced."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self._changed.wait()

    def _in_the_way(self, model: ServedModel) -> list[ServedModel]:
        """Idle models go before busy ones, and the least recently used first. One model alone always fits."""
        assert model.footprint
        needed, on_gpu = model.footprint
        others = {other: other.footprint for other in self.all if other.footprint and other.state is not State.UNLOADED}
        victims = [other for other, footprint in others.items() if on_gpu and footprint.on_gpu]
        held, available = sum(footprint.bytes for footprint in others.values()), host_memory().available
        for other in sorted(others.keys() - victims, key=_order_of_leaving):
            freed = sum(others[victim].bytes for victim in victims)
            # Other programs may have taken the memory. That is no reason to wait, but is one to unload what is idle.
            pressed = available + freed < needed and not (other.users or other.fixed or other.state is State.LOADING)
            if pressed or held - freed + needed > self._budget:
                victims.append(other)
        return victims

    def _ask_to_leave(self, victims: list[ServedModel], model: ServedModel) -> None:
        """Any other that was asked before may stay."""
        for other in self.all:
            if other.state not in (State.LOADED, State.LEAVING):
                continue
            if other in victims and not other.users:
                self._unload(other, f"{model.name} needs its memory")
            elif other in victims:
                other.state = State.LEAVING
            elif other.state is State.LEAVING:
                other.state = State.LOADED
                self._advance(other)

    def _unload(self, model: ServedModel, why: str) -> None:
        logger.info("Unloading %s, since %s", model.name, why)
        model.state, model.idle_seconds = State.CLOSING, model.default_idle_seconds
        assert model.engine
        self._observer.closing(model.engine)
        self._spawn(self._close(model))

    async def _close(self, model: ServedModel) -> None:
        assert model.engine
        try:
            await on_a_thread(model.engine.close)
        except Exception:
            logger.exception("Cannot close %s", model.name)
        model.engine, model.state = None, State.UNLOADED
        self._advance(model)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task


def _order_of_leaving(model: ServedModel) -> tuple[bool, bool, bool, float]:
    going = model.state in (State.LEAVING, State.CLOSING)
    return model.held, not going, bool(model.users or model.waiting), model.last_used


def _fitted(model: ServedModel) -> Options:
    """`max_context` and the default of thinking are for all models, and bind a listed one as far as it can follow."""
    options = model.options
    if not model.listed or not (options.thinking or options.config.max_context):
        return options
    traits = describe(options)
    config = options.config.model_copy(update={"max_context": traits.context})
    return replace(options, thinking=options.thinking and traits.thinking, config=config)
