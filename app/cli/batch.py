"""Sends many requests at once and writes each one's result: the machinery of `batch` and of `run --each`."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic

import httpx
from tqdm import tqdm

from app.cli.connection import Connection, ServerError
from app.cli.job import Answer, Fault, Item, ItemT, Job
from app.cli.results import appending, keep_only, locked, printing, read_answers
from app.cli.terminal import CommandError, remark, remark_interrupted, tally
from app.protocols.common.errors import RETRY_SECONDS
from app.protocols.common.headers import NOTICE_HEADER

ATTEMPTS = 120
"""For one request, while the server says that it is full."""
_BUSY = (429, 503)
_LARGE_BYTES = 16 << 20  # Larger items are sent one at a time, since each is in memory several times over.
_MOST_NAMED = 10


class Batch(Generic[ItemT]):
    """Faulty items get their results at once. `send` gets those of the pending ones."""

    def __init__(self, job: Job[ItemT], answers: Mapping[str, Answer], write: Callable[[Item, str], None]) -> None:
        self._job, self._write = job, write
        self.faults: dict[int, str] = {}
        """By the item's number."""
        self.done = len(answers)
        """Items that have a reply, from this run or an earlier one."""
        self._kept = sum(not answer.cut_off_at for answer in answers.values())
        self.cut_off = [item for item in job.items if item.id in answers and answers[item.id].cut_off_at]
        self.pending = [item for item in job.items if not item.fault and item.id not in answers]
        for item in job.items:
            if item.fault:
                self._finish(item, None, Fault("invalid_request", item.fault))

    def send(self, connection: Connection, models: Mapping[str, str], concurrency: int) -> None:
        """`models` has the server's fingerprints by name."""
        total = len(self._job.items)
        with tqdm(total=total, initial=total - len(self.pending), unit=self._job.unit, disable=None) as bar:
            try:
                asyncio.run(self._send(connection, models, concurrency, bar))
            except ExceptionGroup as errors:  # Before Python 3.11.4, `except*` would put the error in a group again.
                raise errors.exceptions[0] from None

    def report(self, title: object) -> None:
        answered = self.done - self._kept - len(self.cut_off)
        remark(f"{title}: {tally(f'{answered} answered', self._kept, len(self.faults), len(self.cut_off))}")
        if self.faults:
            remark(f"The first was {self.faults[min(self.faults)]}")
        if self.cut_off:
            names = [str(item.name) for item in sorted(self.cut_off, key=lambda item: item.number)]
            more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
            limit = self._job.limit_name
            remark(f"Cut off by {limit} or by the end of the context: {', '.join(names[:_MOST_NAMED])}{more}.")
            remark(f"To replace them, raise {limit} and run this again.")

    async def _send(
        self, connection: Connection, models: Mapping[str, str], concurrency: int, bar: "tqdm[Any]"
    ) -> None:
        items, large = iter(self.pending), asyncio.Lock()

        async def work() -> None:
            for item in items:
                async with large if item.size > _LARGE_BYTES else contextlib.nullcontext():
                    await self._ask(connection, http, models, item)
                bar.set_postfix(failed=len(self.faults), refresh=False)
                bar.update()

        async with httpx.AsyncClient(**connection.client_options) as http, asyncio.TaskGroup() as tasks:
            for _ in range(concurrency):
                tasks.create_task(work())

    async def _ask(
        self, connection: Connection, http: httpx.AsyncClient, models: Mapping[str, str], item: ItemT
    ) -> None:
        try:
            path, request = self._job.request(item)
        except CommandError as error:
            self._finish(item, None, Fault("invalid_request", str(error)))
            return
        with connection.reaching():
            reply = await _post(connection, http, path, json.dumps(connection.with_model(request)))
        try:
            body = reply.json()
        except ValueError:  # A proxy's page.
            body = None
        response = {"status_code": reply.status_code, "request_id": reply.headers.get("x-request-id"), "body": body}
        if notice := reply.headers.get(NOTICE_HEADER):
            response["notice"] = notice
        if not (reply.is_success and isinstance(body, dict)):
            self._finish(item, response, Fault("request_failed", str(connection.refusal(reply))))
        elif (model := str(body.get("model"))) in models:
            self._finish(item, response | {"fingerprint": models[model]}, None)
        else:
            raise ServerError(f"{connection.url} now answers with another model, {model}. Serve the first one again.")

    def _finish(self, item: ItemT, response: dict[str, Any] | None, fault: Fault | None) -> None:
        result = self._job.result(item, response, fault)
        self._write(item, result.line)
        if result.failure:
            self.faults[item.number] = result.failure
        else:
            self.done += 1
        if result.cut_off:
            self.cut_off.append(item)


def run_batch(
    job: Job[ItemT], target: Path | None, connecting: contextlib.AbstractContextManager[Connection], concurrency: int
) -> Batch[ItemT]:
    """The results go to `target`, or else to standard output.

    A file is not touched until it is known that it belongs to these requests and this model.
    """
    asked = {item.id: item for item in job.items if not item.fault}
    with contextlib.ExitStack() as stack:
        target = target and stack.enter_context(locked(target))
        answers = read_answers(target, job) if target else {}
        batch: Batch[ItemT] | None = None

        @stack.push
        def report_interruption(kind: type[BaseException] | None, *_: object) -> None:
            if kind is KeyboardInterrupt:
                remark_interrupted(batch.done if batch else len(answers), len(job.items), resumable=bool(target))

        if asked:  # No model is loaded only to report faulty items.
            connection = stack.enter_context(connecting)
            models = connection.models()
            chats = (item for item in asked.values() if not item.pooled)
            for name in {name for item in chats for name in _answering(item, connection, models)}:
                models[name] = models[name] or connection.loaded_fingerprint(name)
            for answer in answers.values():
                _check_model(answer, _answering(asked[answer.id], connection, models), target, job.target_name)
        if target:
            keep_only(answers.values(), target)
        batch = Batch(job, answers, stack.enter_context(appending(target) if target else printing()))
        try:
            if batch.pending:
                batch.send(connection, models, concurrency)
        except ServerError as error:
            resuming = " Then run this command again to resume." if target else ""
            raise CommandError(f"{error}{resuming}") from None
    return batch


def _answering(item: Item, connection: Connection, models: Mapping[str, str]) -> Mapping[str, str]:
    """Those of the server's models that would answer this item now."""
    if item.pooled:
        return models
    name = connection.served_as(connection.model or item.model, models) or next(iter(models))
    return {name: models[name]}


def _check_model(answer: Answer, models: Mapping[str, str], target: Path | None, target_name: str) -> None:
    # The first release's results have only the name.
    same = answer.fingerprint in models.values() if answer.fingerprint else answer.model in models
    if not same:
        now = "other weights or another adapter under that name" if answer.model in models else ", ".join(models)
        raise CommandError(
            f"Line {answer.number} of {target} was answered by {answer.model}, but this run has {now}. "
            f"Resume with the same model, or name another {target_name}."
        )


async def _post(connection: Connection, http: httpx.AsyncClient, path: str, content: str) -> httpx.Response:
    """Raises for a fault that every other request would meet too."""
    for _ in range(ATTEMPTS):
        reply = await http.post(path, content=content)
        if reply.status_code in (401, 403, 405) or reply.is_redirect:
            raise ServerError(str(connection.refusal(reply)))
        if (reply.status_code == 404 or reply.is_server_error) and not (await http.get("/health")).is_success:
            raise ServerError(f"{connection.url} is not a working server. Check {connection.setting}, or restart it.")
        if reply.status_code not in _BUSY:
            break
        await asyncio.sleep(RETRY_SECONDS)
    return reply
