"""POST /v1/embeddings."""

import base64
from typing import Annotated, Literal

from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field, field_validator

from app.protocols.common.exchange import CurrentExchange
from app.protocols.common.pooling import EmbeddingFields, Vector, respond
from app.protocols.common.router import protocol_router
from app.protocols.common.wire import Items
from engine import Embeddings, InvalidRequest

router = protocol_router()


class EmbeddingRequest(EmbeddingFields):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": ["The ferry leaves at seven."]}]})

    refused = {"truncate_prompt_tokens": "set truncate to true, which cuts at the model's length"}

    input: str | Items[str]
    encoding_format: Literal["float", "base64"] = "float"
    truncate: bool | None = Field(None, description="Cut a text that is too long. GEMMA_EMBEDDING_TRUNCATE by default.")
    input_type: Literal["query", "document", "passage"] | None = Field(None, description="As `prompt_name`.")

    @field_validator("input", mode="before")
    @classmethod
    def _text_only(cls, value: object) -> object:
        first = value[0] if isinstance(value, list) and value else None
        if isinstance(first[0] if isinstance(first, list) and first else first, int):
            raise InvalidRequest(
                "input holds token ids, which are another tokenizer's and mean nothing to this model. Send text. With "
                "LangChain's OpenAIEmbeddings, pass check_embedding_ctx_length=False.",
                "input",
            )
        return value


class Embedding(BaseModel):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: Vector


class Base64Embedding(Embedding):
    embedding: Annotated[str, Field(description="Little-endian float32 numbers.")]


class EmbeddingUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Base64Embedding] | list[Embedding]
    model: str
    usage: EmbeddingUsage


@router.post("/v1/embeddings", response_model=EmbeddingList)
async def create_embeddings(body: EmbeddingRequest, exchange: CurrentExchange) -> Response:
    """A vector for each text. It needs GEMMA_EMBEDDING_MODEL."""
    if body.input == []:
        raise InvalidRequest("input is an empty list. Send at least one text.", "input")
    body.prompt_name = body.prompt_name or ("document" if body.input_type == "passage" else body.input_type)

    def build(result: Embeddings) -> EmbeddingList:
        rows, tokens = enumerate(result.vectors.astype("<f4", copy=False)), result.prompt_tokens
        return EmbeddingList(
            data=[Embedding(index=index, embedding=row) for index, row in rows]
            if body.encoding_format == "float"
            else [Base64Embedding(index=at, embedding=base64.b64encode(row.tobytes()).decode()) for at, row in rows],
            model=exchange.models.pooling.pooling_info["embedding"].name,
            usage=EmbeddingUsage(prompt_tokens=tokens, total_tokens=tokens),
        )

    return await respond(exchange, body.embed(exchange, body.input), build)
