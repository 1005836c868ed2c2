"""POST /v1/completions."""

import time
from collections import Counter
from collections.abc import AsyncIterator
from typing import Literal

from fastapi import Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, ConfigDict, Field

from app.exchange import CurrentExchange, Exchange
from app.openai.guides import GuideOptions
from app.openai.options import SamplingOptions
from app.openai.usage import Tally, Usage
from app.routing import protocol_router, streams
from app.wire import Integer, Items, Omitted, TokenIds, logprob, only_guide, raw_prompts, unsupported
from engine import Delta, Event, Finished, FinishReason, RawPrompt, Reply, Request, Token, replies

router = protocol_router("OpenAI")


class CompletionRequest(GuideOptions, SamplingOptions):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Rain is", "max_tokens": 32}]})
    refused = {**SamplingOptions.refused, "suffix": "the model cannot fill in the middle"}

    prompt: str | Items[str] | TokenIds | Items[TokenIds] = Field(
        description="Text or ids, or a batch of either. No template is applied, and control tokens count."
    )
    max_tokens: Integer = 16
    n: Integer = 1
    best_of: Integer | None = Field(None, description="It may only equal `n`.")
    logprobs: Integer | None = Field(None, description="How many of the likeliest tokens to list at each position.")
    echo: bool = Field(False, description="Put the prompt before the text. Not with `logprobs`.")


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


class CompletionChoice(BaseModel):
    index: int
    text: str
    logprobs: CompletionLogprobs | None = None
    finish_reason: FinishReason | None = None
    reasoning_content: Omitted[str] = Field(default=None, description="A thought, unless skip_special_tokens is false.")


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
    if body.echo and body.logprobs is not None:
        raise unsupported("echo", "with logprobs it would score the prompt's positions, which the server does not do")
    prompts = raw_prompts(body.prompt, "prompt")
    sampling, guide = body.sampling(body.max_tokens, body.logprobs), only_guide(list(body.guides()))
    batch = zip(prompts, exchange.batch_ids(len(prompts)), strict=True)
    await exchange.submit(*(Request(RawPrompt(prompt), sampling, guide, n=body.n, id=id) for prompt, id in batch))
    echoes = [
        prompt if isinstance(prompt, str) else await run_in_threadpool(exchange.engine.detokenize, prompt)
        for prompt in (prompts if body.echo else [""] * len(prompts))
    ]
    writer = _Writer(body, exchange, echoes)
    return exchange.stream(writer.chunks()) if body.stream else await exchange.whole(writer.completion)


class _Writer:
    def __init__(self, body: CompletionRequest, exchange: Exchange, echoes: list[str]) -> None:
        self._body, self._exchange, self._created = body, exchange, int(time.time())
        self._echoes = dict(enumerate(echo for echo in echoes for _ in range(body.n)))
        self._offsets: Counter[int] = Counter()

    def completion(self, events: list[Event]) -> Completion:
        choices = [self._choice(reply.finished.index, reply, reply.finished.reason) for reply in replies(events)]
        return self._envelope(choices, Tally(self._exchange, events).usage())

    async def chunks(self) -> AsyncIterator[Completion]:
        tally, options = Tally(self._exchange), self._body.stream_options
        async for event in self._exchange.events():
            tally.add(event)
            if isinstance(event, Finished):
                choice = self._choice(event.index, Delta(event.index), event.reason)
            else:
                choice = self._choice(event.index, event)
            yield self._envelope([choice], tally.usage() if options.wants_usage(last=False) else None)
        if options.include_usage:
            yield self._envelope([], tally.usage())

    def _envelope(self, choices: list[CompletionChoice], usage: Usage | None) -> Completion:
        id, model = f"cmpl-{self._exchange.id}", self._exchange.engine.info.name
        return Completion(id=id, created=self._created, model=model, choices=choices, usage=usage)

    def _choice(self, index: int, source: Reply | Delta, reason: FinishReason | None = None) -> CompletionChoice:
        return CompletionChoice(
            index=index,
            text=self._echoes.pop(index, "") + source.text,
            logprobs=None if self._body.logprobs is None else self._logprobs(index, source.tokens),
            finish_reason=reason,
            reasoning_content=source.reasoning or None,
        )

    def _logprobs(self, index: int, tokens: tuple[Token, ...]) -> CompletionLogprobs:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in token.bytes)  # Characters that start in it.
        return CompletionLogprobs(
            tokens=[_spelling(token) for token in tokens],
            token_logprobs=[logprob(token) for token in tokens],
            top_logprobs=[{_spelling(top): logprob(top) for top in (*token.top, token)} for token in tokens],
            text_offset=offsets,
        )


def _spelling(token: Token) -> str:
    """Parts of characters get OpenAI's `bytes:` form, or they would all be one key."""
    try:
        return token.bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)
