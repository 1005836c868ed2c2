"""GEMMA_API_KEY."""

import base64
import contextlib
import hashlib
import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from app.protocols.common.errors import error_response, route_path
from app.web import asks_for_page


class KeyGuard:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._digest = _digest(key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        public = scope["type"] == "http" and (asks_for_page(scope) or route_path(scope) == "/health")
        if public or scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        # Either header will do: some clients fill the one that they do not use with a placeholder.
        offered = [key for key in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key")) if key]
        offered += filter(None, map(_in_subprotocol, scope.get("subprotocols", ())))
        if any(hmac.compare_digest(_digest(key.strip()), self._digest) for key in offered):
            return await self._app(scope, receive, send)
        fault = "The API key is wrong." if offered else "This server needs an API key."
        fix = "Send the value of GEMMA_API_KEY as 'Authorization: Bearer KEY' or 'X-API-Key: KEY'."
        response = error_response(scope, 401, f"{fault} {fix}")
        response.headers["www-authenticate"] = "Bearer"
        return await response(scope, receive, send)


def _in_subprotocol(name: str) -> str | None:
    """A browser cannot set a WebSocket's headers. The second form is for keys with spaces or punctuation."""
    form, _, key = name.partition(".")
    if form == "api-key-base64url":
        with contextlib.suppress(ValueError):
            return base64.urlsafe_b64decode(key + "==").decode()
    return key if form == "openai-insecure-api-key" else None


def _digest(key: str) -> bytes:
    """Digests have one length, so comparing them does not even give away the key's."""
    return hashlib.sha256(key.encode()).digest()
