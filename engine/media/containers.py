"""Opens a file with FFmpeg, which may read that file and nothing else."""

import contextlib
import os
from collections.abc import Iterator
from typing import IO

import av
from av.container import InputContainer

from engine.errors import InvalidRequest
from engine.media import limits
from engine.media.faults import damaged

# Demuxers that hold their own data. Playlists (hls, dash, concat) and image sequences name other files.
_FORMATS = "aac,ac3,aiff,amr,asf,au,avi,caf,flac,flv,gif,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav"
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none", "max_pixels": str(2 * limits.FRAME_PIXELS)}
_OPTIONS["merge_pmt_versions"] = "1"  # Joined MPEG-TS recordings may number their streams differently.


class _Cursor:
    """A position of its own in a shared file. It has no name, so FFmpeg tells the format from the bytes alone."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file, self._at, self._size = file, 0, size

    def read(self, count: int) -> bytes:
        if self._at >= self._size:
            return b""
        self._file.seek(self._at)
        data = self._file.read(min(count, self._size - self._at))
        self._at += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        target = offset + (0, self._at, self._size)[whence]
        if not 0 <= target < 1 << 62:
            return -1  # FFmpeg's way to fail. PyAV would print an exception and raise it from some later call.
        self._at = target
        return target

    def tell(self) -> int:
        return self._at


@contextlib.contextmanager
def open_container(file: IO[bytes], size: int, expected: str) -> Iterator[InputContainer]:
    """`size` is from `check_whole`. `expected` ends the sentence "it is not ...", for a file in no known format."""
    try:
        container = av.open(_Cursor(file, size), "r", options=dict(_OPTIONS), metadata_errors="replace")
    except (av.FFmpegError, ValueError) as error:
        file.seek(0)
        head = file.read(12)
        if head[4:8] == b"ftyp" or head[:4] in (b"RIFF", b"OggS", b"fLaC", b"\x1aE\xdf\xa3"):
            raise damaged("its headers cannot be read") from error
        raise InvalidRequest(f"it is not {expected}.") from error
    with container:
        yield container


def stated_seconds(container: InputContainer) -> float | None:
    """The length in the headers. Other formats' figures are guesses from the bit rate, and may be far out."""
    if container.duration and container.format.name.split(",")[0] in ("mov", "matroska", "flac", "ogg"):
        return container.duration / av.time_base
    return None
