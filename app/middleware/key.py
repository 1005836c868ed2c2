"""GEMMA_API_KEY."""

import hashlib
import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from app.errors import error_response, route_path
from app.web import asks_for_page


class KeyGuard:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._digest = _digest(key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or asks_for_page(scope) or route_path(scope) == "/health":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        # Either header will do: some clients fill the one that they do not use with a placeholder.
        offered = [key for key in (token if scheme.lower() == "bearer" else "", headers.get("x-api-key")) if key]
        if any(hmac.compare_digest(_digest(key.strip()), self._digest) for key in offered):
            return await self._app(scope, receive, send)
        fault = "The API key is wrong." if offered else "This server needs an API key."
        mend = "Send the value of GEMMA_API_KEY as 'Authorization: Bearer KEY' or 'X-API-Key: KEY'."
        response = error_response(route_path(scope), 401, f"{fault} {mend}")
        response.headers["www-authenticate"] = "Bearer"
        return await response(scope, receive, send)


def _digest(key: str) -> bytes:
    """Digests have one length, so comparing them does not even give away the key's."""
    return hashlib.sha256(key.encode()).digest()
