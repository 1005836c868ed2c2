"""Limits on a request's body: its size, checked while it is read, and the shape of JSON, checked before parsing."""

import asyncio
import json

import numpy as np
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.errors import error_response
from app.guards.paths import route_path

MAX_DEPTH = 64
MAX_VALUES = 1_000_000
"""Parsing holds the event loop, and a tiny value such as [] takes twenty times its length in memory."""

_BLOCK = 1 << 20
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


class _Refusal(Exception):
    """A status and a message."""


class BodyGuard:
    def __init__(self, app: ASGIApp, max_mb: float) -> None:
        self._app = app
        self._max_bytes = int(max_mb * 2**20)
        self._too_large = f"The request body is over {max_mb:g} MB. Send less, or raise GEMMA_MAX_BODY_MB."

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            # A list, so that handing the body on lets go of it: a stream can outlive its upload by minutes.
            unread = [await self._read(Headers(scope=scope), receive)]
        except _Refusal as refusal:
            return await error_response(route_path(scope), *refusal.args)(scope, receive, send)
        if unread[0]["type"] == "http.disconnect":
            return None

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(scope, replay, send)

    async def _read(self, headers: Headers, receive: Receive) -> Message:
        """The whole body as one message, or the disconnect that cut it short."""
        length = headers.get("content-length", "")
        if length.isdecimal() and float(length) > self._max_bytes:
            raise _Refusal(413, self._too_large)
        chunks, size, more = [], 0, True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                return message
            chunks.append(message.get("body", b""))
            size, more = size + len(chunks[-1]), message.get("more_body", False)
            if size > self._max_bytes:
                raise _Refusal(413, self._too_large)
        body = b"".join(chunks)
        chunks.clear()
        if size > _BLOCK:
            await asyncio.to_thread(_check_shape, body)
        elif size > MAX_DEPTH:
            _check_shape(body)
        return {"type": "http.request", "body": body, "more_body": False}


def _check_shape(body: bytes) -> None:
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
            raise _Refusal(400, f"The JSON is nested more than {MAX_DEPTH} levels deep. Flatten it.")
        depth, values = depth + int(steps.sum()), values + int((opens | (block == ord(","))).sum())
        if values > MAX_VALUES:
            raise _Refusal(413, f"The JSON holds more than {MAX_VALUES:,} values. Split the request.")
