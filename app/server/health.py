"""GET /health, for people and for load balancers."""

from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from app.manager import ModelManager
from app.protocols.common.wire import Omitted
from engine import Component, DeviceType

router = APIRouter(tags=["Operations"])


class ComponentHealth(BaseModel):
    device: DeviceType = Field(description="Where it really runs.")
    backend: str = Field(description="`cpu`, `cuda` or `webgpu`.", examples=["cpu"])
    precision: str = Field(examples=["q4"])
    model: Omitted[str] = Field(
        None, description="For `drafter`, `embedding` and `rerank`, which are models of their own."
    )


class Health(BaseModel):
    status: Literal["ok", "error"]
    model: str = Field(examples=["onnx-community/gemma-4-E2B-it-ONNX"], description="The main one.")
    loaded: bool = Field(description="If not, the next request loads it, and the rest describes its latest load.")
    decoder: Literal["tuned", "published", "genai"]
    kernels: str = Field(description="The variant of our CPU kernels in use, or `stock`.", examples=["avx2"])
    components: dict[Component, ComponentHealth] = Field(description="One that is switched off is absent.")
    failed: Omitted[dict[Component, str]] = Field(None, description="Components that could not be loaded, and why.")
    running: int
    waiting: int


@router.head("/health", include_in_schema=False)
@router.get("/health", responses={503: {"model": Health, "description": "The engine has stopped working."}})
async def health(request: Request, response: Response) -> Health:
    """What is loaded, where it runs and how busy it is. It needs no key."""
    models: ModelManager = request.app.state.models
    info, pooling = models.main_info, models.pooling
    load = models.load([engine.stats() for engine in models.engines])
    names = {component: model.name for component, model in pooling.pooling_info.items()} | {"drafter": info.draft_model}
    response.status_code = 200 if load.healthy else 503
    return Health(
        status="ok" if load.healthy else "error",
        model=info.name,
        loaded=models.main.engine is not None,
        decoder=info.decoder,
        kernels=info.kernels,
        components={
            name: ComponentHealth(
                device=placed.device, backend=placed.backend, precision=placed.precision, model=names.get(name)
            )
            for name, placed in models.placements.items()
        },
        failed=dict(info.failed) or None,
        running=load.running,
        waiting=load.waiting,
    )
