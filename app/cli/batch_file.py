"""`gemma-server batch`: a file of requests to a file of results, both in OpenAI's batch format."""

import codecs
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError, field_validator

from app.cli.files import read
from app.cli.job import Answer, Fault, Item, Job, Result, digest
from app.cli.terminal import CommandError
from app.protocols.common.errors import invalid
from app.protocols.common.wire import parse_json

_ID_PREFIX = "batch_req_"
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


class _Request(BaseModel):
    custom_id: str = Field(min_length=1)
    method: Literal["POST"] = "POST"
    url: Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/v1/rerank"]
    body: dict[str, Any]

    @field_validator("body")
    @classmethod
    def _whole(cls, body: dict[str, Any]) -> dict[str, Any]:
        if body.get("stream"):
            raise ValueError("a batch cannot stream. Leave stream out")
        return body


@dataclass(frozen=True, slots=True, kw_only=True)
class _Line(Item):
    text: bytes = b""
    """It is parsed again when its turn comes, since objects take many times the memory."""


class RequestFile(Job[_Line]):
    unit, limit_name, opening = "line", "max_tokens", f'{{"id": "{_ID_PREFIX}'.encode()
    target_name = "results file"

    def __init__(self, source: Path) -> None:
        self.items = list(_lines(source))
        if not self.items:
            raise CommandError(f"{source} holds no requests.")
        self._by_name = {line.name: line for line in self.items if not line.fault}

    def request(self, item: _Line) -> tuple[str, dict[str, Any]]:
        request = _Request.model_validate(parse_json(item.text))
        return request.url, request.body

    def result(self, item: _Line, response: dict[str, Any] | None, fault: Fault | None) -> Result:
        error = fault and {"code": fault.code, "message": fault.message, "line": item.number}
        line = json.dumps({"id": item.id, "custom_id": item.name, "response": response, "error": error}) + "\n"
        if fault:
            return Result(line, f"line {item.number}: {fault.message}")
        return Result(line, None, cut_off=bool(response and _cut_off_at(response["body"])))

    def answer(self, number: int, result: Any) -> Answer | None:
        id, name = str(result["id"]), str(result["custom_id"])
        if result["error"]:
            return None
        response = result["response"]
        body = response["body"]
        return Answer(number, id, name, str(body["model"]), str(response.get("fingerprint", "")), _cut_off_at(body))

    def replaces(self, answer: Answer) -> bool:
        line = self._by_name.get(answer.name)
        if not answer.cut_off_at or not line or line.id == answer.id:
            return False
        _, body = self.request(line)
        limit = min((body[name] for name in _LIMITS if isinstance(body.get(name), int)), default=math.inf)
        return limit > answer.cut_off_at

    def mismatch(self, answer: Answer) -> str | None:
        if (line := self._by_name.get(answer.name)) and line.id == answer.id:
            return None
        return f"answers a request, {answer.name!r}, that has since been changed or removed"


def _cut_off_at(body: dict[str, Any]) -> int | None:
    """Where there are several choices, their mean length."""
    if body.get("status") == "incomplete":
        return int(body["usage"]["output_tokens"])
    reasons = [choice["finish_reason"] for choice in body.get("choices", ())]
    return math.ceil(body["usage"]["completion_tokens"] / len(reasons)) if "length" in reasons else None


def _lines(source: Path) -> Iterator[_Line]:
    data = read(source)
    try:
        if (encoding := json.detect_encoding(data)) not in ("utf-8", "utf-8-sig"):
            data = data.decode(encoding).encode()
    except UnicodeError as error:
        raise CommandError(f"{source} is not UTF-8 or UTF-16 text. Save it as UTF-8. ({error})") from error
    first_use: dict[str, int] = {}
    for number, raw in enumerate(data.splitlines(), 1):
        if text := raw.removeprefix(codecs.BOM_UTF8).strip():
            yield _line(number, text, first_use)


def _line(number: int, text: bytes, first_use: dict[str, int]) -> _Line:
    """`first_use` has the line of each custom_id so far."""
    value = None
    try:
        request = _Request.model_validate(value := parse_json(text.decode()))
    except ValidationError as error:
        fault = str(invalid(error.errors())).replace("The body:", "The line:")
    except UnicodeError:
        fault = "The line is not UTF-8. Save the file as UTF-8."
    except ValueError as error:
        cause = str(error).replace("line 1 column", "column")
        fault = f"The line is {cause}. Write each request as one object on one line."
    else:
        if (first := first_use.setdefault(request.custom_id, number)) == number:
            return _Line(
                number=number,
                id=_ID_PREFIX + digest(value),  # Of the meaning, so that a file may be saved again with other spacing.
                name=request.custom_id,
                model=str(request.body.get("model", "")),
                pooled=request.url in ("/v1/embeddings", "/v1/rerank"),
                text=text,
            )
        fault = f"Line {first} has the same custom_id. Give each request its own."
    name = value.get("custom_id") if isinstance(value, dict) else None
    return _Line(
        number=number, id=_ID_PREFIX + digest(number), name=name if isinstance(name, str) else None, fault=fault
    )
