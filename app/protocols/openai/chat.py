"""POST /v1/chat/completions."""

import time
from collections.abc import AsyncIterator
from typing import Literal, NotRequired, TypedDict

from fastapi import Response
from pydantic import BaseModel, Field

from app.protocols.common.exchange import CurrentExchange, Exchange
from app.protocols.common.logprobs import ScoredToken
from app.protocols.common.router import protocol_router, streams
from app.protocols.common.wire import Omitted, arguments_text
from app.protocols.openai.chat_request import ChatRequest
from app.protocols.openai.usage import PromptLogprobs, Usage, ranked, usage_of
from engine import Delta, Event, Finished, FinishReason, Reply, Token, ToolCall, replies

router = protocol_router()


class CalledFunction(BaseModel):
    name: str
    arguments: str


class CalledCustom(BaseModel):
    name: str
    input: str


class ChatToolCall(BaseModel):
    index: Omitted[int] = Field(default=None, description="Only in a stream.")
    id: str
    type: Literal["function", "custom"] = "function"
    function: Omitted[CalledFunction] = None
    custom: Omitted[CalledCustom] = None


class AssistantMessage(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str | None = Field(description="Null only beside tool calls.")
    reasoning_content: str | None
    reasoning: str | None = Field(description="The same as reasoning_content.")
    tool_calls: Omitted[list[ChatToolCall]]


class ChatLogprobs(BaseModel):
    content: list[ScoredToken] = Field(description="Every generated token: thought, control and stop tokens too.")


class ChatChoice(BaseModel):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason


class ChatCompletion(BaseModel):
    id: str
    object: Literal["chat.completion"] = "chat.completion"
    created: int
    model: str
    choices: list[ChatChoice]
    usage: Usage
    prompt_logprobs: Omitted[PromptLogprobs] = None


# A chunk is made for every token, and a dictionary costs less than a validated model.
class ChatDelta(TypedDict, total=False):
    role: Literal["assistant"]
    content: str
    reasoning_content: str
    reasoning: str
    tool_calls: list[ChatToolCall]


class ChunkChoice(TypedDict):
    index: int
    delta: ChatDelta
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None


class ChatChunk(TypedDict):
    id: str
    object: Literal["chat.completion.chunk"]
    created: int
    model: str
    choices: list[ChunkChoice]
    usage: NotRequired[Usage]


@router.post(
    "/v1/chat/completions",
    response_model=ChatCompletion,
    responses=streams("The reply. With `stream`: `chat.completion.chunk` events, then `[DONE]`."),
)
async def create_chat_completion(body: ChatRequest, exchange: CurrentExchange) -> Response:
    """Answer a conversation that may hold images, audio, video and tool calls."""
    limit = "max_tokens" if body.limit == body.max_tokens else "max_completion_tokens"
    fields = {"max_tokens": limit, "logprobs": "top_logprobs"}
    request = await exchange.off_loop(body.translate, exchange.id)
    await exchange.use(body.model)
    await exchange.submit(request, fields=fields)
    writer = _Writer(body, exchange)
    return exchange.stream(writer.chunks()) if body.stream else await exchange.whole(writer.completion)


class _Writer:
    def __init__(self, body: ChatRequest, exchange: Exchange) -> None:
        self._body, self._exchange = body, exchange
        self._id, self._created, self._model = f"chatcmpl-{exchange.id}", int(time.time()), exchange.engine.info.name

    def completion(self, events: list[Event]) -> ChatCompletion:
        choices = [self._choice(reply) for reply in replies(events)]
        usage = usage_of(self._exchange)
        reply = ChatCompletion(id=self._id, created=self._created, model=self._model, choices=choices, usage=usage)
        if (top := self._body.prompt_logprobs) is not None:
            reply.prompt_logprobs = ranked(self._exchange.generations[0].prompt_logprobs, top)
        return reply

    def _choice(self, reply: Reply) -> ChatChoice:
        message = AssistantMessage(
            content=reply.text or (None if reply.tool_calls else ""),
            reasoning_content=self._thought(reply),
            reasoning=self._thought(reply),
            tool_calls=[self._call(call) for call in reply.tool_calls] or None,
        )
        end = reply.finished
        return ChatChoice(
            index=end.index, message=message, logprobs=self._logprobs(reply.tokens), finish_reason=end.reason
        )

    async def chunks(self) -> AsyncIterator[ChatChunk]:
        calls: dict[int, int] = {}  # How many each open choice has made.
        async for event in self._exchange.events():
            index = event.index
            if index not in calls:  # Not sooner: load tools take the first chunk for the first token.
                calls[index] = 0
                yield self._choice_chunk(index, {"role": "assistant", "content": ""})
            if isinstance(event, Finished):
                yield self._choice_chunk(index, {}, reason=event.reason)
            elif (delta := self._delta(event, calls[index])) or (self._body.logprobs and event.tokens):
                calls[index] += len(event.tool_calls)
                yield self._choice_chunk(index, delta, self._logprobs(event.tokens))
        if self._body.stream_options.include_usage:
            yield self._chunk([])

    def _delta(self, event: Delta, earlier_calls: int) -> ChatDelta:
        delta: ChatDelta = {}
        if event.text:
            delta["content"] = event.text
        if thought := self._thought(event):
            delta["reasoning_content"] = delta["reasoning"] = thought
        if event.tool_calls:
            delta["tool_calls"] = [self._call(call, at) for at, call in enumerate(event.tool_calls, earlier_calls)]
        return delta

    def _choice_chunk(
        self, index: int, delta: ChatDelta, logprobs: ChatLogprobs | None = None, reason: FinishReason | None = None
    ) -> ChatChunk:
        return self._chunk([{"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}])

    def _chunk(self, choices: list[ChunkChoice]) -> ChatChunk:
        chunk = ChatChunk(
            id=self._id, object="chat.completion.chunk", created=self._created, model=self._model, choices=choices
        )
        if self._body.stream_options.wants_usage(last=not choices):
            chunk["usage"] = usage_of(self._exchange)
        return chunk

    def _thought(self, source: Reply | Delta) -> str | None:
        return source.reasoning if source.reasoning and self._body.include_reasoning else None

    def _logprobs(self, tokens: tuple[Token, ...]) -> ChatLogprobs | None:
        return ChatLogprobs(content=list(tokens)) if self._body.logprobs else None

    def _call(self, call: ToolCall, index: int | None = None) -> ChatToolCall:
        if self._body.catalog.called(call.name).type == "custom":
            custom = CalledCustom(name=call.name, input=call.arguments["input"])
            return ChatToolCall(index=index, id=call.id, type="custom", custom=custom)
        function = CalledFunction(name=call.name, arguments=arguments_text(call))
        return ChatToolCall(index=index, id=call.id, function=function)
