"""Where log lines go, and the one line that each request gets."""

import logging
import re
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.logging import DefaultFormatter

from app.protocols.common.errors import CLIENT_LEFT
from app.server.metrics import Metrics
from app.settings import as_variables

logger = logging.getLogger("app.requests")

_POLLED = ("/health", "/metrics")
_RESPONSE_ID = re.compile(r"resp_\w+")  # Whoever knows it can read a stored response.


class _Formatter(DefaultFormatter):
    def format(self, record: logging.LogRecord) -> str:
        return as_variables(super().format(record))


def show_logs(level: int = logging.INFO) -> None:
    """Print the app's and the engine's lines in uvicorn's style, unless somebody has already arranged for them."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(levelprefix)s %(message)s"))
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
    logging.getLogger("uvicorn.error").addFilter(_not_of_a_socket)


def _not_of_a_socket(record: logging.LogRecord) -> bool:
    """A WebSocket's lines hold its query and, at the debug level, its headers with the key, and all that is said."""
    return record.levelno > logging.INFO or "websockets" not in Path(record.pathname).parent.parts[-2:]


@dataclass
class TokenCounts:
    """A request's tokens, for its line in the log. Routes find it at `request.state.token_counts`."""

    prompt: int = 0
    cached: int = 0
    completion: int = 0

    def add(self, prompt: int, cached: int, completion: int) -> None:
        self.prompt += prompt
        self.cached += cached
        self.completion += completion

    def __str__(self) -> str:
        counts = f" prompt_tokens={self.prompt} cached_tokens={self.cached} completion_tokens={self.completion}"
        return counts if self.prompt else ""


class RequestLog:
    """Gives a request its id, and logs and counts it when it ends.

    It logs no prompt, reply, header or query, and no refusal's message, which may quote any of them.
    """

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        # The id is always ours: the engine aborts by id, so two requests must never share one.
        request_id = scope.setdefault("state", {})["request_id"] = uuid.uuid4().hex
        token_counts = scope["state"]["token_counts"] = TokenCounts()
        started, status, sent, left = time.monotonic(), CLIENT_LEFT, False, False

        async def receive_and_watch() -> Message:
            nonlocal left
            message = await receive()
            left = left or (message["type"] == "http.disconnect" and not sent)
            return message

        async def send_with_id(message: Message) -> None:
            nonlocal status, sent
            if message["type"] == "websocket.accept":
                status = 101
            elif message["type"].endswith("http.response.start"):
                status = CLIENT_LEFT if left else message["status"]
                message.setdefault("headers", [])
                MutableHeaders(scope=message).update({"x-request-id": request_id, "x-content-type-options": "nosniff"})
            elif message["type"].endswith("http.response.body") and not message.get("more_body"):
                sent = True
            await send(message)

        try:
            return await self._app(scope, receive_and_watch, send_with_id)
        finally:
            seconds, method = time.monotonic() - started, scope.get("method", "GET")
            self._metrics.count_request(method, getattr(scope.get("route"), "path", "other"), status, seconds)
            logger.log(
                logging.DEBUG if scope["path"] in _POLLED and status == 200 else logging.INFO,
                "%s %s %d %.0fms id=%s client=%s%s%s%s%s",
                method[:20],
                quote(_RESPONSE_ID.sub("resp_...", scope["path"][:200]), errors="replace"),
                status,
                seconds * 1000,
                request_id,
                quote((scope.get("client") or "-")[0][:60], safe=":"),
                token_counts,
                scope["state"].get("reason", ""),
                _callers_id(scope),
                " disconnected" if left else "",
            )


def _callers_id(scope: Scope) -> str:
    """A proxy's own id for the request, so that its log and ours can be joined."""
    given = Headers(scope=scope).get("x-request-id", "")
    return f" caller_id={given}" if re.fullmatch(r"[\w.:-]{1,128}", given, re.ASCII) else ""
