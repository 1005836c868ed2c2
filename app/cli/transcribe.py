"""`gemma-server transcribe`: a recording to text or subtitles."""

import contextlib
import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import av
from tqdm import tqdm

from app.cli.connection import Connection
from app.cli.files import opened, read
from app.cli.terminal import CommandError, remark


@contextlib.contextmanager
def recording(path: Path) -> Iterator[IO[bytes]]:
    """A file is sent from the disk. Only what comes through a pipe is held in memory."""
    with opened(path) if path.is_file() else io.BytesIO(read(path)) as file:
        yield file


def _seconds(file: IO[bytes]) -> int:
    """For the progress bar: 0 if the length is unknown, and for some formats a guess."""
    try:  # With no protocol, a playlist cannot make FFmpeg open what it names.
        with av.open(file, "r", options={"protocol_whitelist": "none"}, metadata_errors="replace") as container:
            return math.ceil((container.duration or 0) / av.time_base)
    except (av.FFmpegError, OSError, ValueError):
        return 0


def transcribe(connection: Connection, name: str, file: IO[bytes], fields: dict[str, str]) -> str:
    """`fields` are those of the route's form."""
    total = _seconds(file)
    file.seek(0)
    request = {"data": connection.with_model(fields | {"progress": "true"}), "files": {"file": ("recording", file)}}
    end = None
    with tqdm(total=total or None, unit="s", desc=name, disable=None) as bar:
        try:
            for event in connection.events("/v1/audio/transcriptions", **request):
                if event["type"] == "transcript.progress":
                    bar.update(min(int(event["seconds"]), total or math.inf) - bar.n)
                elif event["type"] == "transcript.file":
                    bar.update(max(total - bar.n, 0))  # The recording may end in silence.
                    end = event
        except CommandError as error:
            raise CommandError(str(error).replace("file: ", f"{name}: ", 1)) from error
    if end is None:
        raise CommandError("The server broke the transcript off.")
    if notice := end.get("notice"):
        remark(notice)
    return str(end["content"])
