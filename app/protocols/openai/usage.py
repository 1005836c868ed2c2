"""Token counts and the prompt's log-probabilities, as OpenAI's replies carry them."""

from collections.abc import Iterable, Sequence

from pydantic import BaseModel

from app.protocols.common.exchange import Exchange
from app.protocols.common.wire import logprob
from engine import Event, Finished, Token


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


class UsageCounter:
    """Usage so far."""

    def __init__(self, exchange: Exchange, events: Iterable[Event] = ()) -> None:
        self._exchange = exchange
        self._tokens: dict[int, int] = {}
        self._reasoning_tokens = 0
        for event in events:
            self.add(event)

    def add(self, event: Event) -> None:
        if isinstance(event, Finished):
            self._tokens[event.index] = event.completion_tokens
            self._reasoning_tokens += event.reasoning_tokens
        else:
            self._tokens[event.index] = self._tokens.get(event.index, 0) + len(event.tokens)

    def usage(self) -> Usage:
        prompt, completion = self._exchange.prompt_tokens, sum(self._tokens.values())
        return Usage(
            prompt_tokens=prompt,
            completion_tokens=completion,
            total_tokens=prompt + completion,
            prompt_tokens_details=PromptTokensDetails(cached_tokens=self._exchange.cached_tokens),
            completion_tokens_details=CompletionTokensDetails(reasoning_tokens=self._reasoning_tokens),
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
