"""GET /v1/models. Anthropic's clients use the same path, so each entry has their fields too."""

from typing import Literal

from pydantic import BaseModel, Field

from app.protocols.common.exchange import CurrentExchange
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


def _cards(info: ModelInfo) -> list[ModelCard]:
    models: list[ModelInfo | PoolingInfo] = [info, *info.pooling.values()]
    return [
        ModelCard(id=model.name, display_name=model.name, max_model_len=model.context, fingerprint=model.fingerprint)
        for model in models
    ]


@router.get("/v1/models")
async def list_models(exchange: CurrentExchange) -> ModelList:
    """The chat model, and then the embedding and reranking models if they are loaded."""
    return ModelList(data=_cards(exchange.engine.info))


@router.get("/v1/models/{name:path}")
async def retrieve_model(name: str, exchange: CurrentExchange) -> ModelCard:
    """The model of this name, or else the chat model, which serves any name."""
    cards = _cards(exchange.engine.info)
    return next((card for card in cards if card.id == name), cards[0])
