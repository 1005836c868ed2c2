"""The user's files and standard input, as parts of a message."""

import base64
import codecs
import contextlib
import io
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import av
from av.container import InputContainer
from av.stream import Disposition

from app.cli.connection import CommandError
from engine import InvalidRequest, decode_text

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
    if _document_type(data) != "text/plain":
        return _attachment("standard input", data)
    try:
        return text_part(decode_text(data).rstrip())
    except InvalidRequest as error:
        raise CommandError(f"Standard input: {error}") from error


def duration(file: IO[bytes]) -> float | None:
    """Of a recording, in seconds. For some formats it is a guess."""
    with _probed(file) as container:
        return container.duration / av.time_base if container and container.duration else None


def _attachment(name: str, data: bytes) -> InputPart:
    """The content decides, since names mislead: a .ts is code or a film, and a .webm may hold only sound."""
    if not data:
        raise CommandError(f"{name} is empty.")
    media_type = _document_type(data)
    uri = f"data:{media_type or 'application/octet-stream'};base64,{base64.b64encode(data).decode()}"
    if not media_type and (kind := _medium(data)):
        return InputPart(name, {"type": f"input_{kind}", "url": uri})
    # What is left is the server's to tell: it reads a DOCX, and says what is wrong with a damaged MP4.
    return InputPart(name, {"type": "input_file", "filename": name, "file_data": uri})


def _medium(data: bytes) -> str | None:
    with _probed(io.BytesIO(data)) as container:
        if container is None:
            return None
        if not container.streams.audio:
            return "image"  # The server itself tells a silent film from a picture.
        filmed = any(Disposition.attached_pic not in stream.disposition for stream in container.streams.video)
        return "video" if filmed else "audio"


def _document_type(data: bytes) -> str | None:
    if data.startswith(b"%PDF-"):
        return "application/pdf"
    is_text = b"\0" not in data[:8192] or data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return "text/plain" if is_text else None


@contextlib.contextmanager
def _probed(file: IO[bytes]) -> Iterator[InputContainer | None]:
    with contextlib.ExitStack() as stack:
        try:  # With no protocol, a playlist cannot make FFmpeg open what it names.
            container = av.open(file, "r", options={"protocol_whitelist": "none"}, metadata_errors="replace")
        except (av.FFmpegError, OSError, ValueError):
            yield None
        else:
            yield stack.enter_context(container)
