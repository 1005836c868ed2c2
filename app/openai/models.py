"""GET /v1/models. Anthropic's clients use the same path, so each entry has their fields too."""

from typing import Literal

from pydantic import BaseModel, Field

from app.exchange import CurrentExchange
from app.routing import protocol_router
from app.wire import EPOCH

router = protocol_router("OpenAI")


class ModelCard(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "gemma-server"
    max_model_len: int = Field(description="The most tokens in one request, prompt and reply together.")
    type: Literal["model"] = "model"
    display_name: str
    lifecycle: Literal["active"] = "active"
    created_at: str = EPOCH


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]
    has_more: bool = False


@router.get("/v1/models")
async def list_models(exchange: CurrentExchange) -> ModelList:
    """The one model that is loaded."""
    return ModelList(data=[await retrieve_model(exchange.engine.info.name, exchange)])


@router.get("/v1/models/{name:path}")
async def retrieve_model(name: str, exchange: CurrentExchange) -> ModelCard:
    """The loaded model, which serves any name."""
    info = exchange.engine.info
    return ModelCard(id=info.name, display_name=info.name, max_model_len=info.context)
