"""`gemma-server batch`: a file of requests to a file of results, both in OpenAI's batch format."""

import asyncio
import codecs
import contextlib
import hashlib
import json
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import httpx
from pydantic import BaseModel, Field, ValidationError, field_validator
from tqdm import tqdm

from app.cli.connection import Connection
from app.cli.files import read
from app.cli.results import ID_PREFIX, Answer, keep_only, locked, read_answers
from app.cli.terminal import CommandError
from app.protocols.common.errors import RETRY_SECONDS, invalid
from app.protocols.common.headers import NOTICE_HEADER
from app.protocols.common.wire import parse_json

ATTEMPTS = 120
"""For one request, while the server says that it is full."""
_BUSY = (429, 503)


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


@dataclass(frozen=True, slots=True)
class _Line:
    number: int
    id: str
    custom_id: str | None
    text: bytes
    """It is parsed again when its turn comes, since objects take many times the memory."""
    fault: str | None = None


class Batch:
    """Bad lines get their results at once. `send` gets those of the pending ones."""

    def __init__(self, lines: list[_Line], done: Container[str], results: IO[bytes]) -> None:
        self._results, self.total, self.failed = results, len(lines), 0
        self.first_fault: tuple[int, str] | None = None
        """A line's number, and what is wrong with it."""
        self.pending = [line for line in lines if not line.fault and line.id not in done]
        for line in lines:
            if line.fault:
                self._write(line, None, ("invalid_request", line.fault))

    def send(self, connection: Connection, models: Mapping[str, str], concurrency: int) -> None:
        """`models` has the server's fingerprints by name."""
        with tqdm(total=self.total, initial=self.total - len(self.pending), unit="line", disable=None) as bar:
            try:
                asyncio.run(self._send(connection, models, concurrency, bar))
            except* CommandError as errors:
                raise CommandError(f"{errors.exceptions[0]} Then run this command again, and it resumes.") from None

    async def _send(
        self, connection: Connection, models: Mapping[str, str], concurrency: int, bar: "tqdm[Any]"
    ) -> None:
        lines = iter(self.pending)

        async def work() -> None:
            for line in lines:
                with connection.reaching():
                    reply = await _post(connection, http, _Request.model_validate(parse_json(line.text)))
                self._record(connection, models, line, reply)
                bar.set_postfix(failed=self.failed, refresh=False)
                bar.update()

        async with httpx.AsyncClient(**connection.client_options) as http, asyncio.TaskGroup() as tasks:
            for _ in range(concurrency):
                tasks.create_task(work())

    def _record(self, connection: Connection, models: Mapping[str, str], line: _Line, reply: httpx.Response) -> None:
        try:
            body = reply.json()
        except ValueError:  # A proxy's page.
            body = None
        response = {"status_code": reply.status_code, "request_id": reply.headers.get("x-request-id"), "body": body}
        if notice := reply.headers.get(NOTICE_HEADER):
            response["notice"] = notice
        if not (reply.is_success and isinstance(body, dict)):
            self._write(line, response, ("request_failed", str(connection.refusal(reply))))
        elif (model := str(body.get("model"))) in models:
            self._write(line, response | {"fingerprint": models[model]}, None)
        else:
            raise CommandError(f"{connection.url} now answers with another model, {model}. Serve the first one again.")

    def _write(self, line: _Line, response: dict[str, Any] | None, fault: tuple[str, str] | None) -> None:
        error = fault and {"code": fault[0], "message": fault[1], "line": line.number}
        result = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        self._results.write(json.dumps(result).encode() + b"\n")
        self._results.flush()
        if fault:
            self.failed += 1
            self.first_fault = min(filter(None, [self.first_fault, (line.number, fault[1])]))


def run_batch(
    source: Path, target: Path, connecting: contextlib.AbstractContextManager[Connection], concurrency: int
) -> Batch:
    """The results are not touched until it is known that they belong to these requests and this model."""
    lines = list(_lines(source))
    if not lines:
        raise CommandError(f"{source} holds no requests.")
    asked = {line.id for line in lines if not line.fault}
    with locked(target) as target, contextlib.ExitStack() as stack:
        answers = read_answers(target, asked)
        if asked:  # No model is loaded only to report bad lines.
            connection = stack.enter_context(connecting)
            models = connection.models()
            _check_models(answers.values(), models, target)
        keep_only(answers.values(), target)
        batch = Batch(lines, answers, stack.enter_context(target.open("ab")))
        if batch.pending:
            batch.send(connection, models, concurrency)
    return batch


def _check_models(answers: Iterable[Answer], models: Mapping[str, str], target: Path) -> None:
    for answer in answers:
        # The first release's results have only the name.
        same = answer.fingerprint in models.values() if answer.fingerprint else answer.model in models
        if not same:
            now = "other weights or another adapter under that name" if answer.model in models else ", ".join(models)
            raise CommandError(
                f"Line {answer.number} of {target} was answered by {answer.model}, but this run has {now}. "
                "Resume with the same model, or name another file."
            )


def _lines(source: Path) -> Iterator[_Line]:
    data = read(source)
    try:
        if (encoding := json.detect_encoding(data)) not in ("utf-8", "utf-8-sig"):
            data = data.decode(encoding).encode()
    except UnicodeError as error:
        raise CommandError(f"{source} is not UTF-8 or UTF-16 text. Save it as UTF-8. ({error})") from error
    first_use: dict[str, int] = {}
    for number, raw in enumerate(data.splitlines(), 1):
        if not (text := raw.removeprefix(codecs.BOM_UTF8).strip()):
            continue
        value, fault = None, None
        try:
            request = _Request.model_validate(value := parse_json(text.decode()))
            if (first := first_use.setdefault(request.custom_id, number)) != number:
                fault = f"Line {first} has the same custom_id. Give each request its own."
        except ValidationError as error:
            fault = str(invalid(error.errors())).replace("The body:", "The line:")
        except UnicodeError:
            fault = "The line is not UTF-8. Save the file as UTF-8."
        except ValueError as error:
            cause = str(error).replace("line 1 column", "column")
            fault = f"The line is {cause}. Write each request as one object on one line."
        # What is hashed is the meaning, so that a file may be saved again with other spacing, or with more lines.
        id = ID_PREFIX + hashlib.sha256(json.dumps(number if fault else value).encode()).hexdigest()[:32]
        custom_id = value.get("custom_id") if isinstance(value, dict) else None
        yield _Line(number, id, custom_id if isinstance(custom_id, str) else None, text, fault)


async def _post(connection: Connection, http: httpx.AsyncClient, request: _Request) -> httpx.Response:
    """Raises for a fault that every other line would meet too."""
    for _ in range(ATTEMPTS):
        reply = await http.post(request.url, content=json.dumps(connection.with_model(request.body)))
        if reply.status_code in (401, 403, 405) or reply.is_redirect:
            raise connection.refusal(reply)
        if (reply.status_code == 404 or reply.is_server_error) and not (await http.get("/health")).is_success:
            raise CommandError(f"{connection.url} is not a working server. Check --url, or restart it.")
        if reply.status_code not in _BUSY:
            break
        await asyncio.sleep(RETRY_SECONDS)
    return reply
