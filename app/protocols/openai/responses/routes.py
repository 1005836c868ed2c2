"""/v1/responses."""

import itertools
import secrets
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from pydantic_core import to_json

from app.protocols.common.errors import CodedError, OpenAIErrorDetail, explain
from app.protocols.common.exchange import CurrentExchange, Exchange
from app.protocols.common.logprobs import ScoredToken
from app.protocols.common.reply_parts import Block, Blocks, Change, whole_blocks
from app.protocols.common.router import protocol_router, streams
from app.protocols.common.streaming import NAMED_SSE
from app.protocols.common.tools import FunctionTool
from app.protocols.common.wire import first, unsupported
from app.protocols.openai.responses.reply import (
    CustomCallItem,
    DeletedResponse,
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
    SummaryText,
    call_item,
)
from app.protocols.openai.responses.request import FullInput, ResponsesRequest
from app.protocols.openai.responses.store import WHY_NOT_FOUND, Blob, ResponseStore, Stored
from app.protocols.openai.usage import CompletionTokensDetails
from app.settings import as_variables
from engine import Event, Finished, Token, replies

router = protocol_router()

_FIELDS = {"max_tokens": "max_output_tokens", "logprobs": "top_logprobs"}
_STATUSES: dict[str | None, ResponseStatus] = {None: "in_progress", "length": "incomplete", "abort": "cancelled"}


async def _store(http: Request) -> ResponseStore:
    if not hasattr(state := http.app.state, "responses"):
        state.responses = ResponseStore()
    store: ResponseStore = state.responses
    return store


CurrentStore = Annotated[ResponseStore, Depends(_store)]


@router.post(
    "/v1/responses",
    response_model=ResponseObject,
    responses=streams("The response. With `stream`: named events, from `response.created` to `response.completed`."),
)
async def create_response(body: ResponsesRequest, exchange: CurrentExchange, store: CurrentStore) -> Response:
    """Answer a conversation that is sent whole, or that goes on from a stored response."""
    full = await _full_input(body, exchange, store)
    await exchange.use(body.model)
    await exchange.submit(body.translate(full.chat, exchange.id), fields=_FIELDS)
    exchange.notices += body.tool_notices
    writer = _Writer(body, exchange, store, full.history)
    if body.stream:
        return exchange.stream(writer.events(), NAMED_SSE, writer.failure)
    return await exchange.whole(writer.whole)


@router.post("/v1/responses/input_tokens")
async def count_input_tokens(body: ResponsesRequest, exchange: CurrentExchange, store: CurrentStore) -> InputTokens:
    """How many tokens the request's prompt holds, before any truncation."""
    full = await _full_input(body, exchange, store)
    await exchange.use(body.model)
    ids = await exchange.tokenize(full.chat, body.media(), body.guide(), body.cache_salt)
    return InputTokens(input_tokens=len(ids))


@router.get("/v1/responses/{id}", response_model=ResponseObject)
async def get_response(id: str, store: CurrentStore, stream: bool = False) -> Response:
    """A stored response."""
    if stream:
        raise unsupported("stream", "a stored response is returned whole")
    if (stored := store.get(id)) is None:
        raise _not_found(id)
    return Response(stored.response.json, media_type="application/json")


@router.delete("/v1/responses/{id}")
async def delete_response(id: str, store: CurrentStore) -> DeletedResponse:
    """Forget a stored response. Those that went on from it keep their conversation."""
    if not store.delete(id):
        raise _not_found(id)
    return DeletedResponse(id=id)


async def _full_input(body: ResponsesRequest, exchange: Exchange, store: ResponseStore) -> FullInput:
    exchange.holding.add(sum(len(blob.json) for blob in body.earlier(store)))
    return await exchange.off_loop(body.full_input, store)


def _not_found(id: str) -> CodedError:
    return CodedError(None, f"Response with id '{id[:256]}' not found. {WHY_NOT_FOUND}", status=404)


