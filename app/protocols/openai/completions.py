"""POST /v1/completions."""

import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Annotated, Any, Literal

from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer

from app.protocols.common.exchange import CurrentExchange, Exchange
from app.protocols.common.logprobs import Scored
from app.protocols.common.router import protocol_router, streams
from app.protocols.common.wire import Integer, Items, Omitted, TokenIds, logprob, raw_prompts, unsupported
from app.protocols.openai.guides import GuideOptions
from app.protocols.openai.options import SamplingOptions
from app.protocols.openai.usage import PromptLogprobs, Usage, ranked, usage_of
from engine import Delta, Event, Finished, FinishReason, RawPrompt, Reply, Request, Token, replies

router = protocol_router()


class CompletionRequest(GuideOptions, SamplingOptions):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Rain is", "max_tokens": 32}]})
    refused = {"suffix": "the model cannot fill in the middle"}

    prompt: str | Items[str] | TokenIds | Items[TokenIds] = Field(
        description="Text or ids, or a batch of either. No template is applied, and control tokens count."
    )
    max_tokens: Integer = Field(16, description="0 only reads the prompt.")
    n: Integer = 1
    best_of: Integer | None = Field(None, description="It may only equal `n`.")
    logprobs: Integer | None = Field(None, description="How many of the likeliest tokens to list at each position.")
    echo: bool = Field(False, description="Put the prompt before the text. With `logprobs`, its tokens are scored too.")
    prompt_logprobs: Integer | None = Field(None, ge=0, description="Score the prompt, listing this many top tokens.")
    add_special_tokens: bool = Field(True, description="False: `prompt` gets no leading BOS token.")

    def translate(self, prompt: str | tuple[int, ...], scored: Scored, id: str) -> Request:
        counts = [count for count in (self.prompt_logprobs, self.logprobs if self.echo else None) if count is not None]
        sampling = self.sampling(self.max_tokens, self.logprobs)
        sampling = replace(sampling, prompt_logprobs=max(counts, default=None), prompt_logprobs_start=scored.first)
        raw = RawPrompt(prompt, add_bos=self.add_special_tokens)
        return Request(raw, sampling, self.guide(), n=self.n, id=id, cache_salt=self.cache_salt)


def _likeliest(position: tuple[Token, int]) -> dict[str, float] | None:
    token, top = position
    return None if token.logprob is None else {_spelling(one): logprob(one) for one in (*token.top[:top], token)}


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None] = Field(description="Null for the first token of an echoed prompt.")
    top_logprobs: list[Annotated[Any, PlainSerializer(_likeliest)]]
    text_offset: list[int]


class CompletionChoice(BaseModel):
    index: int
    text: str
    logprobs: CompletionLogprobs | None = None
    finish_reason: FinishReason | None = None
    reasoning_content: Omitted[str] = Field(default=None, description="A thought, unless skip_special_tokens is false.")
    prompt_logprobs: Omitted[PromptLogprobs] = Field(default=None, description="In a stream, in the first piece.")


class Completion(BaseModel):
    id: str
    object: Literal["text_completion"] = "text_completion"
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: Omitted[Usage]


@router.post(
    "/v1/completions",
    response_model=Completion,
    responses=streams("The reply. With `stream`: its pieces in the same shape, then `[DONE]`."),
)
async def create_completion(body: CompletionRequest, exchange: CurrentExchange) -> Response:
    """Continue a finished prompt."""
    if body.best_of not in (None, body.n):
        raise unsupported("best_of", "ask for n choices with logprobs, and pick among them")
    prompts = raw_prompts(body.prompt, "prompt")
    await exchange.use(body.model)
    ids = exchange.batch_ids(len(prompts))
    scored = [Scored.of(exchange.engine, prompt) if body.add_special_tokens else Scored(0) for prompt in prompts]
    await exchange.submit(*map(body.translate, prompts, scored, ids))
    echoes = [
        prompt if isinstance(prompt, str) else await exchange.off_loop(exchange.engine.detokenize, prompt)
        for prompt in (prompts if body.echo else [""] * len(prompts))
    ]
    writer = _Writer(body, exchange, echoes, scored)
    return exchange.stream(writer.chunks()) if body.stream else await exchange.whole(writer.completion)


