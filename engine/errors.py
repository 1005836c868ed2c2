"""Everything the engine raises. Each message names the cause and the fix, and is fit to show to a user."""

from dataclasses import dataclass

STOPPING = "The server is shutting down. Send the request again once it is back."


class EngineError(Exception):
    """The root of the tree."""


class StartupError(EngineError):
    """The model cannot be had, or a setting is wrong."""


class InvalidRequest(EngineError):
    """The request is at fault. `param` names the field or part, where one is to blame.

    Some causes have a `code`, for a client that gives its own advice.
    """

    def __init__(self, message: str, param: str | None = None, *, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code


class TooLarge(InvalidRequest):
    """A file or a body is past a limit on bytes."""


@dataclass(frozen=True)
class Overflow:
    """The first file that does not fit in the context. Only a PDF has pages."""

    param: str
    pages: int | None = None
    pages_that_fit: int | None = None


class ContextExceeded(InvalidRequest):
    """The prompt does not fit. Where they are known, it needs `tokens` positions and may have `most`."""

    overflow: Overflow | None = None
    longer_context: str = ""
    """How to get one, if a setting is the limit. The message has it too."""

    def __init__(self, message: str, param: str | None = None, tokens: int = 0, most: int = 0) -> None:
        super().__init__(message, param)
        self.tokens, self.most = tokens, most


class Overloaded(EngineError):
    """The queue is full or the engine is stopping. The same request may succeed later."""


class NoTemporarySpace(Overloaded):
    """An upload or a download could not be written to the temporary folder."""

    def __init__(self, error: OSError) -> None:
        super().__init__(
            f"The server cannot write the file to its temporary folder: {error.strerror}. Free space there, or set "
            "TMPDIR to another folder and restart it."
        )


class GenerationFailed(EngineError):
    """An admitted request could not be finished."""


class OutOfMemory(GenerationFailed):
    """A device had no memory left for an allocation."""


class DeviceLost(GenerationFailed):
    """The GPU will run nothing more for this process."""
