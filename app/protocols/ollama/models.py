"""Ollama's routes that describe the model."""

import hashlib

from pydantic import BaseModel, ConfigDict, Field

from app.protocols.common.exchange import CurrentExchange
from app.protocols.common.pooling import named_component
from app.protocols.common.router import protocol_router
from app.protocols.common.wire import EPOCH, Body
from engine import ModelInfo, Placement, PoolingInfo

router = protocol_router()


class ModelDetails(BaseModel):
    parent_model: str = ""
    format: str = "onnx"
    family: str
    families: list[str]
    parameter_size: str = ""
    quantization_level: str


class ListedModel(BaseModel):
    name: str
    model: str
    modified_at: str = EPOCH
    size: int = Field(description="Bytes of the loaded components' weights.")
    size_vram: int = Field(description="Of those, the bytes on the GPU.")
    digest: str = Field(description="It changes with the weights, and with anything that /api/show says of it.")
    context_length: int
    details: ModelDetails


class ListedModels(BaseModel):
    models: list[ListedModel]


class ShowRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"model": "gemma4"}]})

    model: str | None = Field(None, description="Any name but the embedding model's means the chat model.")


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


def _listed(model: ModelInfo | PoolingInfo, parts: list[Placement], shown: ShownModel) -> ListedModel:
    """Clients keep what /api/show said for as long as the digest stays the same."""
    return ListedModel(
        name=model.name,
        model=model.name,
        size=sum(part.bytes for part in parts),
        size_vram=sum(part.bytes for part in parts if part.device == "gpu"),
        digest=hashlib.sha256(f"{model.name} {model.fingerprint} {shown.model_dump_json()}".encode()).hexdigest(),
        context_length=model.context,
        details=shown.details,
    )


def _details(model: ModelInfo | PoolingInfo, precision: str) -> ModelDetails:
    return ModelDetails(family=model.architecture, families=[model.architecture], quantization_level=precision)


def _described(model: ModelInfo | PoolingInfo) -> dict[str, str | int]:
    return {"general.architecture": model.architecture, f"{model.architecture}.context_length": model.context}


def _shown_chat_model(info: ModelInfo) -> ShownModel:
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
        details=_details(info, info.components["decoder"].precision),
        model_info=_described(info),
        capabilities=[name for name, able in abilities.items() if able],
    )


def _shown_embedding_model(info: ModelInfo) -> ShownModel:
    embedding = info.pooling["embedding"]
    return ShownModel(
        parameters="",
        details=_details(embedding, info.components["embedding"].precision),
        model_info=_described(embedding) | {f"{embedding.architecture}.embedding_length": embedding.dimensions},
        capabilities=["embedding"],
    )


@router.get("/api/ps", include_in_schema=False)
@router.get("/api/tags")
async def ollama_tags(exchange: CurrentExchange) -> ListedModels:
    """The chat model and the embedding model, which are always loaded. Also at /api/ps."""
    info = exchange.engine.info
    parts = [part for name, part in info.components.items() if name not in info.pooling]
    models = [_listed(info, parts, _shown_chat_model(info))]
    if embedding := info.pooling.get("embedding"):
        parts = [info.components["embedding"]]
        models.append(_listed(embedding, parts, _shown_embedding_model(info)))
    return ListedModels(models=models)


@router.post("/api/show")
async def ollama_show(body: ShowRequest, exchange: CurrentExchange) -> ShownModel:
    """What the model can do here."""
    info = exchange.engine.info
    if named_component(exchange.engine, body.model) == "embedding":
        return _shown_embedding_model(info)
    return _shown_chat_model(info)


@router.get("/api/version")
async def ollama_version() -> Version:
    return Version()
