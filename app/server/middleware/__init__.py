"""What a request must pass before any route sees it. All are pure ASGI, so that routes still see a client leave."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from app.server.middleware.body import BodyGuard
from app.server.middleware.key import KeyGuard
from app.server.middleware.origin import OriginGuard
from app.settings import Settings


def guarded(app: ASGIApp, settings: Settings) -> ASGIApp:
    """Wrap from the inside out: no body is read for a stranger, and a listed origin can read our refusals."""
    app = BodyGuard(app, settings.max_body_mb)
    if settings.api_key:
        app = KeyGuard(app, settings.api_key)  # A foreign page does not know the key, so this covers it too.
    else:
        app = OriginGuard(app, settings.cors_origins, settings.allowed_hosts)
    if settings.cors_origins:
        app = CORSMiddleware(
            app,
            allow_origins=settings.cors_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["*"],
        )
    return app
