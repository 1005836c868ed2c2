"""Token counts and the prompt's log-probabilities, as OpenAI's replies carry them."""

from collections.abc import Sequence

from pydantic import BaseModel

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


PromptLogprobs = list[dict[int, RankedLogprob] | None]
"""vLLM's form: at each position, by id, the prompt's token and then the likeliest."""


def ranked(tokens: Sequence[Token], top: int) -> PromptLogprobs:
    return [
        None
        if token.logprob is None
        else {
            one.id: RankedLogprob(logprob=logprob(one), rank=rank, decoded_token=one.text)
            for rank, one in [(token.rank, token), *enumerate(token.top[:top], 1)]
        }
        for token in tokens
    ]
