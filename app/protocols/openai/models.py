"""GET /v1/models. Anthropic's clients use the same path, so each entry has their fields too."""

from typing import Literal

from pydantic import BaseModel, Field

from app.manager import ModelManager
from app.protocols.common.exchange import CurrentExchange
from app.protocols.common.pooling import named_component
from app.protocols.common.router import protocol_router
from app.protocols.common.wire import EPOCH, Omitted
from app.served_model import ServedModel
from engine import ModelInfo, PoolingInfo

router = protocol_router()


class ModelCard(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "gemma-server"
    max_model_len: Omitted[int] = Field(description="The most tokens in one request. Unknown until it is first loaded.")
    fingerprint: Omitted[str] = Field(description="While it is loaded. It changes with the weights or the adapter.")
    aliases: Omitted[list[str]] = Field(default=None, description="Hub ids that also select it among several models.")
    loaded: bool = True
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


def _listed(model: ServedModel, models: ModelManager) -> ModelCard:
    if model.engine:
        card = _card(model.engine.info)
    else:
        context = model.info.context if model.info else None
        card = ModelCard(id=model.name, display_name=model.name, max_model_len=context, fingerprint=None, loaded=False)
    card.aliases = models.names.aliases(model) or None
    return card


@router.get("/v1/models")
async def list_models(exchange: CurrentExchange) -> ModelList:
    """The main model, the other chat models, and then the embedding and reranking models. It loads none."""
    models = exchange.models
    chat_models = [_listed(model, models) for model in models.all]
    return ModelList(data=[*chat_models, *map(_card, models.pooling.pooling_info.values())])


@router.get("/v1/models/{name:path}")
async def retrieve_model(name: str, exchange: CurrentExchange) -> ModelCard:
    """The model of this name, which is loaded for it. Any other name means the main model."""
    if component := named_component(exchange.models, name):
        return _card(exchange.models.pooling.pooling_info[component])
    await exchange.use(name)
    return _listed(exchange.models.names.find(name), exchange.models)