class _Writer:
    def __init__(self, body: CompletionRequest, exchange: Exchange, echoes: list[str], scored: list[Scored]) -> None:
        self._body, self._exchange, self._created = body, exchange, int(time.time())
        prompts = zip(echoes, scored, exchange.generations, strict=True)
        self._unopened = dict(enumerate(prompt for prompt in prompts for _ in range(body.n)))
        self._offsets: Counter[int] = Counter()

    def completion(self, events: list[Event]) -> Completion:
        choices = [self._choice(reply.finished.index, reply, reply.finished.reason) for reply in replies(events)]
        return self._envelope(choices, usage_of(self._exchange))

    async def chunks(self) -> AsyncIterator[Completion]:
        options = self._body.stream_options
        async for event in self._exchange.events():
            if isinstance(event, Finished):
                choice = self._choice(event.index, Delta(event.index), event.reason)
            else:
                choice = self._choice(event.index, event)
            yield self._envelope([choice], usage_of(self._exchange) if options.wants_usage(last=False) else None)
        if options.include_usage:
            yield self._envelope([], usage_of(self._exchange))

    def _envelope(self, choices: list[CompletionChoice], usage: Usage | None) -> Completion:
        id, model = f"cmpl-{self._exchange.id}", self._exchange.engine.info.name
        return Completion(id=id, created=self._created, model=model, choices=choices, usage=usage)

    def _choice(self, index: int, source: Reply | Delta, reason: FinishReason | None = None) -> CompletionChoice:
        body = self._body
        echo, prompt, prompt_logprobs = "", list[Token](), None
        if opening := self._unopened.pop(index, None):
            echo, scored, generation = opening
            prompt = scored.tokens(generation)
            self._offsets[index] = len(echo)
            if body.prompt_logprobs is not None:
                prompt_logprobs = ranked(prompt, body.prompt_logprobs)
        logprobs = None
        if body.logprobs is not None:
            echoed = prompt if body.echo else []
            *offsets, self._offsets[index] = _offsets(source.tokens, self._offsets[index])
            logprobs = _logprobs([*echoed, *source.tokens], _echo_offsets(echoed, echo) + offsets, body.logprobs)
        return CompletionChoice(
            index=index,
            text=echo + source.text,
            logprobs=logprobs,
            finish_reason=reason,
            reasoning_content=source.reasoning or None,
            prompt_logprobs=prompt_logprobs,
        )


def _logprobs(tokens: Sequence[Token], offsets: list[int], top: int) -> CompletionLogprobs:
    return CompletionLogprobs(
        tokens=[_spelling(token) for token in tokens],
        token_logprobs=[None if token.logprob is None else logprob(token) for token in tokens],
        top_logprobs=[(token, top) for token in tokens],
        text_offset=offsets,
    )


def _offsets(tokens: Sequence[Token], start: int) -> list[int]:
    """Where each begins, and where the last ends. A character counts for the token in which it starts."""
    return list(accumulate((sum(byte & 0xC0 != 0x80 for byte in token.bytes) for token in tokens), initial=start))


def _echo_offsets(tokens: Sequence[Token], echo: str) -> list[int]:
    """A BOS that the engine added is not in the text."""
    added = len(tokens[0].bytes) if tokens and not echo.encode().startswith(tokens[0].bytes) else 0
    return [max(offset, 0) for offset in _offsets(tokens, -added)[:-1]]


def _spelling(token: Token) -> str:
    """Parts of characters get OpenAI's `bytes:` form, or they would all be one key."""
    try:
        return token.bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)
