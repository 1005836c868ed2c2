"""Where log lines go, and the one line that each request gets."""

import logging
import re
import time
import uuid
from urllib.parse import quote

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.logging import DefaultFormatter

from app.errors import CLIENT_LEFT
from app.metrics import Metrics

logger = logging.getLogger("app.requests")

_POLLED = ("/health", "/metrics")


def show_logs(level: int = logging.INFO) -> None:
    """Print the app's and the engine's lines in uvicorn's style, unless somebody has already arranged for them."""
    handler = logging.StreamHandler()
    handler.setFormatter(DefaultFormatter("%(levelprefix)s %(message)s"))
    for name in ("app", "engine"):
        ours = logging.getLogger(name)
        if not ours.hasHandlers():
            ours.addHandler(handler)
            ours.setLevel(level)
            ours.propagate = False


def take_over_from_uvicorn() -> None:
    """Follow its --log-level and --no-access-log. Its own access line would be a second one, with the query in it."""
    show_logs(logging.getLogger("uvicorn.error").level or logging.INFO)
    access = logging.getLogger("uvicorn.access")
    logger.disabled = not access.hasHandlers()
    access.disabled = True


class RequestLog:
    """Gives a request its id, and logs and counts it when it ends. Of the client's own text it logs only the path."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        # The id is always ours: the engine aborts by id, so two requests must never share one.
        request_id = scope.setdefault("state", {})["request_id"] = uuid.uuid4().hex
        started, status, sent, left = time.monotonic(), CLIENT_LEFT, False, False

        async def receive_and_watch() -> Message:
            nonlocal left
            message = await receive()
            left = left or (message["type"] == "http.disconnect" and not sent)
            return message

        async def send_with_id(message: Message) -> None:
            nonlocal status, sent
            if message["type"] == "http.response.start":
                status = CLIENT_LEFT if left else message["status"]
                message.setdefault("headers", [])
                MutableHeaders(scope=message).update({"x-request-id": request_id, "x-content-type-options": "nosniff"})
            elif not message.get("more_body"):
                sent = True
            await send(message)

        try:
            return await self._app(scope, receive_and_watch, send_with_id)
        finally:
            seconds = time.monotonic() - started
            self._metrics.count_request(scope["method"], getattr(scope.get("route"), "path", "other"), status, seconds)
            logger.log(
                logging.DEBUG if scope["path"] in _POLLED and status == 200 else logging.INFO,
                "%s %s %d %.0fms id=%s client=%s%s%s",
                scope["method"][:20],
                quote(scope["path"][:200], errors="replace"),
                status,
                seconds * 1000,
                request_id,
                quote((scope.get("client") or "-")[0][:60], safe=":"),
                _callers_id(scope),
                " disconnected" if left else "",
            )


def _callers_id(scope: Scope) -> str:
    """A proxy's own id for the request, so that its log and ours can be joined."""
    given = Headers(scope=scope).get("x-request-id", "")
    return f" caller_id={given}" if re.fullmatch(r"[\w.:-]{1,128}", given, re.ASCII) else ""
