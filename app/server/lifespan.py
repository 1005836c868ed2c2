"""Start-up and shutdown: the main model is loaded before the port opens, and closed after the last request."""

import asyncio
import contextlib
import gc
import ipaddress
import logging
from collections.abc import AsyncIterator

import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.manager import ModelManager
from app.server.signals import drain_on_signal, exit_on_signal, uvicorn_server
from app.settings import as_variables
from engine import Engine, Memo, Options, PoolingEngine, StartupError, prepare_listed

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 75
"""Clients reuse an idle connection for 5 s and proxies for 60 s. To close it first would race with a request."""
_UVICORNS_KEEP_ALIVE_SECONDS = 5


@contextlib.asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with contextlib.AsyncExitStack() as stack:
        if given := app.state.engine:
            pooling, main, memo = given, given, None
        else:
            gc.freeze()  # Each full collection would walk all modules, and stop the event loop meanwhile.
            stack.callback(gc.unfreeze)
            with exit_on_signal():
                pooling, main = await asyncio.to_thread(_load, app.state.settings.options(), memo := Memo())
            stack.callback(pooling.close)
        models = app.state.models = ModelManager(main, pooling, app.state.metrics, memo)
        del main  # It may be unloaded.
        stack.push_async_callback(models.close)
        app.state.metrics.watch(models)
        if server := uvicorn_server():
            stack.enter_context(drain_on_signal(server, models))
            stack.callback(asyncio.create_task(_announce(server)).cancel)
            if server.config.timeout_keep_alive == _UVICORNS_KEEP_ALIVE_SECONDS:
                server.config.timeout_keep_alive = KEEP_ALIVE_SECONDS
        yield


def _load(options: Options, memo: Memo) -> tuple[PoolingEngine, Engine]:
    engines = Engine.load_apart(options, memo)
    for name in options.config.models:
        prepare_listed(options.of_listed(name))
    return engines


async def _announce(server: uvicorn.Server) -> None:
    """uvicorn binds its port only after start-up, and has no hook for that."""
    while not server.started:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    address = server.servers[0].sockets[0].getsockname()
    if not isinstance(address, tuple):  # A Unix socket.
        return
    host = "localhost" if ipaddress.ip_address(address[0]).is_unspecified else address[0]
    root = f"{'https' if server.config.is_ssl else 'http'}://{f'[{host}]' if ':' in host else host}:{address[1]}"
    logger.info("Ready. Chat at %s/", root)
    for clients, path in (("OpenAI", "/v1"), ("Anthropic", ""), ("Ollama", "")):
        logger.info("  %-32s %s%s", f"Base URL for {clients} clients:", root, path)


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
