"""The HTTP client of `run`, `transcribe` and `batch`."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote

import httpx
from httpx_sse import EventSource, SSEError

from app.cli.terminal import CommandError, remark
from app.protocols.common.headers import NOTICE_HEADER
from engine import plain_name

LOOPBACK = ("127.0.0.1", "localhost", "::1")


class ServerError(CommandError):
    """The fault is not this request's: every other one would meet it too."""


class Connection:
    def __init__(self, url: httpx.URL, key: str | None, setting: str = "--url") -> None:
        """`setting` is where the user gave the URL, for messages."""
        self.url, self.setting = url, setting
        self.model: str | None = None
        """The name that requests ask for. Without one, the server's main model answers."""
        self._names: dict[str, str] = {}
        self.client_options: dict[str, Any] = {
            "base_url": url,
            "headers": {"authorization": f"Bearer {key}"} if key else {},
            "timeout": httpx.Timeout(None, connect=10),  # A reply may take any time.
            "limits": httpx.Limits(max_connections=None, keepalive_expiry=2),  # uvicorn may close after 5 s.
            "verify": url.scheme == "https",  # Certificates take long to load, and no redirect is followed.
            "trust_env": url.host not in LOOPBACK,  # A proxy cannot reach this machine's own ports.
        }

    def models(self) -> dict[str, str]:
        """Their fingerprints by name, with the main one first. Models that share a name count as one.

        One that is not loaded has none.
        """
        with httpx.Client(**self.client_options) as http, self.reaching():
            reply = http.get("/v1/models")
        models: dict[str, str] = {}
        try:
            for card in reply.json()["data"]:
                models[card["id"]] = models.get(card["id"], "") + card.get("fingerprint", "")
                self._names |= {plain_name(alias): card["id"] for alias in card.get("aliases", ())}
        except (ValueError, LookupError, TypeError):
            raise ServerError(str(self.refusal(reply))) from None
        return models

    def served_as(self, name: str, models: Iterable[str]) -> str | None:
        """The one of `models()` that a name or a hub id selects."""
        wanted = plain_name(name)
        return next((model for model in models if plain_name(model) == wanted), self._names.get(wanted))

    def loaded_fingerprint(self, model: str) -> str:
        """It loads the model. Empty if that fails, as the model's requests then do, each with the reason."""
        with httpx.Client(**self.client_options) as http, self.reaching():
            reply = http.get(f"/v1/models/{quote(model)}")
        return str(reply.json().get("fingerprint", "")) if reply.is_success else ""

    def choose(self, model: str) -> None:
        """The server would give a name that it does not know to its main model."""
        if not self.served_as(model, served := self.models()):
            raise ServerError(f"{self.url} has no model named {model}. Give --model one of: {', '.join(served)}.")
        self.model = model

    def with_model(self, body: dict[str, Any]) -> dict[str, Any]:
        return body | {"model": self.model} if self.model else body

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
                raise ServerError(f"{reply.url} did not answer with an event stream. Check {self.setting}.") from error

    @contextlib.contextmanager
    def reaching(self) -> Iterator[None]:
        try:
            yield
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise ServerError(
                f"Cannot reach {self.url}: {error}. Start the server there, or remove {self.setting} to load the "
                "model here."
            ) from error
        except httpx.RequestError as error:
            raise ServerError(f"The connection to {self.url} broke. Is the server still running?") from error

    def refusal(self, reply: httpx.Response) -> CommandError:
        if reply.status_code == 401:
            return ServerError(f"{self.url} needs an API key. Set GEMMA_API_KEY to that server's key.")
        try:
            return CommandError(reply.json()["error"]["message"])
        except (ValueError, LookupError, TypeError):
            return CommandError(
                f"{reply.url} answered {reply.status_code} {reply.reason_phrase}. Check {self.setting}."
            )


def server_root(text: str, setting: str) -> httpx.URL:
    """People paste what their OpenAI client has, which ends in /v1, and leave the scheme out."""
    with contextlib.suppress(httpx.InvalidURL):
        url = httpx.URL((text if "://" in text else f"http://{text}").rstrip("/").removesuffix("/v1"))
        if url.scheme in ("http", "https") and url.host and (url.port or 0) < 2**16:
            return url
    raise ServerError(f"{setting} is {text!r}. Give the server's address, such as http://localhost:8000.")
