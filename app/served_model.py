"""One of the served chat models: its options, its state, and who uses it."""

import asyncio
import re
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar

from engine import (
    Engine,
    EngineError,
    Footprint,
    GenerationFailed,
    Memo,
    ModelInfo,
    ModelTraits,
    Options,
    StartupError,
    describe,
    served_name,
)

_FOLDERS = re.compile(r"(?<![^\s'\"(])(~|[A-Z]:)?[/\\]\S*[/\\]")
"""All of a full path but its last part."""
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")

T = TypeVar("T")


class State(Enum):
    UNLOADED = auto()
    LOADING = auto()
    LOADED = auto()
    LEAVING = auto()
    """Another model waits for its memory. Its running requests finish, and new ones wait."""
    CLOSING = auto()


@dataclass(eq=False)
class User:
    granted: asyncio.Future[Engine]
    lasting: bool


class ServedModel:
    def __init__(self, options: Options, idle_seconds: float, listed: bool) -> None:
        self.options, self.listed = _with_full_paths(options), listed
        self.name = served_name(options)
        self.hub_ids = [id for id in (self.options.model, self.options.adapter) if id and _HUB_ID.fullmatch(id)]
        """A folder is left out, since clients must not learn where it lies."""
        self.state = State.UNLOADED
        self.engine: Engine | None = None
        self.last_info: ModelInfo | None = None
        self.footprint: Footprint | None = None
        self.memo = Memo()
        self.fixed = False
        """It was loaded by whoever embeds the app, and is theirs to close."""
        self.idle_seconds = self.default_idle_seconds = idle_seconds
        self.last_used = time.time()
        self.users: set[User] = set()
        self.waiting: set[User] = set()
        self.loading: asyncio.Task[None] | None = None
        self.failure: tuple[str, float] | None = None
        """The reason, and when."""
        self.timer: asyncio.TimerHandle | None = None

    @property
    def info(self) -> ModelInfo | None:
        """Of its latest load."""
        return self.engine.info if self.engine else self.last_info

    @property
    def expires(self) -> float:
        return (time.time() if self.users else self.last_used) + self.idle_seconds

    @property
    def held(self) -> bool:
        """For a time that nobody can foresee."""
        return self.fixed or any(user.lasting for user in self.users)

    async def traits(self) -> ModelTraits:
        """It loads no weights."""
        if self.engine:
            return self.engine.info
        try:
            return await on_a_thread(describe, self.options)
        except StartupError as error:
            raise GenerationFailed(self.explain(error)) from None

    def explain(self, error: Exception) -> str:
        """For clients, who must not learn where a folder lies."""
        text = str(error) if isinstance(error, EngineError) else "The server's log has the cause."
        for folder in (Path(self.options.adapter or ""), Path(self.options.model), self.options.cache_dir):
            if folder.is_absolute():  # These may have spaces.
                text = text.replace(str(folder), folder.name)
        text = _FOLDERS.sub("", text.replace(str(Path.home()), "~"))
        for field in ("model", "adapter", "precision", "vision", "audio") if self.listed else ():
            text = text.replace(f"Options.{field}", f"models.{self.name}.{field} in engine_config.json")
        return f"The model {self.name} cannot be loaded. {text}"


def _with_full_paths(options: Options) -> Options:
    """Otherwise a folder such as out/merged would be taken for a hub id if it were gone at the next load."""
    paths: dict[str, Any] = {}
    for field in ("model", "adapter", "draft_model"):
        if (name := getattr(options, field)) and Path(name).is_dir():
            paths[field] = str(Path(name).absolute())
    return replace(options, **paths)


async def on_a_thread(work: Callable[..., T], *arguments: object) -> T:
    """A daemon, since a download may take an hour and must not hold up the exit."""
    future: Future[T] = Future()

    def run() -> None:
        future.set_running_or_notify_cancel()
        try:
            future.set_result(work(*arguments))
        except Exception as error:
            future.set_exception(error)
        except BaseException as error:  # A panic in a library.
            future.set_exception(RuntimeError(error))

    Thread(target=run, name="app-models", daemon=True).start()
    return await asyncio.wrap_future(future)
