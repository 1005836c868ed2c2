"""POST /api/embed, and /api/embeddings, which came before it."""

import time

import numpy as np
from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field

from app.protocols.common.exchange import CurrentExchange
from app.protocols.common.pooling import EmbeddingFields, Vector, respond
from app.protocols.common.router import protocol_router
from app.protocols.common.wire import Items
from engine import Embeddings

router = protocol_router()


class OllamaEmbedRequest(EmbeddingFields):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": ["The ferry leaves at seven."]}]})

    input: str | Items[str] = Field([], description="With none, Ollama only loads the model.")


class OllamaEmbedResponse(BaseModel):
    model: str
    embeddings: list[Vector] = Field(description="Of unit length, whatever the model's own files say.")
    total_duration: int = Field(description="Nanoseconds.")
    load_duration: int = 0
    prompt_eval_count: int


class OllamaEmbeddingsRequest(EmbeddingFields):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "The ferry leaves at seven."}]})

    prompt: str = ""


class OllamaEmbeddingsResponse(BaseModel):
    embedding: Vector


@router.post("/api/embed", response_model=OllamaEmbedResponse)
async def ollama_embed(body: OllamaEmbedRequest, exchange: CurrentExchange) -> Response:
    """A vector for each text. It needs GEMMA_EMBEDDING_MODEL."""
    started = time.monotonic_ns()

    def build(result: Embeddings) -> OllamaEmbedResponse:
        return OllamaEmbedResponse(
            model=exchange.models.pooling.pooling_info["embedding"].name,
            embeddings=list(result.vectors / np.linalg.norm(result.vectors, axis=1, keepdims=True).clip(1e-12)),
            total_duration=time.monotonic_ns() - started,
            prompt_eval_count=result.prompt_tokens,
        )

    return await respond(exchange, body.embed(exchange, body.input or []), build)


@router.post("/api/embeddings", response_model=OllamaEmbeddingsResponse)
async def ollama_embeddings(body: OllamaEmbeddingsRequest, exchange: CurrentExchange) -> Response:
    """One text's vector. It needs GEMMA_EMBEDDING_MODEL."""
    work = body.embed(exchange, body.prompt or [])
    return await respond(exchange, work, lambda result: OllamaEmbeddingsResponse(embedding=result.vectors.ravel()))
