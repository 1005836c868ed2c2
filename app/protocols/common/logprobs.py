"""Log-probabilities: of a reply's tokens, and of a prompt's own."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from typing import Annotated, Any

from pydantic import BaseModel, PlainSerializer

from app.protocols.common.wire import logprob
from engine import Engine, Generation, RawPrompt, Token


@dataclass(frozen=True)
class Scored:
    """The part of a raw prompt whose scores were asked for.

    The engine begins a prompt with exactly one BOS, if the model has one. A caller who sends ids finds each score by
    its index among them, so the entries must line up with what was sent, or every sum is silently off by a token.
    """

    start: int
    """In the engine's prompt. Below 0, it counts BOS tokens that the engine dropped."""

    @classmethod
    def of(cls, engine: Engine, prompt: str | tuple[int, ...], start: int = 0) -> "Scored":
        if isinstance(prompt, str):
            return cls(start)
        bos = engine.tokenize(RawPrompt(""))
        return cls(start + len(bos) - len(list(takewhile(bos.__contains__, prompt))))

    @property
    def first(self) -> int:
        return max(self.start, 0)

    def tokens(self, generation: Generation) -> list[Token]:
        """In every protocol the first has no score."""
        tokens = generation.prompt_logprobs
        unscored = [Token(token.id, token.bytes) for token in tokens[:1]]
        dropped_bos = self.first - self.start
        return unscored * (1 + dropped_bos) + tokens[1:]


class Logprob(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Logprob):
    top_logprobs: list[Logprob]


def logprobs(tokens: Iterable[Token]) -> list[Logprob]:
    return [Logprob(token=token.text, logprob=logprob(token), bytes=list(token.bytes)) for token in tokens]


def _token_logprob(token: Token) -> TokenLogprob:
    top = logprobs(token.top)
    return TokenLogprob(token=token.text, logprob=logprob(token), bytes=list(token.bytes), top_logprobs=top)


ScoredToken = Annotated[Any, PlainSerializer(_token_logprob, TokenLogprob)]
"""A Token that becomes a TokenLogprob only as it is serialized, which spares memory and shares the GIL."""
