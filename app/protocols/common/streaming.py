"""Responses that are sent piece by piece: server-sent events and NDJSON."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass

from pydantic import BaseModel
from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from app.protocols.common.disconnect import while_connected
from engine import EngineError

KEEP_ALIVE_SECONDS = 10
_UNBUFFERED = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}  # The second is for nginx.

logger = logging.getLogger(__name__)

Item = BaseModel | Mapping[str, object]
Run = Callable[[Callable[[Item], str], Item], Awaitable[str]]
"""Calls a function on an item, here or on a thread."""


@dataclass(frozen=True)
class Framing:
    frame: Callable[[Item], str]
    end: str = ""
    media_type: str = "text/event-stream"


def _data(item: Item) -> str:
    # Python's str.splitlines, which httpx's iter_lines uses, also breaks at these three. JSON leaves them bare.
    text = to_json(item).decode()
    return text.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")


SSE = Framing(lambda item: f"data: {_data(item)}\n\n")
SSE_WITH_DONE = Framing(SSE.frame, end="data: [DONE]\n\n")
NAMED_SSE = Framing(lambda item: f"event: {vars(item)['type']}\n{SSE.frame(item)}")
NDJSON = Framing(lambda item: f"{_data(item)}\n", media_type="application/x-ndjson")


class Stream(StreamingResponse):
    """Ends when its items do or the client leaves. A failure becomes its last item, since the status has been sent."""

    def __init__(
        self,
        items: AsyncIterator[Item],
        framing: Framing,
        failure: Callable[[Exception], BaseModel],
        headers: Mapping[str, str],
        run: Run,
    ) -> None:
        super().__init__(_frames(items, framing, failure, run), 200, {**headers, **_UNBUFFERED}, framing.media_type)
        self._has_comments = framing is not NDJSON

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """On some servers, Starlette's own would notice that the client has left only at the next item."""
        with contextlib.suppress(ClientDisconnect):
            await while_connected(receive, self.stream_response(send))

    async def stream_response(self, send: Send) -> None:
        turn = asyncio.Lock()  # A large item is sent in pieces, and no comment may come between them.

        async def send_in_turn(message: Message) -> None:
            async with turn:
                await send(message)

        pings = asyncio.create_task(self._ping(send_in_turn))
        try:
            await super().stream_response(send_in_turn)
        finally:
            pings.cancel()

    async def _ping(self, send: Send) -> None:
        while self._has_comments:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            await send({"type": "http.response.body", "body": b": ping\n\n", "more_body": True})


async def _frames(
    items: AsyncIterator[Item], framing: Framing, failure: Callable[[Exception], BaseModel], run: Run
) -> AsyncIterator[bytes]:
    try:
        async for item in items:
            yield (await run(framing.frame, item)).encode()
    except Exception as error:
        if not isinstance(error, EngineError):
            logger.exception("A stream failed")
        yield framing.frame(failure(error)).encode()
    if framing.end:
        yield framing.end.encode()
