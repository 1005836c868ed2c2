"""Failures, in the shape that each protocol's clients parse."""

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from app.protocols.common.wire import Allowance, Omitted
from app.settings import as_variables
from engine import ContextExceeded, EngineError, InvalidRequest, NoTemporarySpace, OutOfMemory, Overloaded, TooLarge

RETRY_SECONDS = 1
UNEXPECTED = "The server failed unexpectedly. Its log has the cause, under this response's request id."
CLIENT_LEFT = 499  # nginx's status for a client that left before any answer. Only the log and the metrics see it.
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}
_SCALARS = ("str", "int", "float", "bool", "constrained-str", "constrained-int", "constrained-float")

M = TypeVar("M", bound=BaseModel)


class CodedError(InvalidRequest):
    """A refusal that OpenAI's clients recognize by its code or its status."""

    def __init__(self, code: str | None, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message, param, code=code)
        self.status = status


class ErrorBody(BaseModel):
    """A protocol names its subclass in registry.py."""

    @classmethod
    @abstractmethod
    def of(cls, status: int, message: str, param: str | None, cause: object) -> Self:
        """Agents shorten their history when they recognize a full context, so tell `cause` in the protocol's words."""


def error_type(status: int) -> str:
    return _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")


class OverflowDetail(BaseModel, from_attributes=True):
    """The first file that does not fit in the context. Only a PDF has pages."""

    param: str
    pages: Omitted[int] = None
    pages_that_fit: Omitted[int] = None


class OpenAIErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None
    overflow: Omitted[OverflowDetail] = None


class OpenAIError(ErrorBody):
    error: OpenAIErrorDetail

    @classmethod
    def of(cls, status: int, message: str, param: str | None, cause: object) -> Self:
        kind, code = error_type(status), "invalid_api_key" if status == 401 else None
        overflow = None
        if isinstance(cause, InvalidRequest):
            code = cause.code
        if isinstance(cause, ContextExceeded):
            code = "context_length_exceeded"
            overflow = OverflowDetail.model_validate(cause.overflow) if cause.overflow else None
        if isinstance(cause, CodedError):
            kind = "invalid_request_error"
        return cls(error=OpenAIErrorDetail(message=message, type=kind, param=param, code=code, overflow=overflow))


def error_body(scope: Scope, status: int, message: str, param: str | None = None, cause: object = None) -> ErrorBody:
    shape: type[ErrorBody] = scope["app"].state.protocol_at(route_path(scope)).error
    return shape.of(status, as_variables(message).encode(errors="replace").decode(), param, cause)


def error_response(scope: Scope, status: int, message: str, param: str | None = None, cause: object = None) -> Response:
    headers = {"Retry-After": str(RETRY_SECONDS)} if status == 503 else None
    body = error_body(scope, status, message, param, cause)
    return Response(body.model_dump_json(), status, headers, "application/json")


def explain(error: Exception) -> tuple[int, str, str | None]:
    """The status, the message and the field to blame."""
    if isinstance(error, CodedError):
        return error.status, str(error), error.param
    if isinstance(error, InvalidRequest):
        return 413 if isinstance(error, TooLarge) else 400, str(error), error.param
    if isinstance(error, Overloaded | OutOfMemory):
        return 503, str(error), None
    return 500, str(error) if isinstance(error, EngineError) else UNEXPECTED, None


def invalid(problems: Sequence[Mapping[str, Any]]) -> InvalidRequest:
    """One sentence from pydantic's list. It never repeats the input, which may be a prompt or megabytes of base64."""
    # A union reports once for each member; the member that got furthest is the one that the caller meant.
    problem = max(problems, key=lambda item: (len(item["loc"]), not item["type"].endswith("_type")))
    where = "".join(
        f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in problem["loc"] if not _names_a_type(step)
    ).removeprefix(".")
    if problem["type"] == "missing":
        return InvalidRequest(f"{where or 'A JSON body'} is required.", where or None)
    reason = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
    return InvalidRequest(f"{where or 'The body'}: {reason.removeprefix('Value error, ').rstrip('.')}.", where or None)


def validated(model: type[M], data: object, *where: str) -> M:
    """`where` is the path to `data` in the request."""
    try:
        return model.model_validate(data, context=Allowance())
    except ValidationError as error:
        problems = error.errors(include_url=False, include_input=False)
        raise invalid([{**item, "loc": (*where, *item["loc"])} for item in problems]) from None


def with_field_names(error: InvalidRequest, fields: Mapping[str, str]) -> InvalidRequest:
    """The engine's error about a sampling value, reworded. `fields` maps the engine's names to the protocol's."""
    if error.param is None or error.param not in fields:
        return error
    message = re.sub(r"\w+", lambda word: fields.get(word[0], word[0]), str(error))
    return type(error)(message, fields[error.param])


def _names_a_type(step: str | int) -> bool:
    return isinstance(step, str) and ("[" in step or step[:1].isupper() or step in _SCALARS)


def install(app: FastAPI) -> None:
    for kind in (EngineError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _answer)


async def _answer(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_LEFT)
    if isinstance(error, HTTPException) and isinstance(error.__cause__, OSError):  # While an upload was spooled.
        error = NoTemporarySpace(error.__cause__)
    if isinstance(error, HTTPException):
        message = _no_route(request, error) if error.status_code in (404, 405) else error.detail
        response = error_response(request.scope, error.status_code, message)
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, RequestValidationError):
        error = invalid([{**item, "loc": item["loc"][1:]} for item in error.errors()])
    if isinstance(error, EngineError):
        _drop_tracebacks(error)
    request.state.reason = _reason(error)
    return error_response(request.scope, *explain(error), error)


def _no_route(request: Request, error: HTTPException) -> str:
    path = route_path(request.scope)[:200]
    allowed = (error.headers or {}).get("Allow")
    advice = f"Use {min(allowed.split(', '))}." if allowed else request.app.state.advice_for(request.method, path)
    return f"There is no route {request.method} {path}. {advice}"


def _drop_tracebacks(error: BaseException | None) -> None:
    """Their frames hold the body, and the task that holds the error: a cycle that could stay for long."""
    while error:
        error.__traceback__ = None
        error = error.__context__


def _reason(error: Exception) -> str:
    """For the log: the kind of error, and the top-level field to blame. Deeper down, a name may be the caller's own."""
    field = re.match(r"[a-z_]{1,40}", error.param or "") if isinstance(error, InvalidRequest) else None
    reason = f" reason={type(error).__name__}"
    return f"{reason} field={field[0]}" if field else reason


def route_path(scope: Scope) -> str:
    """The path without the prefix that a proxy serves us under."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path[len(root) :] if path.startswith(f"{root}/") else path
