"""Compares the packets that FFmpeg read with the file: its stated length, and the bytes that no decoder used.

FFmpeg says nothing when a file ends early, or when another file follows it.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import av
from av.container import InputContainer

from engine.media.containers import BROADCAST, SIGNATURES, format_name, open_part
from engine.media.faults import cut_short, several_files
from engine.media.lease import Lease

_UNIT = 128  # Bytes of the file for each flag in `Coverage._used`.
_CHUNK = 1 << 20
_BOUNDED = ("wav", "aiff", "caf", "w64", "mov")  # FFmpeg stops where the first file does.
_CHAINED = ("ogg", "matroska", "avi")  # FFmpeg reads on into a second file, with the first one's decoders.
_HEADERLESS = ("aac", "ac3", "mp3", "mpeg", "mpegts")  # These have no signature, and play from any point.
_MOST_SIGNATURES = 1000
_MOST_GAPS = 8
_LEAST_PACKETS = 4
# FFmpeg's duration for these is a guess unless it is told that the file has this size.
_SIZE_FOR_NO_GUESS = {"mp3": 1, "asf": 0}


@dataclass
class _Progress:
    """Of one stream. Stamps are in its own units."""

    end_stamp: int = 0
    last_stamp: int | None = None
    last_byte: int = 0
    restarts: int = 0
    """How often its clock went back, as it does where another recording begins."""
    restart_byte: int = 0


class Coverage:
    """Call `add` with every packet of every stream, except those that a decoder rejected."""

    def __init__(self, file: IO[bytes], size: int, container: InputContainer, lease: Lease) -> None:
        self._file, self._size, self._container, self._lease = file, size, container, lease
        self._format = format_name(container)
        self._used = bytearray(size // _UNIT + 1)
        self._first = size  # The earliest byte of any packet.
        self._position = self._end = 0  # Of the latest packet.
        self._streams: defaultdict[int, _Progress] = defaultdict(_Progress)
        self._ran_out = False  # The file ended inside the latest packet.

    def add(self, packet: av.Packet[Any]) -> None:
        if not packet.size:
            return
        start = self._end  # The packets of one page or block share its position.
        if packet.pos is not None and packet.pos != self._position:
            start = self._position = packet.pos
        self._first, self._end = min(self._first, start), min(start + packet.size, self._size)
        first, last = start // _UNIT, self._end // _UNIT
        self._used[first : last + 1] = b"\1" * (last + 1 - first)
        self._ran_out = packet.is_corrupt
        progress = self._streams[packet.stream_index]
        progress.last_byte = start
        if packet.pts is not None:
            progress.end_stamp = max(progress.end_stamp, packet.pts + (packet.duration or 0))
        if packet.dts is not None:
            if progress.last_stamp is not None and packet.dts < progress.last_stamp:
                progress.restarts += 1
                progress.restart_byte = start
            progress.last_stamp = packet.dts

    def check(self, sought: bool = False) -> None:
        """Once the last packet has been added. If the reader `sought`, only what follows that packet is looked at."""
        self.check_joins(sought)
        if self._format in BROADCAST and self._a_stream_stopped():
            raise several_files()
        streams = self._container.streams
        is_counted = self._format == "w64" or any(stream.frames > 0 for stream in streams)
        ends = [progress.end_stamp * (streams[index].time_base or 0) for index, progress in self._streams.items()]
        if (self._ran_out and is_counted) or max(ends, default=0) < self._least_seconds():
            raise cut_short()

    def check_joins(self, sought: bool = False) -> None:
        tail = max(0, self._used.rfind(1)) * _UNIT
        takes_anything = self._format in ("flac", "au") or (self._format in ("wav", "caf") and self._ran_out)
        only_tail = sought or (self._format in _BOUNDED and not takes_anything)
        for count, (at, formats) in enumerate(self._signatures(tail if only_tail else self._first)):
            if count == _MOST_SIGNATURES or any(self._is_lost(at, format, tail) for format in formats):
                raise several_files()
        gaps = [] if sought else [match.span() for match in re.finditer(b"\0{2,}(?=\1)", self._used)]
        gaps.sort(key=lambda gap: gap[0] - gap[1])
        spans = [(start * _UNIT, end * _UNIT) for start, end in gaps[:_MOST_GAPS]]
        spans.append((tail + _UNIT, self._size))
        if takes_anything:  # Its packets run to the end of the file, whatever is there.
            spans.append((max(self._first, self._size - _CHUNK // 8), self._size))
        for start, end in spans:
            # A tag or an index may come first, so ever shorter ends of the gap are tried.
            length = min(end - start, _CHUNK)
            while length > _UNIT:
                if self._plays(end - length, end):
                    raise several_files()
                length //= 2

    def _a_stream_stopped(self) -> bool:
        """Whether a joined recording lacks one of the first one's streams. Its sound may then pass for a picture."""
        streams = self._container.streams
        media = [each for index, each in self._streams.items() if streams[index].type in ("audio", "video")]
        return any(
            one.restarts < other.restarts and one.last_byte < other.restart_byte
            for one, other in itertools.permutations(media, 2)
        )

    def _least_seconds(self) -> float:
        """How far the packets must reach. cut_files.py checks the formats whose stated length is not to be trusted."""
        stated = self._container.duration
        if self._format in _SIZE_FOR_NO_GUESS:
            with open_part(self._file, 0, self._size, self._format, _SIZE_FOR_NO_GUESS[self._format]) as header:
                stated = header.duration
        seconds = (stated or 0) / av.time_base
        if self._format in ("flv", "asf"):  # The last frame may not say how long it is shown.
            return seconds - 1.5
        if self._format in ("mp3", "flac", "au"):  # Some MP3 encoders count their own header as a frame.
            return seconds - min(0.1, seconds / 200) + (self._container.start_time or 0) / av.time_base
        return 0

    def _signatures(self, start: int) -> Iterator[tuple[int, tuple[str, ...]]]:
        for offset in range(start, self._size, _CHUNK):
            self._lease.check()
            self._file.seek(offset)
            data = self._file.read(_CHUNK + 8)
            for signature, formats in SIGNATURES.items():
                at = -1
                while 0 <= (at := data.find(signature, at + 1)) < _CHUNK:
                    if (begins := offset + at - 4 * formats.count("mov")) > 0:
                        yield begins, formats

    def _is_lost(self, at: int, format: str, tail: int) -> bool:
        """Whether a second file begins at this byte, and FFmpeg did not decode it."""
        self._lease.check()
        with contextlib.suppress(av.FFmpegError, ValueError), open_part(self._file, at, self._size, format) as other:
            if format == self._format and format in _CHAINED and at < tail:
                return _codecs(other) != _codecs(self._container)
            return any(packet.size for packet in itertools.islice(other.demux(), 1))
        return False

    def _plays(self, start: int, end: int) -> bool:
        self._lease.check()
        run = 0
        with contextlib.suppress(av.FFmpegError, ValueError), open_part(self._file, start, end) as other:
            for packet in other.demux() if format_name(other) in _HEADERLESS else ():
                try:
                    is_media = packet.stream.type == "video" or (packet.stream.type == "audio" and packet.decode())
                except av.FFmpegError:
                    is_media = False
                run = run + 1 if packet.size and is_media else 0
                if run == _LEAST_PACKETS:
                    return True
        return False


def _codecs(container: InputContainer) -> list[tuple[object, ...]]:
    return [(stream.type, stream.codec_context and stream.codec_context.name) for stream in container.streams]
