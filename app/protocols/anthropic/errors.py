"""A failure, as Anthropic's clients parse it."""

from typing import Literal, Self

from pydantic import BaseModel

from app.protocols.common.errors import ErrorBody, error_type
from engine import ContextExceeded


class AnthropicErrorDetail(BaseModel):
    type: str
    message: str


class AnthropicError(ErrorBody):
    type: Literal["error"] = "error"
    error: AnthropicErrorDetail

    @classmethod
    def of(cls, status: int, message: str, param: str | None, cause: object) -> Self:
        if isinstance(cause, ContextExceeded) and cause.tokens:
            counts = f"prompt is too long: {cause.tokens} tokens > {cause.most} maximum"
            if cause.param:
                message = f"{counts}. {message}"
            else:
                message = f"{counts}. Shorten it. {cause.longer_context}" if cause.longer_context else counts
        return cls(error=AnthropicErrorDetail(type=error_type(status), message=message))
