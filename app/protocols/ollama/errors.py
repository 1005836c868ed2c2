"""A failure, as Ollama's clients parse it."""

from typing import Self

from app.protocols.common.errors import ErrorBody


class OllamaError(ErrorBody):
    error: str

    @classmethod
    def of(cls, status: int, message: str, param: str | None, cause: object) -> Self:
        return cls(error=message)
