"""Stops work for a client that has left."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive

T = TypeVar("T")


async def while_connected(receive: Receive, work: Awaitable[T]) -> T:
    """Await `work`, but cancel it and raise ClientDisconnect if the client leaves first."""
    working = asyncio.ensure_future(work)
    leaving = asyncio.ensure_future(_cancel_on_disconnect(receive, working))
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        working.cancel()
    if not working.done() or (working.cancelled() and leaving.done()):
        raise ClientDisconnect
    return working.result()


async def _cancel_on_disconnect(receive: Receive, working: asyncio.Future[T]) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    working.cancel()  # At once, or a stream would first write its whole backlog to nobody.
