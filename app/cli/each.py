"""`gemma-server run --each`: one question about every file in a folder."""

import contextlib
import hashlib
import math
import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from app.cli.files import InputPart, attached_file, check_size, unreadable
from app.cli.job import Answer, Fault, Item, Job, Result, digest
from app.cli.run import CUT_JSON, Question, in_users_words
from app.cli.terminal import CommandError, json_line

MOST_FILES = 100_000
_HIDDEN_ON_WINDOWS = ("thumbs.db", "desktop.ini")


@dataclass(frozen=True, slots=True, kw_only=True)
class _File(Item):
    path: Path


class Folder(Job[_File]):
    unit, limit_name, opening = "file", "--max-tokens", b'{"file": "'
    target_name = "--output file"

    def __init__(self, folder: Path, question: Question, output: Path | None, ignored: Iterable[Path]) -> None:
        """`ignored` files are the command's own, such as its schema. So is its output."""
        self._folder, self._question, self._resumable = folder, question, output is not None
        if not os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
            raise CommandError(f"{folder} is not a folder. --each takes a folder, and --file a file.")
        # An answer that ended by itself stays good under any limit that it fits in.
        self._limit = question.options["max_output_tokens"] or math.inf
        options = {name: value for name, value in question.options.items() if name != "max_output_tokens"}
        self._asked = digest([options, [part.body for part in (*question.files, *question.texts)]])
        found = list(islice(_walk(folder, _own_files(output, ignored)), MOST_FILES + 1))
        if not found:
            raise CommandError(f"{folder} holds no files, or only hidden ones.")
        if len(found) > MOST_FILES:
            raise CommandError(f"{folder} holds over {MOST_FILES:,} files. Take its subfolders one at a time.")
        self.items = [self._file(number, path, fault) for number, (path, fault) in enumerate(found, 1)]
        self._ids = {item.id for item in self.items if not item.fault}

    def request(self, item: _File) -> tuple[str, dict[str, Any]]:
        file = attached_file(item.path.absolute())  # A file may be named -.
        content = [part.body for part in self._parts(file)]
        message = {"role": "user", "content": content}
        return "/v1/responses", {**self._question.options, "input": [message], "store": False}

    def result(self, item: _File, response: dict[str, Any] | None, fault: Fault | None) -> Result:
        if response is None or fault:
            assert fault
            return self._failure(item, self._explained(item, response, fault.message))
        body = response["body"]
        cut_off = body["status"] == "incomplete"
        if cut_off and self._question.has_schema:
            return self._failure(item, CUT_JSON)
        if not cut_off and body["status"] != "completed":
            return self._failure(item, "The server stopped before the reply was complete.")
        messages = [output for output in body["output"] if output["type"] == "message"]
        result = {"file": item.name, "text": "".join(part["text"] for each in messages for part in each["content"])}
        if cut_off:
            result["cut_off_at"] = body["usage"]["output_tokens"]
        if "notice" in response:
            result["notice"] = response["notice"]
        if self._resumable:
            result |= {"id": item.id, "model": body["model"], "fingerprint": response["fingerprint"]}
            result["tokens"] = body["usage"]["output_tokens"]
        return Result(json_line(result), None, cut_off)

    def answer(self, number: int, result: Any) -> Answer | None:
        id, name = str(result["id"]), str(result["file"])
        if "error" in result:
            return None
        cut_off_at = int(result.get("cut_off_at", 0)) or None
        # Older results have no count, but each word took a token or more.
        tokens = int(result.get("tokens") or cut_off_at or len(str(result["text"]).split()))
        return Answer(number, id, name, str(result["model"]), str(result["fingerprint"]), cut_off_at, tokens)

    def replaces(self, answer: Answer) -> bool:
        return answer.id in self._ids and answer.cut_off_at is not None and self._limit > answer.cut_off_at

    def mismatch(self, answer: Answer) -> str | None:
        if answer.id not in self._ids:
            return f"is out of date: the prompt or the options have changed, or {answer.name!r} has changed or is gone"
        if answer.tokens > self._limit:
            return f"is a longer reply than --max-tokens {self._limit} allows"
        return None

    def _file(self, number: int, path: Path, fault: str | None) -> _File:
        size, content = 0, None
        if not fault:
            try:
                size, content = self._examine(path)
            except CommandError as error:
                fault = str(error)
            except OSError as error:
                fault = unreadable(path, error)
        id = digest([self._asked, path.relative_to(self._folder).as_posix(), content])
        return _File(number=number, id=id, name=str(path), fault=fault, size=size, path=path)

    def _examine(self, path: Path) -> tuple[int, str | None]:
        """Its size, and its hash if a later run will want it."""
        with path.open("rb") as file:
            check_size(path, size := os.fstat(file.fileno()).st_size)
            return size, hashlib.file_digest(file, "sha256").hexdigest() if self._resumable else None

    def _parts(self, file: InputPart) -> list[InputPart]:
        """The files that all requests share come first, where the server's prefix cache holds them."""
        return [*self._question.files, file, *self._question.texts]

    def _explained(self, item: _File, response: dict[str, Any] | None, message: str) -> str:
        """Raises if the schema is at fault, as it would be for every file."""
        message = in_users_words(message, self._parts(InputPart(item.path.name, {})))
        with contextlib.suppress(LookupError, TypeError):
            if response and response["body"]["error"]["param"] == "text.format.schema":
                raise CommandError(message)
        return message

    def _failure(self, item: _File, message: str) -> Result:
        result = {"file": item.name, "error": message} | ({"id": item.id} if self._resumable else {})
        return Result(json_line(result), f"{item.name}: {message.removeprefix(f'{item.path.name}: ')}")


def _own_files(output: Path | None, ignored: Iterable[Path]) -> list[os.stat_result]:
    own: list[Path | int] = [*ignored, 1, 2]  # The shell may have pointed the standard streams into the folder.
    if output:
        own += [output, Path(f"{output}.lock"), Path(f"{output}.kept")]
    return [os.stat(each) for each in own if os.path.exists(each)]  # noqa: PTH110, PTH116 (two are descriptors)


def _walk(folder: Path, own: list[os.stat_result]) -> Iterator[tuple[Path, str | None]]:
    """Each file in the order of their names, or the fault that keeps it from being read."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        yield folder, unreadable(folder, error)
        return
    for path in paths:
        if path.name.startswith(".") or path.name.lower() in _HIDDEN_ON_WINDOWS:
            continue
        try:
            status = path.stat()
        except OSError as error:
            yield path, unreadable(path, error)
            continue
        if any(os.path.samestat(status, each) for each in own):
            continue
        if stat.S_ISREG(status.st_mode):
            yield path, None
        elif stat.S_ISDIR(status.st_mode) and not path.is_symlink():
            yield from _walk(path, own)
        else:
            yield path, "It is not a plain file, and a link to a folder is not followed."