class _Writer:
    def __init__(
        self, body: ResponsesRequest, exchange: Exchange, store: ResponseStore, history: tuple[Blob, ...] | None
    ) -> None:
        self._body, self._exchange, self._store, self._history = body, exchange, store, history
        self._created, self._numbers = int(time.time()), itertools.count()
        # Whoever knows the id can read the stored response, so the request's id, which is logged, is not enough.
        self._key = secrets.token_hex(12) + exchange.id

    def whole(self, events: list[Event]) -> ResponseObject:
        return self._finished(whole_blocks(events), replies(events)[0].finished)

    async def events(self) -> AsyncIterator[ResponseEvent]:
        blocks = Blocks()
        for stage in ("created", "in_progress"):
            yield self._event(stage, response=self._response([], None))
        async for event in self._exchange.events():
            for change in blocks.add(event):
                for each in self._call_events(change) if change.block.call else self._text_events(change):
                    yield each
            if isinstance(event, Finished):
                response = await self._exchange.off_loop(self._finished, blocks.all, event)
                yield self._event("completed" if response.status == "completed" else "incomplete", response=response)

    def failure(self, error: Exception) -> ResponseEvent:
        _, message, param = explain(error)
        message = as_variables(message)
        detail = OpenAIErrorDetail(message=message, type="api_error", param=param, code="server_error")
        number = next(self._numbers)
        return ResponseEvent(type="error", sequence_number=number, code=detail.code, message=message, error=detail)

    def _event(self, name: str, /, **fields: Any) -> ResponseEvent:
        return ResponseEvent(type=f"response.{name}", sequence_number=next(self._numbers), **fields)

    def _text_events(self, change: Change) -> Iterator[ResponseEvent]:
        block, scored = change.block, change.block.kind == "text"
        subject = "output_text" if scored else "reasoning_text"
        place = {"item_id": self._id(block), "output_index": block.index, "content_index": 0}
        summary = self._summary_events(change) if self._body.summarizes and not scored else ()
        if change.step == "open":
            yield self._event("output_item.added", output_index=block.index, item=self._item(block, done=False))
            yield self._event("content_part.added", part=self._text(block) if scored else _thought(block), **place)
            yield from summary
        elif change.step == "grow":
            logprobs = self._logprobs(change.tokens) if scored else None
            yield self._event(f"{subject}.delta", delta=change.text, logprobs=logprobs, **place)
            yield from summary
        else:
            logprobs = self._logprobs(block.tokens) if scored else None
            yield self._event(f"{subject}.done", text=block.text, logprobs=logprobs, **place)
            yield self._event("content_part.done", part=self._text(block) if scored else _thought(block), **place)
            yield from summary
            yield self._event("output_item.done", output_index=block.index, item=self._item(block, done=True))

    def _summary_events(self, change: Change) -> Iterator[ResponseEvent]:
        block = change.block
        place = {"item_id": self._id(block), "output_index": block.index, "summary_index": 0}
        if change.step == "open":
            yield self._event("reasoning_summary_part.added", part=SummaryText(text=""), **place)
        elif change.step == "grow":
            yield self._event("reasoning_summary_text.delta", delta=change.text, **place)
        else:
            yield self._event("reasoning_summary_text.done", text=block.text, **place)
            yield self._event("reasoning_summary_part.done", part=SummaryText(text=block.text), **place)

    def _call_events(self, change: Change) -> Iterator[ResponseEvent]:
        """A call arrives whole, so all of its events are sent as its block closes."""
        if change.step != "close":
            return
        block, item = change.block, self._item(change.block, done=True)
        place = {"item_id": item.id, "output_index": block.index}
        yield self._event("output_item.added", output_index=block.index, item=self._item(block, done=False))
        if isinstance(item, FunctionCallItem):
            yield self._event("function_call_arguments.delta", delta=item.arguments, **place)
            yield self._event("function_call_arguments.done", name=item.name, arguments=item.arguments, **place)
        elif isinstance(item, CustomCallItem):
            yield self._event("custom_tool_call_input.delta", delta=item.input, **place)
            yield self._event("custom_tool_call_input.done", input=item.input, **place)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def _id(self, block: Block) -> str:
        prefix = {"thought": "rs", "text": "msg", "call": "fc"}[block.kind]
        return f"{prefix}_{self._key}_{block.index}"

    def _item(self, block: Block, done: bool) -> OutputItem:
        id = self._id(block)
        status: ItemStatus = "in_progress"
        if done:
            status = "incomplete" if block.cut else "completed"
        if call := block.call:
            return call_item(call, self._body.catalog.called(call.name), id, status)
        if block.kind == "thought":
            summary = [SummaryText(text=block.text)] if done and self._body.summarizes else []
            return ReasoningItem(id=id, status=status, summary=summary, content=[_thought(block)] if done else [])
        return MessageItem(id=id, status=status, content=[self._text(block)] if done else [])

    def _text(self, block: Block) -> OutputText:
        return OutputText(text=block.text, logprobs=self._logprobs(block.tokens))

    def _logprobs(self, tokens: Iterable[Token]) -> list[ScoredToken]:
        return [] if self._body.logprobs is None else list(tokens)

    def _finished(self, blocks: list[Block], end: Finished) -> ResponseObject:
        response = self._response(blocks, end)
        if self._history is not None:
            output = Blob(to_json(response.output, exclude={"__all__": {"content": {"__all__": {"logprobs"}}}}))
            self._store.put(response.id, Stored(Blob(to_json(response)), (*self._history, output)))
        return response

    def _response(self, blocks: list[Block], end: Finished | None) -> ResponseObject:
        body, info = self._body, self._exchange.engine.info
        reason = end.reason if end else None
        return ResponseObject(
            id=f"resp_{self._key}",
            created_at=self._created,
            model=info.name,
            status=_STATUSES.get(reason, "completed"),
            output=[self._item(block, done=True) for block in blocks],
            usage=self._usage() if end else None,
            incomplete_details=IncompleteDetails() if reason == "length" else None,
            store=self._history is not None,
            previous_response_id=body.previous_response_id,
            truncation=body.truncation,
            instructions=body.instructions,
            max_output_tokens=body.max_output_tokens,
            temperature=first(body.temperature, info.defaults.temperature),
            top_p=first(body.top_p, info.defaults.top_p),
            tools=[_echo(tool) for tool in body.tools if tool.type == "namespace" or tool.tool("tools")],
            tool_choice=body.model_dump(include={"tool_choice"}, exclude_unset=True).get("tool_choice", "auto"),
            parallel_tool_calls=body.parallel_tool_calls,
            metadata=body.metadata,
        )

    def _usage(self) -> ResponseUsage:
        exchange = self._exchange
        return ResponseUsage(
            input_tokens=exchange.prompt_tokens,
            input_tokens_details=InputTokensDetails(cached_tokens=exchange.cached_tokens, cache_write_tokens=0),
            output_tokens=exchange.completion_tokens,
            output_tokens_details=CompletionTokensDetails(reasoning_tokens=exchange.reasoning_tokens),
            total_tokens=exchange.prompt_tokens + exchange.completion_tokens,
        )


def _echo(declared: FunctionTool) -> dict[str, Any]:
    if declared.type != "function" or (tool := declared.tool("tools")) is None:
        return declared.model_dump(exclude_unset=True)
    return {"type": "function"} | {key: getattr(tool, key) for key in ("name", "description", "parameters", "strict")}


def _thought(block: Block) -> ReasoningText:
    return ReasoningText(text=block.text)
