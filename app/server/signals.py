"""What SIGTERM and Ctrl+C do.

Left alone, uvicorn ignores them during start-up, and afterwards waits for every connection without limit before it
tells the application. `uvicorn app:app` offers no hook for either, so we replace its handlers.
"""

import asyncio
import contextlib
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

import uvicorn

from app.manager import ModelManager

logger = logging.getLogger(__name__)

FAREWELL_SECONDS = 2
"""How long clients get to read their last event, once the engine has given up on their requests."""
EXIT_SECONDS = 3
"""How long after that SIGTERM waits for threads. Python joins them at exit, and one may be fetching a slow URL."""


def uvicorn_server() -> uvicorn.Server | None:
    """The one that handles the signals. None if whoever embeds the app does."""
    server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    return server if isinstance(server, uvicorn.Server) else None


@contextlib.contextmanager
def exit_on_signal() -> Iterator[None]:
    """A thread in a download or in ONNX Runtime cannot be interrupted, and at start-up there is nothing to finish."""
    with _handling(lambda number, _: os._exit(128 + number)):
        yield


@contextlib.contextmanager
def drain_on_signal(server: uvicorn.Server, models: ModelManager) -> Iterator[None]:
    loop, seconds = asyncio.get_running_loop(), models.config.shutdown_seconds

    def hang_up() -> None:
        """A client that has stopped reading or sending would keep its connection, and so the process, for ever."""
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        loop.call_later(0.5, hang_up)

    def stop(number: int) -> None:
        if not server.should_exit:
            server.should_exit = True
            models.drain()
            logger.info("Running requests have %g s to finish. Press Ctrl+C again to end them now.", seconds)
            loop.call_later(seconds + FAREWELL_SECONDS, hang_up)
            if number == signal.SIGTERM:
                timer = threading.Timer(seconds + FAREWELL_SECONDS + EXIT_SECONDS, _exit_now)
                timer.daemon = True
                timer.start()
        elif number == signal.SIGINT and loop.time() > arrivals[0] + 0.25:  # A launcher may pass one Ctrl+C on again.
            for engine in models.engines:
                engine.abort(None)
            hang_up()

    arrivals: list[float] = []

    def handle(number: int, _: FrameType | None) -> None:
        arrivals.append(loop.time())
        loop.call_soon_threadsafe(stop, number)  # The interrupted code may hold one of the engine's locks.

    with _handling(handle):
        yield


def _exit_now() -> None:
    logger.warning("Exiting without waiting for work that cannot be interrupted, such as an encoder's run.")
    os._exit(0)


@contextlib.contextmanager
def _handling(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    numbers = uvicorn.server.HANDLED_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
