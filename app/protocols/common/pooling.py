"""What the routes for embeddings and reranking share."""

import os
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeVar

from fastapi import Response
from pydantic import BaseModel, Field, PlainSerializer, WithJsonSchema

from app.manager import ModelManager
from app.protocols.common.exchange import Exchange
from app.protocols.common.wire import Body, Integer
from engine import Component, Embeddings, Ranking

Result = TypeVar("Result", Embeddings, Ranking)

_NUMBERS = {"type": "array", "items": {"type": "number"}}
_NAMED_CUTS = 20
_NUMBER_BYTES = 32  # As a float32, and as text.

# Converted to a list only while it is serialized, so that other threads get the GIL between vectors.
Vector = Annotated[Any, PlainSerializer(lambda row: row.tolist(), list[float]), WithJsonSchema(_NUMBERS)]


class EmbeddingFields(Body):
    model: str | None = Field(None, description="Any name is served by the embedding model.")
    dimensions: Integer | None = Field(None, description="Keep only this many dimensions. For Matryoshka models.")
    prompt_name: str | None = Field(None, description="`query`, `document`, or another of the model's own prompts.")
    truncate: bool | None = Field(True, description="False refuses a text that is too long for the model.")

    def embed(self, exchange: Exchange, texts: str | list[str]) -> Awaitable[Embeddings]:
        engine = exchange.models.pooling
        if model := engine.pooling_info.get("embedding"):
            exchange.holding.add((1 if isinstance(texts, str) else len(texts)) * model.dimensions * _NUMBER_BYTES)
        return engine.aembed(texts, prompt_name=self.prompt_name, dimensions=self.dimensions, truncate=self.truncate)


def named_component(models: ModelManager, name: str | None) -> Component | None:
    """The pooling model that is served or was loaded under this name. Any other name means a chat model."""
    engine = models.pooling
    if not name or name.removesuffix(":latest") == models.main.name:
        return None
    name = os.path.normpath(name.removesuffix(":latest"))
    sources = {"embedding": engine.options.embedding_model, "rerank": engine.options.rerank_model}
    for component, model in engine.pooling_info.items():
        if name in (model.name, os.path.normpath(str(sources[component]))):
            return component
    return None


def cut_notice(truncated: tuple[int, ...]) -> str | None:
    if not truncated:
        return None
    indices = ", ".join(map(str, truncated[:_NAMED_CUTS]))
    if len(truncated) > _NAMED_CUTS:
        indices += " and more"
    return f"Truncated {len(truncated)} of the texts to fit the model, at index {indices}."


async def respond(exchange: Exchange, work: Awaitable[Result], build: Callable[[Result], BaseModel]) -> Response:
    result = await exchange.while_connected(work)
    exchange.http.state.token_counts.prompt += result.prompt_tokens
    if notice := cut_notice(result.truncated):
        exchange.notices.append(notice)
    return await exchange.respond_with(lambda: build(result))
