"""Ollama's routes that describe the model."""

import hashlib

from pydantic import BaseModel, ConfigDict, Field

from app.errors import OllamaError
from app.exchange import CurrentExchange
from app.routing import protocol_router
from app.wire import EPOCH, Body
from engine import ModelInfo

router = protocol_router("Ollama", OllamaError)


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
    digest: str = Field(description="Of the name and precision, not of the weights.")
    context_length: int
    details: ModelDetails


class ListedModels(BaseModel):
    models: list[ListedModel]


class ShowRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"model": "gemma4"}]})

    model: str | None = Field(None, description="Any name is served by the loaded model.")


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


def _details(info: ModelInfo) -> ModelDetails:
    precision = info.components["decoder"].precision
    return ModelDetails(family=info.architecture, families=[info.architecture], quantization_level=precision)


@router.get("/api/ps", include_in_schema=False)
@router.get("/api/tags")
async def ollama_tags(exchange: CurrentExchange) -> ListedModels:
    """The one model, which is always loaded. Also at /api/ps."""
    info = exchange.engine.info
    details, parts = _details(info), info.components.values()
    model = ListedModel(
        name=info.name,
        model=info.name,
        size=sum(part.bytes for part in parts),
        size_vram=sum(part.bytes for part in parts if part.device == "gpu"),
        digest=hashlib.sha256(f"{info.name} {details.quantization_level}".encode()).hexdigest(),
        context_length=info.context,
        details=details,
    )
    return ListedModels(models=[model])


@router.post("/api/show")
async def ollama_show(body: ShowRequest, exchange: CurrentExchange) -> ShownModel:
    """What the model can do here."""
    info = exchange.engine.info
    defaults = {name: getattr(info.defaults, name) for name in ("temperature", "top_k", "top_p")}
    abilities = {
        "completion": True,
        "vision": "image" in info.modalities,
        "audio": "audio" in info.modalities,
        "tools": info.tools,
        "thinking": info.thinking,
    }
    return ShownModel(
        parameters="\n".join(f"{name} {value}" for name, value in defaults.items() if value is not None),
        details=_details(info),
        model_info={"general.architecture": info.architecture, f"{info.architecture}.context_length": info.context},
        capabilities=[name for name, able in abilities.items() if able],
    )


@router.get("/api/version")
async def ollama_version() -> Version:
    return Version()
