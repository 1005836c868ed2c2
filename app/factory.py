"""Puts the application together."""

from typing import Any

from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send

from app import web
from app.protocols import registry
from app.protocols.common import errors
from app.protocols.common.router import failures
from app.server import health, metrics
from app.server.lifespan import lifespan, with_plain_errors
from app.server.logs import RequestLog, take_over_from_uvicorn
from app.server.middleware import guarded
from app.server.middleware.stalls import StallGuard
from app.settings import Settings
from app.version import version
from engine import Engine


class _Application(FastAPI):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await with_plain_errors(super().__call__, scope, receive, send)
        else:
            await super().__call__(scope, receive, send)

    def build_middleware_stack(self) -> ASGIApp:
        """Starlette calls this at start-up. Ours go outside its own, so that even a 500 has an id and CORS headers."""
        if self.state.engine is None:
            take_over_from_uvicorn()
        self.state.settings = self.state.settings or Settings.read()
        routes = guarded(super().build_middleware_stack(), self.state.settings)
        return StallGuard(RequestLog(routes, self.state.metrics))

    def openapi(self) -> dict[str, Any]:
        schema = super().openapi()
        schema.setdefault("components", {})["securitySchemes"] = {
            "bearer": {"type": "http", "scheme": "bearer", "description": "GEMMA_API_KEY, if it is set."},
            "header": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
        }
        schema["security"] = [{}, {"bearer": []}, {"header": []}]
        return schema


def create_app(settings: Settings | None = None, engine: Engine | None = None) -> FastAPI:
    """At start-up the app reads its settings and loads an engine, unless given them. A given engine is not closed."""
    app = _Application(
        title="gemma-server",
        summary="Text, images, audio and video in, tokens out.",
        version=version(),
        lifespan=lifespan,
        redoc_url=None,
    )
    app.state.settings, app.state.engine, app.state.metrics = settings, engine, metrics.Metrics()
    app.state.sockets = set()
    app.state.protocol_at, app.state.advice_for = registry.protocol_at, registry.advice_for
    errors.install(app)
    for protocol in registry.PROTOCOLS:
        for router in protocol.routers:
            app.include_router(router, tags=[protocol.name], responses=failures(protocol.error))
    for router in (health.router, metrics.router, web.router):
        app.include_router(router)
    return app
