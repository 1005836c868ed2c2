"""A batch's file of results, which is its only state.

Each result's id is the hash of its request, which is how a later run knows what is left.
"""

import contextlib
import json
import os
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import filelock

from app.cli.terminal import CommandError

ID_PREFIX = "batch_req_"
_OPENING = b'{"id": "' + ID_PREFIX.encode()


@dataclass(frozen=True, slots=True)
class Answer:
    """A result that is no failure."""

    number: int
    """Of its line."""
    model: str
    fingerprint: str


@contextlib.contextmanager
def locked(target: Path) -> Iterator[Path]:
    """Its real path, which no other batch writes meanwhile."""
    if target.exists() and not target.is_file():
        raise CommandError(f"{target} is not a plain file. The results need one, so that a batch can resume.")
    target = target.resolve()
    lock = target.with_name(f"{target.name}.lock")
    try:
        with filelock.FileLock(lock, blocking=False), contextlib.ExitStack() as stack:
            if os.name != "nt":  # There filelock removes it.
                stack.callback(lock.unlink, missing_ok=True)
            yield target
    except filelock.Timeout:
        raise CommandError(f"Another batch is writing {target}. Wait for it, or name another file.") from None
    except OSError as error:
        raise CommandError(f"Cannot write {target}: {error.strerror}.") from error


def read_answers(target: Path, asked: Container[str]) -> dict[str, Answer]:
    """By id. Failures are left out, to be tried again, and so is a line that a kill cut short."""
    answers: dict[str, Answer] = {}
    if not target.exists():
        return answers
    with target.open("rb") as file:
        for number, text in enumerate(file, 1):
            try:
                result = json.loads(text)
                id, custom_id = str(result["id"]), result["custom_id"]
                if result["error"]:
                    continue
                response = result["response"]
                answer = Answer(number, str(response["body"]["model"]), str(response.get("fingerprint", "")))
            except (ValueError, LookupError, TypeError):
                torn = not text.endswith(b"\n") and _OPENING.startswith(text[: len(_OPENING)])
                if torn or not text.strip():
                    continue
                raise CommandError(f"Line {number} of {target} is not a result. Name another file.") from None
            if id not in asked:
                raise CommandError(
                    f"Line {number} of {target} answers a request, {custom_id!r}, that has since changed or gone. "
                    "Delete that line, or name another file."
                )
            answers.setdefault(id, answer)
    return answers


def keep_only(answers: Iterable[Answer], target: Path) -> None:
    if not target.exists():
        return
    numbers, kept = {answer.number for answer in answers}, target.with_name(f"{target.name}.kept")
    try:
        with target.open("rb") as old, kept.open("wb") as new:
            kept.chmod(target.stat().st_mode)
            new.writelines(text.rstrip() + b"\n" for number, text in enumerate(old, 1) if number in numbers)
            new.flush()
            os.fsync(new.fileno())
        kept.replace(target)
    finally:
        kept.unlink(missing_ok=True)
