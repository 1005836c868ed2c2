"""Finds files that end before their own structure says they do, where no stated length shows it (see coverage.py)."""

import os
from typing import IO, Literal

from engine.media.faults import cut_short

_MOST_CHUNKS = 100_000
_MOST_GIF_BLOCKS = 1_000_000
_OGG_PAGE = 27 + 255 + 255 * 255


def check_whole(file: IO[bytes]) -> int:
    """Returns how many of its bytes a decoder should see."""
    size = file.seek(0, os.SEEK_END)
    head = _read(file, 0, 12)
    if head[:4] == b"RIFF":
        whole = _chunks(file, size, "little")
    elif head[:4] == b"RF64":  # WAV with a size of 64 bits, which is -1 in a pipe.
        whole = int.from_bytes(_read(file, 20, 8), "little", signed=True) <= size
    elif head[:4] == b"FORM":
        whole = _chunks(file, size, "big")
    elif head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide"):
        whole = _boxes(file, size)
    elif head[:4] == b"\x1aE\xdf\xa3":
        whole = _matroska(file, size)
    elif head[:4] == b"OggS":
        whole = _ogg(_read(file, max(0, size - _OGG_PAGE), _OGG_PAGE))
    elif head[:4] == b"GIF8":
        size = _gif(file, size)
        whole = size > 0
    else:
        whole = True
    if not whole:
        raise cut_short()
    return size


def _read(file: IO[bytes], start: int, count: int) -> bytes:
    file.seek(start)
    return file.read(count)


def _chunks(file: IO[bytes], size: int, order: Literal["little", "big"]) -> bool:
    """WAV, AVI and AIFF: the chunk that holds the samples must fit."""
    at = 12
    for _ in range(_MOST_CHUNKS):
        if at + 12 > size:
            break
        header = _read(file, at, 12)
        length = int.from_bytes(header[4:8], order)
        if header[:4] in (b"data", b"SSND") or header[8:] == b"movi":
            return _stands_for_unknown(length) or at + 8 + length <= size + 1
        at += 8 + length + length % 2
    return True


def _stands_for_unknown(length: int) -> bool:
    """A program that writes to a pipe states about the most that fits, or a round number of gigabytes."""
    near = any(abs(length - round(length / unit) * unit) <= 4096 for unit in (10**9, 1 << 30))
    return length >= 0x7F000000 or (near and length > 4096)


def _gif(file: IO[bytes], size: int) -> int:
    """Where its last frame ends, or 0 if that is cut. FFmpeg takes whatever follows for a damaged frame."""

    def palette(flags: bytes) -> int:
        return 6 << (flags[0] & 7) if flags and flags[0] & 0x80 else 0

    at, end, inside = 13 + palette(_read(file, 10, 1)), 0, b""
    for _ in range(_MOST_GIF_BLOCKS):
        block = _read(file, at, 10)
        if not block:
            return 0 if inside in (b",", b"!\xf9") else end  # A frame, or the delay that announces one.
        if inside:  # Runs of bytes, each behind its length, up to an empty one.
            at += 1 + block[0]
            if not block[0]:
                end, inside = at if inside == b"," else end, b""
        elif block[:1] == b",":
            at, inside = at + 11 + palette(block[9:]), b","
        elif block[:1] == b"!":
            at, inside = at + 2, block[:2]
        elif block[:1] == b"\0":
            at += len(block) - len(block.lstrip(b"\0"))
        else:
            return end
    return size


def _boxes(file: IO[bytes], size: int) -> bool:
    """MP4, MOV and M4A. Cameras append trailers of their own, so only the boxes that matter must fit."""
    at = 0
    for _ in range(_MOST_CHUNKS):
        if at + 8 > size:
            break
        header = _read(file, at, 16)
        length = int.from_bytes(header[8:] if header[:4] == b"\0\0\0\1" else header[:4])
        if length < 8:  # 0 means "to the end of the file".
            break
        at += length
        if at > size:
            return header[4:8] not in (b"mdat", b"moov", b"moof")
    return True


def _matroska(file: IO[bytes], size: int) -> bool:
    """The EBML header, then the segment. A live recording leaves the segment's size unknown: all ones."""
    at = 0
    for _ in range(2):
        header = _read(file, at, 12)
        if len(header) < 12 or header[4] == 0:
            return False
        width = 9 - header[4].bit_length()
        unknown = (1 << 7 * width) - 1
        length = int.from_bytes(header[4 : 4 + width]) & unknown
        if length == unknown:
            return True
        at += 4 + width + length
        if at > size:
            return False
    return True


def _ogg(tail: bytes) -> bool:
    """The last page must be complete. Live recordings often lack the end-of-stream flag, so it proves nothing."""
    page = tail[max(0, tail.rfind(b"OggS\0")) :]
    return len(page) > 27 and 27 + page[26] + sum(page[27 : 27 + page[26]]) <= len(page)
