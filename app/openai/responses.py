"""POST /v1/responses, without stored state."""

import itertools
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

from fastapi import Response
from fastapi.concurrency import run_in_threadpool

from app.blocks import Block, Blocks, Change, whole_blocks
from app.errors import OpenAIErrorDetail, explain
from app.exchange import CurrentExchange, Exchange
from app.openai.responses_reply import (
    FunctionCallItem,
    IncompleteDetails,
    InputTokens,
    InputTokensDetails,
    ItemStatus,
    MessageItem,
    OutputItem,
    OutputText,
    ReasoningItem,
    ReasoningText,
    ResponseEvent,
    ResponseObject,
    ResponseStatus,
    ResponseUsage,
)
from app.openai.responses_request import ResponsesRequest
from app.openai.tools import translate_tools
from app.openai.usage import Tally, TokenLogprob, token_logprobs
from app.routing import protocol_router, streams
from app.streaming import NAMED_SSE
from app.wire import first
from engine import Event, Finished, Token, replies

router = protocol_router("OpenAI")

_FIELDS = {"max_tokens": "max_output_tokens", "logprobs": "top_logprobs"}
_SUBJECTS = {"thought": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_STATUSES: dict[str | None, ResponseStatus] = {None: "in_progress", "length": "incomplete", "abort": "cancelled"}


@router.post(
    "/v1/responses",
    response_model=ResponseObject,
    responses=streams("The response. With `stream`: named events, from `response.created` to `response.completed`."),
)
async def create_response(body: ResponsesRequest, exchange: CurrentExchange) -> Response:
    """Answer a conversation that is sent whole each time."""
    await exchange.submit(await run_in_threadpool(body.translate, exchange.id), fields=_FIELDS)
    writer = _Writer(body, exchange)
    if body.stream:
        return exchange.stream(writer.events(), NAMED_SSE, writer.failure)
    return await exchange.whole(writer.whole)


@router.post("/v1/responses/input_tokens")
async def count_input_tokens(body: ResponsesRequest, exchange: CurrentExchange) -> InputTokens:
    """How many tokens the request's prompt holds."""
    return InputTokens(input_tokens=len(await exchange.tokenize(await run_in_threadpool(body.chat), body.media())))


class _Writer:
    def __init__(self, body: ResponsesRequest, exchange: Exchange) -> None:
        self._body, self._exchange, self._created = body, exchange, int(time.time())
        self._numbers = itertools.count()

    def whole(self, events: list[Event]) -> ResponseObject:
        return self._response(whole_blocks(events), replies(events)[0].finished)

    async def events(self) -> AsyncIterator[ResponseEvent]:
        blocks = Blocks()
        for stage in ("created", "in_progress"):
            yield self._event(stage, response=self._response([], None))
        async for event in self._exchange.events():
            for change in blocks.add(event):
                for told in self._tell(change):
                    yield told
            if isinstance(event, Finished):
                response = self._response(blocks.all, event)
                yield self._event("completed" if response.status == "completed" else "incomplete", response=response)

    def failure(self, error: Exception) -> ResponseEvent:
        _, message, param = explain(error)
        detail = OpenAIErrorDetail(message=message, type="api_error", param=param, code="server_error")
        number = next(self._numbers)
        return ResponseEvent(type="error", sequence_number=number, code=detail.code, message=message, error=detail)

    def _event(self, name: str, /, **fields: Any) -> ResponseEvent:
        return ResponseEvent(type=f"response.{name}", sequence_number=next(self._numbers), **fields)

    def _tell(self, change: Change) -> Iterator[ResponseEvent]:
        block, subject = change.block, _SUBJECTS[change.block.kind]
        place = {"item_id": self._id(block), "output_index": block.index, "content_index": None if block.call else 0}
        scored = block.kind == "text"
        if change.step == "open":
            yield self._event("output_item.added", output_index=block.index, item=self._item(block, done=False))
            if not block.call:
                yield self._event("content_part.added", part=self._text(block) if scored else _thought(block), **place)
        elif change.step == "grow":
            logprobs = self._logprobs(change.tokens) if scored else None
            yield self._event(f"{subject}.delta", delta=change.text, logprobs=logprobs, **place)
        else:
            if block.call:
                yield self._event(f"{subject}.done", name=block.call.name, arguments=block.text, **place)
            else:
                logprobs = self._logprobs(block.tokens) if scored else None
                yield self._event(f"{subject}.done", text=block.text, logprobs=logprobs, **place)
                yield self._event("content_part.done", part=self._text(block) if scored else _thought(block), **place)
            yield self._event("output_item.done", output_index=block.index, item=self._item(block, done=True))

    def _id(self, block: Block) -> str:
        prefix = {"thought": "rs", "text": "msg", "call": "fc"}[block.kind]
        return f"{prefix}_{self._exchange.id}_{block.index}"

    def _item(self, block: Block, done: bool) -> OutputItem:
        id = self._id(block)
        status: ItemStatus = "in_progress" if not done else "incomplete" if block.cut else "completed"
        if call := block.call:
            return FunctionCallItem(id=id, status=status, call_id=call.id, name=call.name, arguments=block.text)
        if block.kind == "thought":
            return ReasoningItem(id=id, status=status, content=[_thought(block)] if done else [])
        return MessageItem(id=id, status=status, content=[self._text(block)] if done else [])

    def _text(self, block: Block) -> OutputText:
        return OutputText(text=block.text, logprobs=self._logprobs(block.tokens))

    def _logprobs(self, tokens: Iterable[Token]) -> list[TokenLogprob]:
        return [] if self._body.logprobs is None else token_logprobs(tokens)

    def _response(self, blocks: list[Block], end: Finished | None) -> ResponseObject:
        body, info, reason = self._body, self._exchange.engine.info, end.reason if end else None
        return ResponseObject(
            id=f"resp_{self._exchange.id}",
            created_at=self._created,
            model=info.name,
            status=_STATUSES.get(reason, "completed"),
            output=[self._item(block, done=True) for block in blocks],
            usage=self._usage(end) if end else None,
            incomplete_details=IncompleteDetails() if reason == "length" else None,
            instructions=body.instructions,
            max_output_tokens=body.max_output_tokens,
            temperature=first(body.temperature, info.defaults.temperature),
            top_p=first(body.top_p, info.defaults.top_p),
            tools=[{"type": "function", **vars(tool)} for tool in translate_tools(body.tools)],
            tool_choice=body.model_dump(include={"tool_choice"}, exclude_unset=True).get("tool_choice", "auto"),
            parallel_tool_calls=body.parallel_tool_calls,
            metadata=body.metadata,
        )

    def _usage(self, end: Finished) -> ResponseUsage:
        usage = Tally(self._exchange, [end]).usage()
        return ResponseUsage(
            input_tokens=usage.prompt_tokens,
            input_tokens_details=InputTokensDetails(cached_tokens=usage.prompt_tokens_details.cached_tokens),
            output_tokens=usage.completion_tokens,
            output_tokens_details=usage.completion_tokens_details,
            total_tokens=usage.total_tokens,
        )


def _thought(block: Block) -> ReasoningText:
    return ReasoningText(text=block.text)
