"""SGLang's routes that describe and steer the server."""

import re
from pathlib import Path

from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field

from app.protocols.common.exchange import CurrentExchange
from app.protocols.common.router import protocol_router
from app.protocols.common.wire import Body
from app.served_model import ServedModel
from engine import Chat, InvalidRequest, Message, Request, Sampling

router = protocol_router()


class MainModel(BaseModel):
    model_path: str = Field(description="The hub id. For a folder, the name that it is served under.")
    served_model_name: str
    tokenizer_path: str
    is_generation: bool = True
    has_image_understanding: bool
    has_audio_understanding: bool
    model_type: str


class ServerInfo(MainModel):
    context_length: int
    max_req_input_len: int
    max_running_requests: int
    max_queued_requests: int
    device: str
    dp_size: int = 1
    tp_size: int = 1


class AbortRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"rid": "job-1"}]})

    rid: str = Field("", description="A `rid`, or the X-Request-Id of a request in any protocol.")
    abort_all: bool = False


class Aborted(BaseModel):
    aborted: int = Field(description="How many requests were still waiting or running.")


class Done(BaseModel):
    success: bool = True


def _public_source(served: ServedModel) -> str:
    """Clients load a tokenizer by a hub id. Where a folder lies is not theirs to know."""
    model = served.options.model
    return model if re.fullmatch(r"\w[\w.-]*/[\w.-]+", model) and not Path(model).exists() else served.name


@router.get("/get_model_info", include_in_schema=False)
@router.get("/model_info")
async def model_info(exchange: CurrentExchange) -> MainModel:
    """The main model. Also at /get_model_info."""
    info, source = exchange.models.main_info, _public_source(exchange.models.main)
    return MainModel(
        model_path=source,
        served_model_name=info.name,
        tokenizer_path=source,
        has_image_understanding="image" in info.modalities,
        has_audio_understanding="audio" in info.modalities,
        model_type=info.architecture,
    )


@router.get("/get_server_info", include_in_schema=False)
@router.get("/server_info")
async def server_info(exchange: CurrentExchange) -> ServerInfo:
    """The server's limits. Also at /get_server_info."""
    info, config = exchange.models.main_info, exchange.models.config
    return ServerInfo(
        **vars(await model_info(exchange)),
        context_length=info.context,
        max_req_input_len=info.context - 1,
        max_running_requests=config.max_running,
        max_queued_requests=config.max_waiting,
        device=info.components["decoder"].backend,
    )


@router.get("/health_generate", response_model=Done)
async def health_generate(exchange: CurrentExchange) -> Response:
    """Generate one token, which proves more than /health does."""
    chat = Chat((Message("user", "Hi"),), thinking=False)
    await exchange.use(None)
    await exchange.submit(Request(chat, Sampling(max_tokens=1, temperature=0), id=exchange.id))
    return await exchange.whole(lambda _: Done())


@router.post("/abort_request")
async def abort_request(body: AbortRequest, exchange: CurrentExchange) -> Aborted:
    """End one request, or all. Each gets what it has so far, with the finish reason `abort`."""
    if not (body.rid or body.abort_all):
        raise InvalidRequest("Send rid, or abort_all as true.", "rid")
    return Aborted(
        aborted=sum(engine.abort(None if body.abort_all else body.rid) for engine in exchange.models.engines)
    )


@router.get("/flush_cache", include_in_schema=False)
@router.post("/flush_cache")
async def flush_cache(exchange: CurrentExchange) -> Done:
    """Empty the prefix and encoder caches. Running requests go on."""
    for engine in exchange.models.engines:
        engine.flush_cache()
    return Done()
