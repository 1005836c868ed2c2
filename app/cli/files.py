"""The user's files and standard input, as parts of a message."""

import base64
import contextlib
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from app.cli.connection import CommandError
from engine import InvalidRequest, decode_text, file_kind

MOST_BYTES = 2 << 30
STDIN = Path("-")
_MEDIA_TYPES: dict[str | None, str] = {"pdf": "application/pdf", "text": "text/plain"}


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
    data = read(path)
    return _attachment(path.name, data, file_kind(data))


def piped_part(data: bytes) -> InputPart:
    """Text becomes a part of the prompt itself."""
    kind = file_kind(data)
    if kind != "text":
        return _attachment("standard input", data, kind)
    try:
        return text_part(decode_text(data).rstrip())
    except InvalidRequest as error:
        raise CommandError(f"Standard input: {error}") from error


def _attachment(name: str, data: bytes, kind: str | None) -> InputPart:
    if not data:
        raise CommandError(f"{name} is empty.")
    uri = f"data:{_MEDIA_TYPES.get(kind, 'application/octet-stream')};base64,{base64.b64encode(data).decode()}"
    if kind in ("image", "audio", "video"):
        return InputPart(name, {"type": f"input_{kind}", "url": uri})
    # The server also reads a DOCX, and says what is wrong with a damaged MP4.
    return InputPart(name, {"type": "input_file", "filename": name, "file_data": uri})
