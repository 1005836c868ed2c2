"""GET /v1/models. Anthropic's clients use the same path, so each entry has their fields too."""

from typing import Literal

from pydantic import BaseModel, Field

from app.protocols.common.exchange import CurrentExchange
from app.protocols.common.pooling import named_component
from app.protocols.common.router import protocol_router
from app.protocols.common.wire import EPOCH
from engine import ModelInfo, PoolingInfo

router = protocol_router()


class ModelCard(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "gemma-server"
    max_model_len: int = Field(description="The most tokens in one request, prompt and reply together.")
    fingerprint: str = Field(description="It changes with the weights or the adapter, even under one name.")
    type: Literal["model"] = "model"
    display_name: str
    lifecycle: Literal["active"] = "active"
    created_at: str = EPOCH


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]
    has_more: bool = False


def _card(model: ModelInfo | PoolingInfo) -> ModelCard:
    return ModelCard(id=model.name, display_name=model.name, max_model_len=model.context, fingerprint=model.fingerprint)


@router.get("/v1/models")
async def list_models(exchange: CurrentExchange) -> ModelList:
    """The chat model, and then the embedding and reranking models if they are loaded."""
    info = exchange.engine.info
    return ModelList(data=[_card(info), *map(_card, info.pooling.values())])


@router.get("/v1/models/{name:path}")
async def retrieve_model(name: str, exchange: CurrentExchange) -> ModelCard:
    """The model of this name, or else the chat model, which serves any name."""
    info, component = exchange.engine.info, named_component(exchange.engine, name)
    return _card(info.pooling[component] if component else info)
