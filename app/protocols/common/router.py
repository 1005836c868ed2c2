"""Routers whose JSON bodies are read strictly and off the event loop, and whose errors and streams are documented."""

import codecs
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.params import Form
from fastapi.routing import APIRoute
from pydantic import BaseModel

from app.protocols.common.errors import ErrorBody, validated
from app.protocols.common.memory import INLINE_BYTES, off_loop
from app.protocols.common.wire import parse_json
from engine import InvalidRequest

Responses = dict[int | str, dict[str, Any]]


def _read(raw: bytes, model: type[BaseModel]) -> BaseModel:
    try:
        data = parse_json(raw.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        raise InvalidRequest(f"The body is {error}.") from None
    return validated(model, data)


class _ReadRequest(Request):
    """Hands FastAPI a body that is already a model, which it passes on as it is."""

    def __init__(self, request: Request, body: BaseModel) -> None:
        # `curl -d` labels JSON as a form, and Ollama's and SGLang's users rely on the label being ignored.
        headers = [pair for pair in request.scope["headers"] if pair[0] != b"content-type"]
        super().__init__({**request.scope, "headers": [*headers, (b"content-type", b"application/json")]})
        self._original, self._model = request, body

    @property
    def receive(self) -> Any:
        return self._original.receive

    async def body(self) -> bytes:
        return b"{}"  # FastAPI only asks whether there is one.

    async def json(self) -> BaseModel:
        return self._model


class _JsonRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()
        if self.body_field is None or isinstance(self.body_field.field_info, Form):
            return handler
        model: Any = self.body_field.field_info.annotation

        async def read(request: Request) -> BaseModel:
            raw = b"".join([chunk async for chunk in request.stream() if chunk]) or b"{}"  # body() would keep a copy.
            return _read(raw, model) if len(raw) < INLINE_BYTES else await off_loop(len(raw), _read, raw, model)

        async def handle(request: Request) -> Response:
            return await handler(_ReadRequest(request, await read(request)))

        return handle


def protocol_router() -> APIRouter:
    return APIRouter(route_class=_JsonRoute)


def failures(error: type[ErrorBody]) -> Responses:
    """Documents a protocol's errors."""
    return {
        "4XX": {"model": error, "description": "The request is at fault. The message says where and why."},
        "5XX": {"model": error, "description": "503, with Retry-After, when the server is full or stopping."},
    }


def streams(description: str, *media_types: str) -> Responses:
    """Documents the streamed form of a route's reply."""
    text = {"type": "string"}
    event = {"type": "object", "required": ["data"], "properties": {"event": text, "data": text}}
    sse = "text/event-stream"  # Its schema describes one event.
    content = {name: {"schema": event if name == sse else text} for name in media_types or (sse,)}
    return {200: {"description": description, "content": content}}
