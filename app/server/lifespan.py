"""Start-up and shutdown: the engine is loaded before the port opens, and closed after the last request."""

import asyncio
import contextlib
import gc
from collections.abc import AsyncIterator

from fastapi import FastAPI
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.server.signals import drain_on_signal, exit_on_signal, uvicorn_server
from app.settings import as_variables
from engine import Engine, StartupError

KEEP_ALIVE_SECONDS = 75
"""Clients reuse an idle connection for 5 s and proxies for 60 s. To close it first would race with a request."""
_UVICORNS_KEEP_ALIVE_SECONDS = 5


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    with contextlib.ExitStack() as stack:
        if app.state.engine is None:
            with exit_on_signal():
                loaded = await asyncio.to_thread(Engine.load, app.state.settings.options())
            app.state.engine = stack.enter_context(loaded)
            stack.callback(setattr, app.state, "engine", None)
            gc.freeze()  # Each full collection would walk the modules and the model, and stop the event loop meanwhile.
            stack.callback(gc.unfreeze)
        app.state.metrics.watch(app.state.engine)
        if server := uvicorn_server():
            stack.enter_context(drain_on_signal(server, app.state.engine))
            if server.config.timeout_keep_alive == _UVICORNS_KEEP_ALIVE_SECONDS:
                server.config.timeout_keep_alive = KEEP_ALIVE_SECONDS
        yield


async def with_plain_errors(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Run a lifespan. Starlette reports any failed start with a traceback; a StartupError needs only its message."""
    failures: list[Message] = []

    async def hold_failure(message: Message) -> None:
        if message["type"] == "lifespan.startup.failed":
            failures.append(message)
        else:
            await send(message)

    try:
        await app(scope, receive, hold_failure)
    except StartupError as error:
        failures[:] = [{"type": "lifespan.startup.failed", "message": as_variables(str(error))}]
        raise
    finally:
        for failure in failures:
            await send(failure)
