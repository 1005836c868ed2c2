"""Finds files that end before their own structure says they do, or go on with another file. Decoders say nothing."""

import os
from typing import IO, Literal

from engine.media.faults import damaged, several_files
from engine.media.lease import Lease

_MOST_CHUNKS = 100_000
_MOST_GIF_BLOCKS = 1_000_000
_OGG_PAGE = 27 + 255 + 255 * 255
_SEARCHED = (b"FLV\1", b"0&\xb2u", b"caff", b"riff")  # FLV, ASF, CAF and Wave64, whose first bytes never vary.


def check_whole(file: IO[bytes], lease: Lease) -> int:
    """Returns how many of its bytes a decoder should see."""
    size = file.seek(0, os.SEEK_END)
    head = _read(file, 0, 12)
    if head[:4] == b"RIFF":
        whole = _chunks(file, size, head, "little")
    elif head[:4] == b"FORM":
        whole = _chunks(file, size, head, "big")
    elif head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide"):
        whole = _boxes(file, size)
    elif head[:4] == b"\x1aE\xdf\xa3":
        whole = _matroska(file, size)
    elif head[:4] == b"OggS":
        whole = _ogg(_read(file, max(0, size - _OGG_PAGE), _OGG_PAGE))
    elif head[:4] == b"GIF8":
        size = _gif(file, size)
        whole = size > 0
    elif head[:4] in _SEARCHED:
        for at in range(1, size, 1 << 20):
            lease.check()
            if head in _read(file, at, (1 << 20) + len(head)):
                raise several_files()
        whole = True
    else:
        whole = _mp3(file, size, head)
    if not whole:
        raise damaged("it ends before its headers say it should")
    return size


def _read(file: IO[bytes], start: int, count: int) -> bytes:
    file.seek(start)
    return file.read(count)


def _chunks(file: IO[bytes], size: int, head: bytes, order: Literal["little", "big"]) -> bool:
    """WAV, AVI and AIFF: the chunk that holds the samples must fit."""
    following = _read(file, 8 + int.from_bytes(head[4:8], order), 13).removeprefix(b"\0")
    if head[8:] != b"AVI " and (following[:4], following[8:12]) == (head[:4], head[8:]):  # FFmpeg reads on in AVI.
        raise several_files()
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
    at, has_samples = 0, False
    for _ in range(_MOST_CHUNKS):
        if at + 8 > size:
            break
        header = _read(file, at, 16)
        length = int.from_bytes(header[8:] if header[:4] == b"\0\0\0\1" else header[:4])
        if length < 8:  # 0 means "to the end of the file".
            break
        if header[4:8] == b"ftyp" and has_samples:
            raise several_files()
        at, has_samples = at + length, has_samples or header[4:8] == b"mdat"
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


def _mp3(file: IO[bytes], size: int, head: bytes) -> bool:
    """Only an MP3 whose first frame is a Xing header states its size."""
    start = 0
    if head[:3] == b"ID3":
        start = 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:10])))
    frame = _read(file, start, 64)
    at = max(frame.find(b"Xing"), frame.find(b"Info"))
    if frame[:1] != b"\xff" or not 0 <= at <= 48 or frame[at + 7] & 3 != 3:  # Flags: a frame count, a byte count.
        return True
    # Some encoders count tags that an editor may since have shortened.
    return size >= 0.98 * int.from_bytes(frame[at + 12 : at + 16])
