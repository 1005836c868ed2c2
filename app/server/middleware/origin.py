"""Keeps web pages elsewhere from driving a server that has no key.

CORS only stops a page from reading the answer; a form, a plain-text POST or a WebSocket still goes through. And a page
whose own name is re-pointed at this machine (DNS rebinding) is not cross-origin at all. So a browser's request must
come from this origin, under a name that a stranger cannot own. Programs other than browsers are not checked: they can
send anything.
"""

import fnmatch
import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from app.protocols.common.errors import error_response, route_path
from app.web import asks_for_page

_PRIVATE_NAMES = ("*.localhost", "*.local", "*.internal", "*.lan", "*.home", "*.home.arpa", "*.localdomain")


class OriginGuard:
    def __init__(self, app: ASGIApp, origins: tuple[str, ...], hosts: tuple[str, ...]) -> None:
        self._app = app
        self._origins = origins
        self._hosts = (*hosts, *_PRIVATE_NAMES, socket.gethostname().lower())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A link from anywhere may open the chat page or /docs.
        public = scope["type"] == "http" and (asks_for_page(scope) or route_path(scope) == "/docs")
        checked = not public and scope["type"] != "lifespan"
        if checked and (objection := self._objection(Headers(scope=scope))):
            return await error_response(scope, 403, objection)(scope, receive, send)
        return await self._app(scope, receive, send)

    def _objection(self, headers: Headers) -> str | None:
        origin, site, host = headers.get("origin"), headers.get("sec-fetch-site"), headers.get("host", "")
        if "*" in self._origins or origin in self._origins:
            return None
        foreign = (
            f"A page on {origin[:200] if origin else 'another origin'} may not use this server. "
            "If it is yours, list its origin in GEMMA_CORS_ORIGINS."
        )
        # Pages cannot forge this header. Browsers send it only to loopback names and over TLS, where rebinding fails.
        if site == "same-origin" or (site == "none" and origin is None):
            return None
        if site is not None:
            return foreign
        if origin is None:  # Not a browser, or a browser's GET over plain HTTP.
            agent = headers.get("user-agent", "")
            return self._stranger(_address(host)[0]) if agent.startswith("Mozilla/") and "Shell/" not in agent else None

        scheme, _, rest = origin.partition("://")
        name, port = _address(rest)
        # A foreign page cannot set X-Forwarded-Host without a preflight, which is refused here. Proxies drop ports.
        targets = (_address(host), _address(headers.get("x-forwarded-host", "").partition(",")[0].strip()))
        if not name or not any(target in ((name, port), (name, None)) for target in targets):
            return foreign
        return None if scheme == "https" else self._stranger(name)

    def _stranger(self, name: str) -> str | None:
        if "." not in name or _is_address(name) or any(fnmatch.fnmatchcase(name, known) for known in self._hosts):
            return None
        return (
            f"A browser may not reach this server as {name[:200]} over plain HTTP, which guards against DNS "
            "rebinding. Add the name to GEMMA_ALLOWED_HOSTS, or set GEMMA_API_KEY."
        )


def _address(authority: str) -> tuple[str, int | None]:
    try:
        parts = urlsplit(f"//{authority}")
        return parts.hostname or "", parts.port
    except ValueError:
        return "", None


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
