"""/api/generate's `context`: the conversation so far, which the client keeps.

It is the tokens of one line of JSON for each turn. The prompt's own tokens would not do: they could not be told apart
into turns to drop, and they would let a client's text pass for control tokens.
"""

import hashlib
from collections.abc import Iterable

from pydantic import BaseModel, ValidationError

from engine import Engine, InvalidRequest, Media


class Turn(BaseModel):
    system: str = ""
    user: str
    assistant: str
    media: list[str] = []
    """Their digests, which tell whether a later request brings them again."""

    def ids(self, engine: Engine) -> list[int]:
        # SentencePiece's own sign for a space would come back as a space.
        line = self.model_dump_json(exclude_defaults=True).replace("▁", "\\u2581")
        return engine.encode(f"{line}\n", special=False)


def digests(media: Iterable[Media]) -> list[str]:
    return [hashlib.sha256(str(item.source).encode()).hexdigest()[:16] for item in media]


def recalled(engine: Engine, context: list[int]) -> list[Turn]:
    try:
        return [Turn.model_validate_json(line) for line in engine.detokenize(context).split("\n") if line.strip()]
    except (ValidationError, InvalidRequest):
        message = "context is not one that this model returned here. Send the last reply's context, or leave it out."
        raise InvalidRequest(message, "context") from None
