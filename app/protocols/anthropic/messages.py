"""POST /v1/messages and /v1/messages/count_tokens."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from typing import Any, Literal

from fastapi import Response
from pydantic import BaseModel, Field

from app.protocols.anthropic.request import CountRequest, MessagesRequest
from app.protocols.common.exchange import CurrentExchange, Exchange
from app.protocols.common.options import Thinking
from app.protocols.common.reply_parts import Block, Blocks, Change, whole_blocks
from app.protocols.common.router import protocol_router, streams
from app.protocols.common.streaming import NAMED_SSE
from app.protocols.common.wire import Omitted
from engine import Delta, Event, Finished, GenerationFailed, replies

router = protocol_router()

_SIGNATURE = "unsigned"  # Some clients drop a thought whose signature is empty. We never read it.
_DELTAS = {
    "thought": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class TextBlock(BaseModel):
    type: Literal["text"] = "text"
    text: str


class ThinkingBlock(BaseModel):
    type: Literal["thinking"] = "thinking"
    thinking: str
    signature: str


class ToolUseBlock(BaseModel):
    type: Literal["tool_use"] = "tool_use"
    id: str
    name: str
    input: dict[str, Any]


ReplyBlock = TextBlock | ThinkingBlock | ToolUseBlock


class MessageUsage(BaseModel):
    input_tokens: int = Field(description="The prompt's tokens that were not read from the cache.")
    cache_read_input_tokens: int
    cache_creation_input_tokens: int = 0
    output_tokens: int


class Stop(BaseModel):
    stop_reason: (
        Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"] | None
    ) = None
    stop_sequence: str | None = None


class MessageReply(Stop):
    id: str
    type: Literal["message"] = "message"
    role: Literal["assistant"] = "assistant"
    model: str
    content: list[ReplyBlock]
    usage: MessageUsage


class MessageEvent(BaseModel):
    """Each type of event has some of these fields."""

    type: str
    message: Omitted[MessageReply] = None
    index: Omitted[int] = None
    content_block: Omitted[ReplyBlock] = None
    delta: Omitted[dict[str, str | None]] = None
    usage: Omitted[MessageUsage] = None


class TokenCount(BaseModel):
    input_tokens: int


@router.post(
    "/v1/messages",
    response_model=MessageReply,
    responses=streams("The message. With `stream`: named events, from `message_start` to `message_stop`."),
)
async def create_message(body: MessagesRequest, exchange: CurrentExchange) -> Response:
    """Answer a conversation that may hold media, thoughts and tool calls."""
    await exchange.use(body.model)
    await exchange.submit(await exchange.off_loop(body.translate, exchange.id), fields={"stop": "stop_sequences"})
    writer = _Writer(body, exchange)
    return exchange.stream(writer.events(), NAMED_SSE) if body.stream else await exchange.whole(writer.whole)


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: CountRequest, exchange: CurrentExchange) -> TokenCount:
    """How many tokens the conversation's prompt holds."""
    await exchange.use(body.model)
    ids = await exchange.tokenize(await exchange.off_loop(body.chat), body.media(), body.guide(), body.cache_salt)
    return TokenCount(input_tokens=len(ids))


class _Writer:
    def __init__(self, body: MessagesRequest, exchange: Exchange) -> None:
        self._exchange, self._max_tokens = exchange, body.max_tokens
        self._hides_thought = isinstance(body.thinking, Thinking) and body.thinking.display == "omitted"

    def whole(self, events: list[Event]) -> MessageReply:
        content = [_content(block, done=True) for block in whole_blocks(map(self._shown, events))]
        return self._message(content, replies(events)[0].finished)

    async def events(self) -> AsyncIterator[MessageEvent]:
        blocks, started = Blocks(), False
        async for event in self._exchange.events():
            if not started:  # Only now is the number of cached tokens known.
                started = True
                yield MessageEvent(type="message_start", message=self._message([], None))
            for change in blocks.add(self._shown(event)):
                for each in _block_events(change):
                    yield each
            if isinstance(event, Finished):
                stop = _stop(event, self._max_tokens)
                yield MessageEvent(type="message_delta", delta=vars(stop), usage=self._usage(event))
                yield MessageEvent(type="message_stop")

    def _shown(self, event: Event) -> Event:
        return replace(event, reasoning="") if self._hides_thought and isinstance(event, Delta) else event

    def _message(self, content: list[ReplyBlock], end: Finished | None) -> MessageReply:
        id, model = f"msg_{self._exchange.id}", self._exchange.engine.info.name
        stop = _stop(end, self._max_tokens) if end else Stop()
        return MessageReply(id=id, model=model, content=content, usage=self._usage(end), **vars(stop))

    def _usage(self, end: Finished | None) -> MessageUsage:
        cached = self._exchange.cached_tokens
        return MessageUsage(
            input_tokens=self._exchange.prompt_tokens - cached,
            cache_read_input_tokens=cached,
            output_tokens=end.completion_tokens if end else 0,
        )


def _stop(end: Finished, max_tokens: int) -> Stop:
    if end.reason == "abort":  # No stop reason says so, and a cut answer must not pass for a whole one.
        raise GenerationFailed("The request was aborted before its answer was complete.")
    if end.reason == "stop" and isinstance(end.matched, str):
        return Stop(stop_reason="stop_sequence", stop_sequence=end.matched)
    if end.reason == "tool_calls":
        return Stop(stop_reason="tool_use")
    if end.reason == "length":
        return Stop(
            stop_reason="max_tokens" if end.completion_tokens >= max_tokens else "model_context_window_exceeded"
        )
    return Stop(stop_reason="end_turn")


def _content(block: Block, done: bool) -> ReplyBlock:
    if call := block.call:
        return ToolUseBlock(id=call.id, name=call.name, input=dict(call.arguments) if done else {})
    if block.kind == "thought":
        return ThinkingBlock(thinking=block.text, signature=_SIGNATURE if done else "")
    return TextBlock(text=block.text)


def _block_events(change: Change) -> Iterator[MessageEvent]:
    index = change.block.index
    if change.step == "open":
        yield MessageEvent(type="content_block_start", index=index, content_block=_content(change.block, done=False))
    elif change.step == "grow":
        kind, key = _DELTAS[change.block.kind]
        yield MessageEvent(type="content_block_delta", index=index, delta={"type": kind, key: change.text})
    else:
        if change.block.kind == "thought":
            delta: dict[str, str | None] = {"type": "signature_delta", "signature": _SIGNATURE}
            yield MessageEvent(type="content_block_delta", index=index, delta=delta)
        yield MessageEvent(type="content_block_stop", index=index)
