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
_OPTIONS["max_size"] = "32768"  # Bytes in a packet of WAV. Each packet has a cost.
BROADCAST = ("mpegts", "mpeg")
# How each format's files begin.
SIGNATURES = {
    b"RIFF": ("wav", "avi"),
    b"RF64": ("wav",),
    b"riff": ("w64",),
    b"FORM": ("aiff",),
    b"caff": ("caf",),
    b".snd": ("au",),
    b"#!AMR": ("amr",),
    b"fLaC": ("flac",),
    b"OggS\0\2": ("ogg",),
    b"\x1aE\xdf\xa3": ("matroska",),
    b"ftyp": ("mov",),  # Behind four bytes of length.
    b"FLV\1": ("flv",),
    b"0&\xb2u": ("asf",),
}


class _Cursor:
    """Reads part of a shared file at its own position. It has no name, so FFmpeg tells the format from the bytes."""

    def __init__(self, file: IO[bytes], start: int, size: int, told_size: int) -> None:
        self._file, self._start, self._size, self._told_size = file, start, size, told_size
        self._at = 0

    def read(self, count: int) -> bytes:
        if self._at >= self._size:
            return b""
        self._file.seek(self._start + self._at)
        data = self._file.read(min(count, self._size - self._at))
        self._at += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        target = offset + (0, self._at, self._told_size)[whence]
        if not 0 <= target < 1 << 62:
            return -1  # FFmpeg's way to fail. PyAV would print an exception and raise it from some later call.
        self._at = target
        return target

    def tell(self) -> int:
        return self._at


def open_part(
    file: IO[bytes], start: int, end: int, format: str | None = None, told_size: int | None = None
) -> InputContainer:
    cursor = _Cursor(file, start, end - start, end - start if told_size is None else told_size)
    return av.open(cursor, "r", format, options=dict(_OPTIONS), metadata_errors="replace")


@contextlib.contextmanager
def open_container(file: IO[bytes], size: int, expected: str) -> Iterator[InputContainer]:
    """`size` is from `check_whole`. `expected` ends the sentence "it is not ...", for a file in no known format."""
    try:
        container = open_part(file, 0, size)
    except (av.FFmpegError, ValueError) as error:
        file.seek(0)
        if has_signature(file.read(12)):
            raise damaged("its headers cannot be read") from error
        raise InvalidRequest(f"it is not {expected}.") from error
    with container:
        yield container


def has_signature(head: bytes) -> bool:
    return head[4:8] == b"ftyp" or any(head.startswith(signature[:4]) for signature in SIGNATURES)


def format_name(container: InputContainer) -> str:
    return container.format.name.split(",")[0]


def stated_seconds(container: InputContainer) -> float | None:
    """The length in the headers. Other formats' figures are guesses from the bit rate, and may be far out."""
    if container.duration and format_name(container) in ("mov", "matroska", "flac", "ogg"):
        return container.duration / av.time_base
    return None
