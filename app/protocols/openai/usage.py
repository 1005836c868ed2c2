"""Token counts and the prompt's log-probabilities, as OpenAI's replies carry them."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, PlainSerializer
from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12.

from app.protocols.common.exchange import Exchange
from app.protocols.common.wire import logprob
from engine import Token


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class CompletionTokensDetails(TypedDict):
    reasoning_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


def usage_of(exchange: Exchange) -> Usage:
    read, written = exchange.prompt_tokens, exchange.completion_tokens
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": exchange.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": exchange.reasoning_tokens},
    }


class RankedLogprob(BaseModel):
    logprob: float
    rank: int | None
    decoded_token: str


def _ranked(position: tuple[Token, int]) -> dict[int, RankedLogprob] | None:
    token, top = position
    if token.logprob is None:
        return None
    return {
        one.id: RankedLogprob(logprob=logprob(one), rank=rank, decoded_token=one.text)
        for rank, one in [(token.rank, token), *enumerate(token.top[:top], 1)]
    }


PromptLogprobs = list[Annotated[Any, PlainSerializer(_ranked)]]
"""vLLM's form: at each position, by id, the prompt's token and then the likeliest. It is made as it is serialized."""


def ranked(tokens: Sequence[Token], top: int) -> PromptLogprobs:
    return [(token, top) for token in tokens]
