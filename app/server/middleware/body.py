"""Limits on a request's body: size and pace, checked while it is read, and JSON's shape, checked before parsing."""

import asyncio
import io
import json

import numpy as np
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.protocols.common.errors import error_response, route_path
from app.protocols.common.memory import ALL_LARGE_BYTES, ALL_SMALL_BYTES, SMALL_BYTES, Budget, Holding, off_loop
from engine import Overloaded

MAX_DEPTH = 64
MAX_VALUES = 1_000_000
"""Parsing holds the event loop, and a tiny value such as [] takes twenty times its length in memory."""
PATIENCE_SECONDS = 30.0
"""How far an upload may fall behind the slowest pace."""
SLOWEST_BYTES_A_SECOND = 4096

_BLOCK = 1 << 20
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


class BodyGuard:
    def __init__(self, app: ASGIApp, max_mb: float) -> None:
        self._app = app
        self._max_bytes = int(max_mb * 2**20)
        self._budgets = Budget(ALL_SMALL_BYTES), Budget(max(ALL_LARGE_BYTES, 4 * self._max_bytes))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        holding = scope.setdefault("state", {})["holding"] = Holding(*self._budgets)
        try:
            return await self._serve(scope, _Upload(receive, self._max_bytes), send, holding)
        finally:
            holding.release()

    async def _serve(self, scope: Scope, upload: "_Upload", send: Send, holding: Holding) -> None:
        headers = Headers(scope=scope)
        # An upload for transcription passes through as it comes, and is spooled to disk.
        spooled = route_path(scope).startswith("/v1/audio/") and headers.get("content-type", "").startswith(
            "multipart/"
        )
        try:
            if (length := headers.get("content-length", "")).isdecimal():
                upload.check_size(float(length))
            if not spooled and not await upload.read_whole(holding):
                return None
        except HTTPException as refusal:
            response = error_response(scope, refusal.status_code, refusal.detail)
            response.headers.update(refusal.headers or {})
        except Overloaded as refusal:
            response = error_response(scope, 503, str(refusal))
        else:
            return await self._app(scope, upload.receive, send)
        return await response(scope, upload.receive, send)


class _Upload:
    def __init__(self, receive: Receive, max_bytes: int) -> None:
        self._receive, self._max_bytes = receive, max_bytes
        self._size, self._more = 0, True
        self._patience = PATIENCE_SECONDS
        self._unread: list[Message] = []

    def check_size(self, size: float) -> None:
        if size > self._max_bytes:
            limit = f"{self._max_bytes / 2**20:.4g} MB"
            raise HTTPException(413, f"The request body is over {limit}. Send less, or raise GEMMA_MAX_BODY_MB.")

    async def receive(self) -> Message:
        if self._unread:  # Popping lets go of the body: a stream can outlive its upload by minutes.
            return self._unread.pop()
        if not self._more:
            return await self._receive()
        clock = asyncio.get_running_loop().time
        deadline = clock() + self._patience
        try:
            async with asyncio.timeout_at(deadline):
                message = await self._receive()
        except TimeoutError:
            reason = f"The request body stopped, or came slower than {SLOWEST_BYTES_A_SECOND} bytes a second."
            raise HTTPException(408, f"{reason} Send it again.", {"Connection": "close"}) from None
        size, self._more = len(message.get("body", b"")), message.get("more_body", False)
        self._patience = min(PATIENCE_SECONDS, deadline - clock() + size / SLOWEST_BYTES_A_SECOND)
        self._size += size
        self.check_size(self._size)
        return message

    async def read_whole(self, holding: Holding) -> bool:
        """The next `receive` gives the body as one message. False if the client left."""
        with io.BytesIO() as buffer:
            while self._more:
                message = await self.receive()
                if message["type"] == "http.disconnect":
                    return False
                holding.add(buffer.write(message.get("body", b"")))
            body = buffer.getvalue()
        if len(body) > SMALL_BYTES:
            await off_loop(len(body), check_shape, body)
        elif len(body) > MAX_DEPTH:
            check_shape(body)
        self._unread.append({"type": "http.request", "body": body, "more_body": False})
        return True


def check_shape(body: bytes) -> None:
    """The content decides whether this is JSON, since `curl -d` and others label it as anything."""
    if (encoding := json.detect_encoding(body)) != "utf-8":
        body = body.decode(encoding, errors="replace").encode()
    if not body.lstrip().startswith((b"[", b"{")):
        return
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    quoted, depth, values = False, 0, 0
    for start in range(0, len(marks), _BLOCK):
        block = np.frombuffer(marks[start : start + _BLOCK], np.uint8)
        inside = np.logical_xor.accumulate(block == ord('"')) ^ quoted
        quoted, block = bool(inside[-1]), block[~inside]
        opens, closes = (block == ord("[")) | (block == ord("{")), (block == ord("]")) | (block == ord("}"))
        steps = opens.astype(np.int8) - closes
        if depth + steps.cumsum().max(initial=0) > MAX_DEPTH:
            raise HTTPException(400, f"The JSON is nested more than {MAX_DEPTH} levels deep. Flatten it.")
        depth, values = depth + int(steps.sum()), values + int((opens | (block == ord(","))).sum())
        if values > MAX_VALUES:
            raise HTTPException(413, f"The JSON holds more than {MAX_VALUES:,} values. Split the request.")
