"""The user's files and standard input, as parts of a message."""

import base64
import contextlib
import io
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from app.cli.terminal import CommandError
from engine import InvalidRequest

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
    check_size(path, len(data))
    return data


def check_size(path: Path, size: int) -> None:
    if size > MOST_BYTES:
        raise CommandError(f"{path} is over {MOST_BYTES >> 30} GiB. Split it.")


def read_schema(path: Path) -> dict[str, Any]:
    try:
        schema = json.loads(read(path))  # Given bytes, json tells UTF-8 from UTF-16 and skips a byte order mark.
    except UnicodeError as error:
        raise CommandError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(schema, dict):
        raise CommandError(f'{path} must hold a JSON Schema, which is an object such as {{"type": "string"}}.')
    return schema


def opened(path: Path) -> contextlib.AbstractContextManager[IO[bytes]]:
    try:
        return contextlib.nullcontext(sys.stdin.buffer) if path == STDIN else path.open("rb")
    except OSError as error:
        raise CommandError(unreadable(path, error)) from error


def unreadable(path: Path, error: OSError) -> str:
    return f"Cannot read {path}: {error.strerror}."


def text_part(text: str) -> InputPart:
    return InputPart("the prompt", {"type": "input_text", "text": text})


def attached_file(path: Path) -> InputPart:
    name = os.fsencode(path.name).decode(errors="replace")  # A request must be UTF-8, and a name need not be.
    return _attachment(name, read(path))


def piped_part(data: bytes) -> InputPart:
    """Text becomes a part of the prompt itself."""
    from engine import decode_text, file_kind  # They are slow to import.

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
