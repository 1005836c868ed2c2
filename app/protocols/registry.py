"""Every protocol, with its routes and the shape of its errors."""

from dataclasses import dataclass
from itertools import takewhile

from fastapi import APIRouter
from starlette.routing import Route, WebSocketRoute

from app.protocols import rerank
from app.protocols.anthropic import messages
from app.protocols.anthropic.errors import AnthropicError
from app.protocols.common.errors import ErrorBody, OpenAIError
from app.protocols.ollama import embed as ollama_embed
from app.protocols.ollama import generate as ollama_generate
from app.protocols.ollama import models as ollama_models
from app.protocols.ollama.errors import OllamaError
from app.protocols.openai import chat, completions, embeddings, models, tokens
from app.protocols.openai.audio import routes as audio
from app.protocols.openai.realtime import routes as realtime
from app.protocols.openai.responses import routes as responses
from app.protocols.sglang import control, generate


@dataclass(frozen=True)
class Protocol:
    name: str
    error: type[ErrorBody]
    routers: list[APIRouter]

    def shared_segments(self, path: str) -> int:
        """How far `path` agrees with the nearest of its routes."""
        routes = (route for router in self.routers for route in router.routes)
        return max(_shared_segments(route.path, path) for route in routes if isinstance(route, Route | WebSocketRoute))


PROTOCOLS = [
    Protocol(
        "OpenAI",
        OpenAIError,
        [
            chat.router,
            completions.router,
            responses.router,
            audio.router,
            realtime.router,
            embeddings.router,
            models.router,
            tokens.router,
        ],
    ),
    Protocol("Reranking", OpenAIError, [rerank.router]),
    Protocol("SGLang", OpenAIError, [generate.router, control.router]),
    Protocol("Anthropic", AnthropicError, [messages.router]),
    Protocol("Ollama", OllamaError, [ollama_generate.router, ollama_embed.router, ollama_models.router]),
]
_BASE_URLS = "The base URL ends in /v1 for OpenAI clients, and has no path for Anthropic and Ollama clients."


def protocol_at(path: str) -> Protocol:
    """The one with the nearest route, so that a 404 has its caller's shape too. The first listed wins a tie."""
    return max(PROTOCOLS, key=lambda protocol: protocol.shared_segments(path))


def advice_for(method: str, path: str) -> str:
    """For a request that no route takes: the route that it was meant for, if it ends as one does."""
    routes = [
        route for each in PROTOCOLS for router in each.routers for route in router.routes if isinstance(route, Route)
    ]
    if path.rstrip("/").endswith("/realtime"):
        return "Open a WebSocket at /v1/realtime."

    def likeness(route: Route) -> tuple[int, bool, int, int]:
        """By their ends, then by their beginnings, and then the shortest."""
        shared = _shared_segments(route.path[:0:-1], path.rstrip("/")[::-1])
        return shared, method in (route.methods or ()), _shared_segments(route.path, path), -route.path.count("/")

    if not likeness(meant := max(routes, key=likeness))[0]:
        return f"{_BASE_URLS} /docs lists the routes."
    return f"Use {min(meant.methods or ())} {meant.path}. {_BASE_URLS}"


def _shared_segments(one: str, other: str) -> int:
    return sum(takewhile(bool, map(str.__eq__, one.split("/"), other.split("/"))))
