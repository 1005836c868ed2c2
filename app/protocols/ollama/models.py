"""Ollama's routes that describe the models."""

import hashlib
import math
from collections.abc import Collection
from datetime import UTC, datetime

from pydantic import BaseModel, ConfigDict, Field

from app.protocols.common.exchange import CurrentExchange
from app.protocols.common.pooling import named_component
from app.protocols.common.router import protocol_router
from app.protocols.common.wire import EPOCH, Body, Omitted
from app.served_model import ServedModel
from engine import InvalidRequest, ModelTraits, Placement, PoolingEngine, PoolingInfo

router = protocol_router()

_NEVER = datetime(2262, 1, 1, tzinfo=UTC).timestamp()  # Nanosecond clocks end in that year.


class ModelDetails(BaseModel):
    parent_model: str = ""
    format: str = "onnx"
    family: str = ""
    families: list[str] = []
    parameter_size: str = ""
    quantization_level: str = Field(default="", description="Empty until the model is first loaded.")


class ListedModel(BaseModel):
    name: str
    model: str
    modified_at: str = EPOCH
    size: int = Field(description="Bytes of its weights. 0 until it is first loaded.")
    size_vram: int = Field(description="Of those, the bytes on the GPU.")
    digest: str = Field(description="It changes with the weights, and with anything that /api/show says of it.")
    context_length: Omitted[int] = None
    details: ModelDetails


class ListedModels(BaseModel):
    models: list[ListedModel]


class RunningModel(ListedModel):
    expires_at: datetime


class RunningModels(BaseModel):
    models: list[RunningModel]


class ShowRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"model": "gemma4"}]})

    model: str | None = Field(None, description="One that /api/tags lists. Any other means the main model.")


class ShownModel(BaseModel):
    modified_at: str = EPOCH
    modelfile: str = ""
    template: str = ""
    parameters: str = Field(description="The sampling defaults, one to a line.")
    details: ModelDetails
    model_info: dict[str, str | int]
    capabilities: list[str]


class Version(BaseModel):
    version: str = Field(default="0.12.11", description="An Ollama version, because clients switch features on by it.")


def _listed(name: str, fingerprint: str, context: int, parts: Collection[Placement], shown: ShownModel) -> ListedModel:
    """Clients keep what /api/show said for as long as the digest stays the same."""
    return ListedModel(
        name=name,
        model=name,
        size=sum(part.bytes for part in parts),
        size_vram=sum(part.bytes for part in parts if part.device == "gpu"),
        digest=hashlib.sha256(f"{name} {fingerprint} {shown.model_dump_json()}".encode()).hexdigest(),
        context_length=context,
        details=shown.details,
    )


def _listed_chat_model(model: ServedModel) -> ListedModel:
    """By its latest load. Before the first, nothing has been read of it."""
    if (info := model.info) is None:
        digest, details = hashlib.sha256(model.name.encode()).hexdigest(), ModelDetails()
        return ListedModel(name=model.name, model=model.name, size=0, size_vram=0, digest=digest, details=details)
    parts = [part for name, part in info.components.items() if name not in info.pooling]
    listed = _listed(info.name, info.fingerprint, info.context, parts, _shown_chat_model(info, model))
    return listed if model.engine else listed.model_copy(update={"size_vram": 0})


def _listed_embedding_models(engine: PoolingEngine) -> list[ListedModel]:
    if (info := engine.pooling_info.get("embedding")) is None:
        return []
    parts = [engine.pooling_placements["embedding"]]
    return [_listed(info.name, info.fingerprint, info.context, parts, _shown_embedding_model(engine))]


def _running(model: ListedModel, expires: float = math.inf) -> RunningModel:
    return RunningModel(**dict(model), expires_at=datetime.fromtimestamp(min(expires, _NEVER), UTC))


def _details(model: ModelTraits | PoolingInfo, precision: str) -> ModelDetails:
    return ModelDetails(family=model.architecture, families=[model.architecture], quantization_level=precision)


def _described(model: ModelTraits | PoolingInfo) -> dict[str, str | int]:
    return {"general.architecture": model.architecture, f"{model.architecture}.context_length": model.context}


def _shown_chat_model(info: ModelTraits, model: ServedModel) -> ShownModel:
    defaults = {"num_ctx": info.context} | {
        name: getattr(info.defaults, name) for name in ("temperature", "top_k", "top_p")
    }
    abilities = {
        "completion": True,
        "vision": "image" in info.modalities,
        "audio": "audio" in info.modalities,
        "tools": info.tools,
        "thinking": info.thinking,
    }
    return ShownModel(
        parameters="\n".join(f"{name} {value}" for name, value in defaults.items() if value is not None),
        details=_details(info, model.info.components["decoder"].precision if model.info else ""),
        model_info=_described(info),
        capabilities=[name for name, able in abilities.items() if able],
    )


def _shown_embedding_model(engine: PoolingEngine) -> ShownModel:
    embedding = engine.pooling_info["embedding"]
    return ShownModel(
        parameters="",
        details=_details(embedding, engine.pooling_placements["embedding"].precision),
        model_info=_described(embedding) | {f"{embedding.architecture}.embedding_length": embedding.dimensions},
        capabilities=["embedding"],
    )


@router.get("/api/tags")
async def ollama_tags(exchange: CurrentExchange) -> ListedModels:
    """The chat models and the embedding model, loaded or not."""
    models = exchange.models
    return ListedModels(models=[*map(_listed_chat_model, models.all), *_listed_embedding_models(models.pooling)])


@router.get("/api/ps")
async def ollama_ps(exchange: CurrentExchange) -> RunningModels:
    """Those that are loaded."""
    models = exchange.models
    running = [_running(_listed_chat_model(model), model.expires) for model in models.all if model.engine]
    return RunningModels(models=[*running, *map(_running, _listed_embedding_models(models.pooling))])


@router.post("/api/show")
async def ollama_show(body: ShowRequest, exchange: CurrentExchange) -> ShownModel:
    """What the model can do here. Its weights are not loaded for this."""
    if named_component(exchange.models, body.model) == "embedding":
        return _shown_embedding_model(exchange.models.pooling)
    model = exchange.models.names.find(body.model)
    return _shown_chat_model(await exchange.while_connected(model.traits()), model)


@router.post("/api/pull", include_in_schema=False)
async def ollama_pull() -> None:
    raise InvalidRequest(
        "Clients cannot add models. On the server, list it under models in engine_config.json, run `gemma-server "
        "download`, and restart."
    )


@router.delete("/api/delete", include_in_schema=False)
async def ollama_delete() -> None:
    raise InvalidRequest("Clients cannot delete models. On the server, run `gemma-server models remove NAME`.")


@router.get("/api/version")
async def ollama_version() -> Version:
    return Version()
