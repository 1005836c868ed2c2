"""POST /api/chat and /api/generate."""

import math
import time
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Any, Literal

from fastapi import Response
from pydantic import BaseModel, Field

from app.protocols.common.exchange import CurrentExchange, Exchange
from app.protocols.common.logprobs import ScoredToken
from app.protocols.common.pooling import named_component
from app.protocols.common.router import protocol_router, streams
from app.protocols.common.streaming import NDJSON, SSE
from app.protocols.common.wire import Omitted, unsupported
from app.protocols.ollama.context import Turn, digests
from app.protocols.ollama.request import OllamaChatRequest, OllamaGenerateRequest
from engine import Delta, Event, Finished, InvalidRequest, Reply, replies

router = protocol_router()

_FIELDS = {
    "max_tokens": "options.num_predict",
    "repetition_penalty": "options.repeat_penalty",
    "logprobs": "top_logprobs",
}
_STAYS = "the program that embeds this server keeps the model loaded"
_STREAMS = streams(
    "Pieces as NDJSON, or as SSE if the Accept header asks for it. With `stream` false: one object.",
    NDJSON.media_type,
    SSE.media_type,
)


class OllamaFunction(BaseModel):
    index: int
    name: str
    arguments: dict[str, Any]


class OllamaToolCall(BaseModel):
    id: str
    function: OllamaFunction


class OllamaAnswer(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str
    thinking: Omitted[str]
    tool_calls: Omitted[list[OllamaToolCall]]


class OllamaReply(BaseModel):
    """The last piece has the counts, and the durations in nanoseconds."""

    model: str
    created_at: datetime
    logprobs: Omitted[list[ScoredToken]] = None
    done: bool = False
    done_reason: Omitted[Literal["stop", "length", "abort", "load", "unload"]] = None
    total_duration: Omitted[int] = None
    load_duration: Omitted[int] = None
    prompt_eval_count: Omitted[int] = None
    prompt_eval_duration: Omitted[int] = Field(default=None, description="Until the first token, waiting included.")
    eval_count: Omitted[int] = None
    eval_duration: Omitted[int] = None


class OllamaChatReply(OllamaReply):
    message: OllamaAnswer


class OllamaGenerateReply(OllamaReply):
    response: str
    context: Omitted[list[int]] = Field(default=None, description="The conversation so far, for the next request.")
    thinking: Omitted[str]


@router.post("/api/chat", response_model=OllamaChatReply, responses=_STREAMS)
async def ollama_chat(body: OllamaChatRequest, exchange: CurrentExchange) -> Response:
    """Answer a conversation that may hold images, thoughts and tool calls."""
    return await _Writer(body, exchange).answer()


@router.post("/api/generate", response_model=OllamaGenerateReply, responses=_STREAMS)
async def ollama_generate(body: OllamaGenerateRequest, exchange: CurrentExchange) -> Response:
    """Answer one prompt."""
    return await _Writer(body, exchange).answer()


class _Writer:
    def __init__(self, body: OllamaChatRequest | OllamaGenerateRequest, exchange: Exchange) -> None:
        self._body, self._exchange = body, exchange
        self._began = self._ready = time.monotonic()
        self._calls = 0
        self._model = exchange.models.names.find(body.model)
        self._unloads = False

    async def answer(self) -> Response:
        exchange, body, models = self._exchange, self._body, self._exchange.models
        keep_alive = None if body.keep_alive is None else float(body.keep_alive)
        self._unloads = body.is_empty and keep_alive == 0
        if keep_alive == 0 and self._model.fixed:
            if self._unloads:
                raise unsupported("keep_alive", _STAYS)
            exchange.notices.append(f"keep_alive has no effect: {_STAYS}.")
        if self._unloads and named_component(models, body.model):
            raise unsupported("keep_alive", "embedding and reranking models stay loaded")
        if (
            keep_alive not in (None, math.inf)
            and body.model
            and len(models.all) > 1
            and not models.names.named(body.model)
        ):
            # The main model answers to an unknown name, but the caller may have meant to unload another.
            if self._unloads:
                names = ", ".join(model.name for model in models.all)
                raise InvalidRequest(f"No model has that name, so none was unloaded. The models are {names}.", "model")
            exchange.notices.append("keep_alive has no effect: no model has that name, so the main model answered.")
            keep_alive = None
        if not self._unloads:
            await exchange.use(body.model)
        self._ready = time.monotonic()
        if not body.is_empty:
            await exchange.submit(await exchange.off_loop(body.translate, exchange), fields=_FIELDS)
        if keep_alive is not None:
            await models.set_idle_seconds(self._model, keep_alive)
        if not self._body.stream:
            return await exchange.whole(self._whole)
        wants_sse = SSE.media_type in exchange.http.headers.get("accept", "").lower()
        return exchange.stream(self._pieces(), SSE if wants_sse else NDJSON)

    def _whole(self, events: list[Event]) -> OllamaReply:
        if not events:
            return self._loaded()
        [reply] = replies(events)
        return self._piece(reply, **self._ending(reply.finished, reply.text))

    async def _pieces(self) -> AsyncIterator[OllamaReply]:
        if not self._exchange.generations:
            yield self._loaded()
        said: list[str] = []
        async for event in self._exchange.events():
            if isinstance(event, Finished):
                yield self._piece(Delta(0), **await self._exchange.off_loop(self._ending, event, "".join(said)))
            elif event.text or event.reasoning or event.tool_calls or self._body.logprobs:
                said.append(event.text)
                yield self._piece(event)

    def _loaded(self) -> OllamaReply:
        return self._piece(Delta(0), done=True, done_reason="unload" if self._unloads else "load")

    def _ending(self, end: Finished, text: str) -> dict[str, Any]:
        now = time.monotonic()
        first = self._exchange.first_event_time or now
        return self._context(text) | {
            "done": True,
            "done_reason": "stop" if end.reason == "tool_calls" else end.reason,
            "total_duration": int((now - self._began) * 1e9),
            "load_duration": int((self._ready - self._began) * 1e9),
            "prompt_eval_count": self._exchange.prompt_tokens,
            "prompt_eval_duration": max(1, int((first - self._ready) * 1e9)),  # Clients divide by these.
            "eval_count": end.completion_tokens,
            "eval_duration": max(1, int((now - first) * 1e9)),
        }

    def _context(self, text: str) -> dict[str, Any]:
        body = self._body
        if isinstance(body, OllamaChatRequest) or body.raw:
            return {}
        turn = Turn(system=body.system, user=body.prompt, assistant=text, media=digests(body.attached()))
        return {"context": [*body.context, *turn.ids(self._exchange.engine)]}

    def _piece(self, source: Reply | Delta, **fields: Any) -> OllamaReply:
        calls = [
            OllamaToolCall(
                id=call.id, function=OllamaFunction(index=at, name=call.name, arguments=dict(call.arguments))
            )
            for at, call in enumerate(source.tool_calls, self._calls)
        ]
        self._calls += len(calls)
        fields |= {"model": self._model.name, "created_at": datetime.now(UTC)}
        if self._body.logprobs and source.tokens:
            fields["logprobs"] = list(source.tokens)
        thinking = source.reasoning or None
        if isinstance(self._body, OllamaChatRequest):
            message = OllamaAnswer(content=source.text, thinking=thinking, tool_calls=calls or None)
            return OllamaChatReply(message=message, **fields)
        return OllamaGenerateReply(response=source.text, thinking=thinking, **fields)
