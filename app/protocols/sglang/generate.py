"""POST and PUT /generate."""

import time
from collections.abc import AsyncIterator
from functools import cached_property
from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import BaseModel, Field, PlainSerializer, RootModel

from app.protocols.common.exchange import CurrentExchange
from app.protocols.common.logprobs import Scored
from app.protocols.common.router import protocol_router, streams
from app.protocols.common.wire import Omitted, logprob
from app.protocols.sglang.request import GenerateRequest
from engine import Event, Finished, Generation, Request, Token

router = protocol_router()

_FIELDS = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "logprobs": "top_logprobs_num",
    "seed": "sampling_seed",
}
_ENTRIES_PER_TOKEN = 4096
"""Events are cumulative, so their cost grows with the reply. Each new token pays for resending this many entries."""

Logprob = tuple[float | None, int, str]


def _entry(token: Token) -> Logprob:
    return None if token.logprob is None else logprob(token), token.id, token.text


def _likeliest(token: Token) -> list[Logprob] | None:
    return [_entry(top) for top in token.top] or None


class FinishReason(BaseModel):
    type: Literal["stop", "length", "abort"]
    matched: Omitted[int | str] = None
    length: Omitted[int] = None
    message: Omitted[str] = None


class MetaInfo(BaseModel):
    id: str
    finish_reason: FinishReason | None
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    e2e_latency: float = Field(description="Seconds since the request arrived.")
    reasoning: Omitted[str] = Field(description="The thought, unless skip_special_tokens is false.")
    output_token_logprobs: Omitted[list[Logprob]] = Field(description="Each is [logprob, id, text].")
    output_top_logprobs: Omitted[list[list[Logprob]]]
    input_token_logprobs: Omitted[list[Logprob]] = Field(description="From logprob_start_len on. The first is null.")
    input_top_logprobs: Omitted[list[Annotated[Any, PlainSerializer(_likeliest)]]]


class GenerateReply(BaseModel):
    text: str
    output_ids: list[int]
    meta_info: MetaInfo
    index: Omitted[int] = Field(description="Which reply this is, where there are several.")


@router.put("/generate", include_in_schema=False)
@router.post(
    "/generate",
    response_model=GenerateReply | list[GenerateReply],
    responses=streams("A reply, or a list for a batch or `n` > 1. With `stream`: the reply so far, then `[DONE]`."),
)
async def generate(body: GenerateRequest, exchange: CurrentExchange) -> Response:
    """Continue finished prompts. The caller has applied the template, so control tokens count."""
    began, prompts = time.monotonic(), body.prompts()
    await exchange.use(body.model)
    ids = exchange.batch_ids(len(prompts))
    scored = body.scored(exchange.engine, prompts)
    requests = await exchange.off_loop(body.translate, prompts, ids, scored)
    await exchange.submit(*requests, fields=_FIELDS)
    several = body.is_batch or requests[0].n > 1
    choices = [
        _Choice(request, generation, began, part)
        for request, generation, part in zip(requests, exchange.generations, scored, strict=True)
        for _ in range(request.n)
    ]

    async def cumulative() -> AsyncIterator[GenerateReply]:
        async for event in exchange.events():
            if choices[event.index].add(event):
                yield choices[event.index].reply(event.index if several else None)

    def whole(events: list[Event]) -> BaseModel:
        for event in events:
            choices[event.index].add(event)
        return RootModel([choice.reply(at) for at, choice in enumerate(choices)]) if several else choices[0].reply(None)

    return exchange.stream(cumulative()) if body.stream else await exchange.whole(whole)


class _Choice:
    def __init__(self, request: Request, generation: Generation, began: float, scored: Scored | None) -> None:
        self._generation, self._began, self._top = generation, began, request.sampling.logprobs
        self._text = self._reasoning = ""
        self._ids: list[int] = []
        self._logprobs: list[Logprob] = []
        self._top_logprobs: list[list[Logprob]] = []
        self._reason: FinishReason | None = None
        self._scored, self._sent = scored, 0

    def add(self, event: Event) -> bool:
        """Returns whether the reply so far is worth an event."""
        if isinstance(event, Finished):
            self._reason = _finish_reason(event)
            return True
        self._text += event.text
        self._reasoning += event.reasoning
        self._ids += [token.id for token in event.tokens]
        if self._top is not None:
            self._logprobs += [_entry(token) for token in event.tokens]
            self._top_logprobs += [[_entry(top) for top in token.top] for token in event.tokens]
        entries = (len(self._ids) + len(self._generation.prompt_logprobs)) * (1 if self._top is None else 2 + self._top)
        return (len(self._ids) - self._sent) * _ENTRIES_PER_TOKEN >= entries

    @cached_property
    def _prompt(self) -> tuple[list[Logprob], list[Token]]:
        tokens = self._scored.tokens(self._generation) if self._scored else []
        return [_entry(token) for token in tokens], tokens

    def reply(self, index: int | None) -> GenerateReply:
        self._sent = len(self._ids)
        meta_info = MetaInfo.model_construct(  # Validating would copy every list, for every event.
            id=self._generation.id,
            finish_reason=self._reason,
            prompt_tokens=self._generation.prompt_tokens,
            completion_tokens=len(self._ids),
            cached_tokens=self._generation.cached_tokens,
            e2e_latency=time.monotonic() - self._began,
            reasoning=self._reasoning or None,
            output_token_logprobs=None if self._top is None else self._logprobs,
            output_top_logprobs=self._top_logprobs if self._top else None,
            input_token_logprobs=self._prompt[0] if self._scored else None,
            input_top_logprobs=self._prompt[1] if self._scored and self._top else None,
        )
        return GenerateReply.model_construct(text=self._text, output_ids=self._ids, meta_info=meta_info, index=index)


def _finish_reason(end: Finished) -> FinishReason:
    if end.reason == "length":
        return FinishReason(type="length", length=end.completion_tokens)
    if end.reason == "abort":
        return FinishReason(type="abort", message="The request was aborted.")
    return FinishReason(type="stop", matched=end.matched)
