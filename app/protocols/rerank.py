"""POST /v1/rerank and /v2/rerank. One body and one reply serve both Jina's clients and Cohere's."""

from typing import Any

from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field

from app.protocols.common.exchange import CurrentExchange, Exchange
from app.protocols.common.pooling import cut_notice, respond
from app.protocols.common.router import protocol_router
from app.protocols.common.wire import Body, Integer, Items, JsonObject, Omitted, unsupported
from engine import InvalidRequest, Ranking

router = protocol_router()

_EXAMPLE: Any = {"query": "When does it leave?", "documents": ["Knead the dough.", "The ferry leaves at seven."]}


class RerankRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    refused = {
        "relevant_spans": "the model scores whole documents",
        "return_embeddings": "use /v1/embeddings",
        "truncate_prompt_tokens": "use max_tokens_per_doc",
    }

    model: str | None = Field(None, description="Any name is served by the reranking model.")
    query: str
    documents: Items[str | JsonObject] = Field(description="Texts, or objects that hold theirs in `rank_fields`.")
    top_n: Integer | None = Field(None, ge=1, description="How many results to give. All, if it is left out.")
    return_documents: bool | None = Field(None, description="By default true at /v1, and false at /v2.")
    rank_fields: list[str] = Field(["text"], min_length=1, max_length=64, description="They are joined by newlines.")
    max_tokens_per_doc: Integer | None = Field(None, description="Read only this much of each document.")
    max_chunks_per_doc: Integer = Field(1, description="Only 1.")
    truncate: bool = Field(True, description="False refuses a query and document that are too long for the model.")

    def texts(self) -> list[str]:
        if self.max_chunks_per_doc != 1:
            raise unsupported("max_chunks_per_doc", "a long document is cut, so split it and send its parts")
        return [self._text(document, f"documents[{index}]") for index, document in enumerate(self.documents)]

    def _text(self, document: str | dict[str, Any], where: str) -> str:
        if isinstance(document, str):
            return document
        values = [document[name] for name in dict.fromkeys(self.rank_fields) if document.get(name) is not None]
        if not values or not all(isinstance(value, str) for value in values):
            raise InvalidRequest(f"{where} must hold a string in `text`, or in the fields of rank_fields.", where)
        return "\n".join(values)


class RerankResult(BaseModel):
    index: int = Field(description="The document's place in the request.")
    relevance_score: float = Field(description="From 0 to 1.")
    document: Omitted[dict[str, Any]] = None


class RerankUsage(BaseModel):
    total_tokens: int


class RerankTokens(BaseModel):
    input_tokens: int


class RerankMeta(BaseModel):
    tokens: RerankTokens
    warnings: list[str] = Field(description="Which documents were cut.")


class RerankResponse(BaseModel):
    id: str
    model: str
    results: list[RerankResult] = Field(description="The most relevant first.")
    usage: RerankUsage
    meta: RerankMeta


@router.post("/v1/rerank", response_model=RerankResponse)
async def rerank_v1(body: RerankRequest, exchange: CurrentExchange) -> Response:
    """Documents by their relevance to a query, as Jina and Cohere's v1 have it. It needs GEMMA_RERANK_MODEL."""
    return await _rerank(body, exchange, body.return_documents is not False)


@router.post("/v2/rerank", response_model=RerankResponse)
async def rerank_v2(body: RerankRequest, exchange: CurrentExchange) -> Response:
    """The same as Cohere's v2 has it, without the documents unless they are asked for."""
    return await _rerank(body, exchange, bool(body.return_documents))


async def _rerank(body: RerankRequest, exchange: Exchange, with_documents: bool) -> Response:
    def build(ranking: Ranking) -> RerankResponse:
        documents = [{"text": each} if isinstance(each, str) else each for each in body.documents]
        notice = cut_notice(ranking.truncated)
        return RerankResponse(
            id=exchange.id,
            model=exchange.models.pooling.pooling_info["rerank"].name,
            results=[
                RerankResult(index=index, relevance_score=score, document=documents[index] if with_documents else None)
                for index, score in ranking.results[: body.top_n]
            ],
            usage=RerankUsage(total_tokens=ranking.prompt_tokens),
            meta=RerankMeta(
                tokens=RerankTokens(input_tokens=ranking.prompt_tokens), warnings=[notice] if notice else []
            ),
        )

    work = exchange.models.pooling.arerank(
        body.query, body.texts(), truncate=body.truncate, max_tokens_per_doc=body.max_tokens_per_doc
    )
    return await respond(exchange, work, build)
