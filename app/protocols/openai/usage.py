"""Token counts and the prompt's log-probabilities, as OpenAI's replies carry them."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, PlainSerializer

from app.protocols.common.exchange import Exchange
from app.protocols.common.wire import logprob
from engine import Token


class PromptTokensDetails(BaseModel):
    cached_tokens: int


class CompletionTokensDetails(BaseModel):
    reasoning_tokens: int


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails

    @classmethod
    def of(cls, exchange: Exchange) -> "Usage":
        return cls(
            prompt_tokens=exchange.prompt_tokens,
            completion_tokens=exchange.completion_tokens,
            total_tokens=exchange.prompt_tokens + exchange.completion_tokens,
            prompt_tokens_details=PromptTokensDetails(cached_tokens=exchange.cached_tokens),
            completion_tokens_details=CompletionTokensDetails(reasoning_tokens=exchange.reasoning_tokens),
        )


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
