"""Hangs up on a client that has stopped reading.

ASGI cannot drop a connection, and uvicorn closes one only after its buffer is sent. So this reaches for the transport.
"""

import asyncio
from collections.abc import Iterator

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_PIECE = 256 << 10


class StallGuard:
    """It must be the outermost, which gets uvicorn's own `send`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        transport = getattr(getattr(send, "__self__", None), "transport", None)
        if transport is None:
            return await self._app(scope, receive, send)
        seconds = scope["app"].state.models.config.stalled_client_seconds
        # Each send then waits until the one before it has left the process. With 0, TLS would wait forever.
        transport.set_write_buffer_limits(high=1, low=0)

        async def send_or_hang_up(message: Message) -> None:
            for piece in _pieces(message):
                if scope["type"] == "http" and not _unsent(transport):
                    await send(piece)  # It has nothing to wait for, so most tokens need no timer.
                    continue
                timer = asyncio.get_running_loop().call_later(seconds, transport.abort)
                try:
                    await send(piece)
                finally:
                    timer.cancel()

        await self._app(scope, receive, send_or_hang_up)
        if scope["type"] == "websocket" and _unsent(transport):
            transport.abort()
        return None


def _unsent(transport: asyncio.WriteTransport) -> int:
    try:
        return transport.get_write_buffer_size()
    except AttributeError:  # asyncio's TLS transport, once its connection is lost.
        return 0


def _pieces(message: Message) -> Iterator[Message]:
    """uvicorn would buffer a long body whole, after its request had ended and stopped being counted."""
    body = message.get("body", b"")
    if len(body) <= _PIECE:
        yield message
        return
    for start in range(0, len(body), _PIECE):
        yield {**message, "body": body[start : start + _PIECE], "more_body": True}
    yield {**message, "body": b""}
