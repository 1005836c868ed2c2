"""Limits on a request's body: its size, checked while it is read, and the shape of JSON, checked before parsing."""

import asyncio
import json

import numpy as np
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.protocols.common.errors import error_response, route_path

MAX_DEPTH = 64
MAX_VALUES = 1_000_000
"""Parsing holds the event loop, and a tiny value such as [] takes twenty times its length in memory."""

_BLOCK = 1 << 20
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))


class BodyGuard:
    def __init__(self, app: ASGIApp, max_mb: float) -> None:
        self._app = app
        self._max_bytes = int(max_mb * 2**20)
        self._too_large = f"The request body is over {max_mb:g} MB. Send less, or raise GEMMA_MAX_BODY_MB."

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, path, size = Headers(scope=scope), route_path(scope), 0
        unread: list[Message] = []

        async def limited() -> Message:
            nonlocal size
            if unread:  # Popping lets go of the body: a stream can outlive its upload by minutes.
                return unread.pop()
            message = await receive()
            size += len(message.get("body", b""))
            self._check_size(size)
            return message

        try:
            if (length := headers.get("content-length", "")).isdecimal():
                self._check_size(float(length))
            # An upload for transcription passes through as it comes, and is spooled to disk.
            if not (path.startswith("/v1/audio/") and headers.get("content-type", "").startswith("multipart/")):
                unread.append(await _read_whole(limited))
        except HTTPException as refusal:
            return await error_response(scope, refusal.status_code, refusal.detail)(scope, receive, send)
        if unread and unread[0]["type"] == "http.disconnect":
            return None
        return await self._app(scope, limited, send)

    def _check_size(self, size: float) -> None:
        if size > self._max_bytes:
            raise HTTPException(413, self._too_large)


async def _read_whole(receive: Receive) -> Message:
    """The body as one message, or the disconnect that cut it short."""
    chunks, more = [], True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            return message
        chunks.append(message.get("body", b""))
        more = message.get("more_body", False)
    body = b"".join(chunks)
    chunks.clear()
    if len(body) > _BLOCK:
        await asyncio.to_thread(check_shape, body)
    elif len(body) > MAX_DEPTH:
        check_shape(body)
    return {"type": "http.request", "body": body, "more_body": False}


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
