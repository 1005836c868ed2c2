"""The user's files and standard input, as parts of a message."""

import base64
import contextlib
import io
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from app.cli.terminal import CommandError
from engine import InvalidRequest, decode_text, file_kind

MOST_BYTES = 2 << 30
STDIN = Path("-")


@dataclass(frozen=True)
class InputPart:
    name: str
    """What an error calls it."""
    body: dict[str, str]
    """As the Responses API spells it."""


def read(path: Path) -> bytes:
    with opened(path) as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise CommandError(f"{path} is over {MOST_BYTES >> 30} GiB. Split it.")
    return data


def opened(path: Path) -> contextlib.AbstractContextManager[IO[bytes]]:
    try:
        return contextlib.nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb")
    except OSError as error:
        raise CommandError(f"Cannot read {path}: {error.strerror}.") from error


def text_part(text: str) -> InputPart:
    return InputPart("the prompt", {"type": "input_text", "text": text})


def attached_file(path: Path) -> InputPart:
    return _attachment(path.name, read(path))


def piped_part(data: bytes) -> InputPart:
    """Text becomes a part of the prompt itself."""
    if file_kind(io.BytesIO(data)) != "text":
        return _attachment("standard input", data)
    try:
        return text_part(decode_text(data).rstrip())
    except InvalidRequest as error:
        raise CommandError(f"Standard input: {error}") from error


def _attachment(name: str, data: bytes) -> InputPart:
    if not data:
        raise CommandError(f"{name} is empty.")
    uri = f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"
    return InputPart(name, {"type": "input_file", "filename": name, "file_data": uri})
