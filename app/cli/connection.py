"""How `run`, `transcribe` and `batch` reach the model: over HTTP, at a given URL or at a server inside this process."""

import contextlib
import secrets
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any

import httpx
import uvicorn
from httpx_sse import EventSource, SSEError

from app.factory import create_app
from app.protocols.common.exchange import NOTICE_HEADER
from app.server.lifespan import KEEP_ALIVE_SECONDS
from app.settings import Settings
from engine import Engine

LOOPBACK = ("127.0.0.1", "localhost", "::1")


class CommandError(Exception):
    """Its message is all that the user needs to see."""


def remark(text: str) -> None:
    """Standard output is for results alone."""
    print(printable(text), file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """A terminal obeys control characters, and a model repeats what a file tells it to."""
    return text.translate({code: "\ufffd" for code in (*range(32), *range(127, 160)) if code not in (9, 10)} | {13: ""})


class Connection:
    def __init__(self, url: httpx.URL, key: str | None) -> None:
        self.url = url
        self.client_options: dict[str, Any] = {
            "base_url": url,
            "headers": {"authorization": f"Bearer {key}"} if key else {},
            "timeout": httpx.Timeout(None, connect=10),  # A reply may take any time.
            "limits": httpx.Limits(max_connections=None, keepalive_expiry=2),  # uvicorn may close after 5 s.
            "trust_env": url.host not in LOOPBACK,  # A proxy cannot reach this machine's own ports.
        }

    def events(self, path: str, **request: Any) -> Iterator[dict[str, Any]]:
        """POST, and read the server-sent events of the reply."""
        with (
            httpx.Client(**self.client_options) as http,
            self.reaching(),
            http.stream("POST", path, **request) as reply,
        ):
            if not reply.is_success:
                reply.read()
                raise self.refusal(reply)
            if notice := reply.headers.get(NOTICE_HEADER):
                remark(notice)
            try:
                for message in EventSource(reply).iter_sse():
                    if not message.data.startswith("{"):  # Such as [DONE].
                        continue
                    event = message.json()
                    if "error" in event:
                        raise CommandError(event["error"]["message"])
                    yield event
            except SSEError as error:
                raise CommandError(f"{reply.url} did not answer with an event stream. Check --url.") from error

    @contextlib.contextmanager
    def reaching(self) -> Iterator[None]:
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise CommandError(
                f"Cannot reach {self.url}: {error}. Start the server there, or leave --url out to load the model here."
            ) from error
        except httpx.RequestError as error:
            raise CommandError(f"The connection to {self.url} broke. Is the server still running?") from error

    def refusal(self, reply: httpx.Response) -> CommandError:
        if reply.status_code == 401:
            return CommandError(f"{self.url} wants its key. Set GEMMA_API_KEY to it.")
        try:
            return CommandError(reply.json()["error"]["message"])
        except (ValueError, LookupError, TypeError):
            return CommandError(f"{reply.url} answered {reply.status_code} {reply.reason_phrase}. Check --url.")


@contextlib.contextmanager
def connect(settings: Settings, url: str | None) -> Iterator[Connection]:
    if url is not None:
        yield Connection(_root(url), settings.api_key)
        return
    if sys.stderr.isatty():
        remark(f"Loading {settings.model} ...")
    # Other users of this machine can reach the port, hence the key. The user's own files need no guard on their size.
    settings = settings.model_copy(update={"api_key": secrets.token_urlsafe(), "max_body_mb": 4096})
    with Engine.load(settings.options()) as engine, socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        app = create_app(settings, engine)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_keep_alive=KEEP_ALIVE_SECONDS))
        thread = threading.Thread(target=server.run, args=([listener],), name="server", daemon=True)
        address = httpx.URL(scheme="http", host="127.0.0.1", port=listener.getsockname()[1])
        thread.start()
        try:
            yield Connection(address, settings.api_key)
        finally:
            engine.abort(None)
            server.should_exit = True
            thread.join()


def _root(text: str) -> httpx.URL:
    """People paste what their OpenAI client has, which ends in /v1, and leave the scheme out."""
    with contextlib.suppress(httpx.InvalidURL):
        url = httpx.URL((text if "://" in text else f"http://{text}").rstrip("/").removesuffix("/v1"))
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16:
            return url
    raise CommandError(f"--url is {text!r}. Give the server's address, such as http://localhost:8000.")
