"""Where a batch's results go. A file of them is the batch's only state."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
from tqdm import tqdm

from app.cli.job import Answer, Item, Job
from app.cli.terminal import CommandError, show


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


def read_answers(target: Path, job: Job[Any]) -> dict[str, Answer]:
    """By id. Left out, to be asked again, are failures, a line that a kill cut short, and what the job replaces."""
    answers: dict[str, Answer] = {}
    if not target.exists():
        return answers
    with target.open("rb") as file:
        for number, text in enumerate(file, 1):
            try:
                answer = job.answer(number, json.loads(text))
            except (ValueError, LookupError, TypeError) as error:
                ours = job.opening.startswith(text[: len(job.opening)])
                torn = ours and isinstance(error, ValueError) and not text.endswith(b"\n")
                if torn or not text.strip():
                    continue
                raise CommandError(
                    f"Line {number} of {target} is not a result. Name another {job.target_name}."
                ) from None
            if answer is None or job.replaces(answer):
                continue
            if mismatch := job.mismatch(answer):
                raise CommandError(
                    f"Line {number} of {target} {mismatch}. "
                    f"Name another {job.target_name} to start over, or delete the lines that no longer apply."
                )
            answers.setdefault(answer.id, answer)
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


@contextlib.contextmanager
def appending(target: Path) -> Iterator[Callable[[Item, str], None]]:
    """Each result is written at once, so that a kill loses none."""

    def write(_: Item, line: str) -> None:
        file.write(line.encode())
        file.flush()

    with target.open("ab") as file:
        yield write


@contextlib.contextmanager
def printing() -> Iterator[Callable[[Item, str], None]]:
    """To standard output, in the order of the items."""
    held: dict[int, str] = {}
    due = 1

    def write(item: Item, line: str) -> None:
        nonlocal due
        held[item.number] = line
        with tqdm.external_write_mode():
            while due in held:
                show(held.pop(due))
                due += 1

    try:
        yield write
    finally:
        show("".join(held[number] for number in sorted(held)))
