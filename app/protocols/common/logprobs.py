"""The log-probabilities of a prompt's own tokens, which three protocols spell in three ways."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from pydantic import BaseModel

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
        return [Token(token.id, token.bytes) for token in tokens[:1]] * (1 + self.first - self.start) + tokens[1:]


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
