"""A server inside this process, for a command that was given none."""

import contextlib
import secrets
import socket
import threading
from collections.abc import Iterator
from dataclasses import replace

import httpx
import uvicorn

from app.factory import create_app
from app.server.lifespan import KEEP_ALIVE_SECONDS
from app.settings import Settings
from engine import Engine


@contextlib.contextmanager
def own_server(settings: Settings, any_path: bool) -> Iterator[tuple[httpx.URL, str]]:
    """Its address and its key. With `any_path`, requests may name any file unless GEMMA_MEDIA_DIR confines them."""
    key = secrets.token_urlsafe()  # Other users of this machine can reach the port.
    settings = settings.model_copy(update={"api_key": key, "max_body_mb": 4096})  # The user's own files need no guard.
    options = replace(settings.options(), allow_any_path=any_path)
    with Engine.load(options) as engine, socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        app = create_app(settings, engine)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_keep_alive=KEEP_ALIVE_SECONDS))
        thread = threading.Thread(target=server.run, args=([listener],), name="server", daemon=True)
        address = httpx.URL(scheme="http", host="127.0.0.1", port=listener.getsockname()[1])
        thread.start()
        try:
            yield address, key
        finally:
            engine.abort(None)
            server.should_exit = True
            thread.join()
