"""A video's frames. Packets are read without decoding to choose frames; then only what leads to those is decoded."""

from __future__ import annotations

import bisect
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import cast

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream
from PIL import Image

from engine.errors import InvalidRequest
from engine.media import limits
from engine.media.containers import BROADCAST, format_name, stated_seconds
from engine.media.coverage import Coverage
from engine.media.faults import damaged, decoding, several_files
from engine.media.hdr import is_hdr, tone_mapped
from engine.media.images import Resize, on_white, upright
from engine.media.lease import Lease
from engine.media.timeline import CLOCK_LEAP, Pace, Schedule

_READ_WHOLE = 120  # Seconds. Up to here, reading every packet costs less than seeking.
_REORDER = 1.0  # Seconds by which packets may be stored out of the order in which they are shown.
_MOST_PACKETS = limits.SECONDS * 120
# The signs of a display matrix's (a, b, c, d), as EXIF orientations.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


class NoPicture(InvalidRequest):
    """Browsers label a recording in WebM or MP4 as a video."""


@dataclass(frozen=True)
class Frame:
    seconds: float
    image: Image.Image


class Video:
    """`scout` and `reader` are the same file opened twice, and `coverage` is the scout's.

    A stamp is a time in the stream's own units.
    """

    def __init__(
        self, scout: InputContainer, reader: InputContainer, coverage: Coverage, pace: Pace, lease: Lease
    ) -> None:
        self._scout, self._reader, self._lease = scout, reader, lease
        self._coverage = coverage
        self._stream = _picture_stream(scout)
        self.size = self._stream.width, self._stream.height
        limits.check_size(*self.size, limits.FRAME_PIXELS)
        stated = stated_seconds(scout) or 0
        limits.check_duration(stated)
        self._unit = self._stream.time_base or Fraction(1, av.time_base)
        self._seen: dict[int, int] = {}  # Each frame's stamp, and that of the keyframe from which it is decoded.
        self._end = -math.inf
        self._seeks = stated > _READ_WHOLE and scout.format.name != "ogg"
        with decoding():
            self._scan(None, _REORDER * 2 if self._seeks else math.inf)
            if not self._seen:
                raise damaged("its video stream holds no frames")
            self._first = min(self._seen)
            if self._seeks:
                self._scan(self._first + round(stated / self._unit), math.inf)
            coverage.check(sought=self._seeks)
            self.seconds = float((self._end - self._first) * self._unit)
            limits.check_duration(self.seconds)
            self._chosen = self._choose(pace.schedule(self.seconds))
        self._check_work()

    def __len__(self) -> int:
        return len(self._chosen)

    def frames(self, resize: Resize) -> Iterator[Frame]:
        stream = self._reader.streams[self._stream.index]
        assert isinstance(stream, VideoStream)
        stream.codec_context.options = {"max_pixels": str(2 * limits.FRAME_PIXELS)}
        stream.thread_type, stream.thread_count = "AUTO", 2
        pending = deque(self._chosen)
        # PyAV's default one lasts as long as the calling thread, and holds megabytes and a thread for each core.
        converter = VideoReformatter()
        with decoding():
            for frame in self._decode(stream, pending):
                # Not every packet gives a frame (VP8 has hidden ones), so the next one may stand in.
                if frame.pts is None or not pending or frame.pts < pending[0]:
                    continue
                if frame.is_corrupt:
                    break
                while pending and pending[0] <= frame.pts:
                    pending.popleft()
                yield Frame(self._time(frame.pts), _render(frame, stream, resize, converter))
        if pending:
            raise damaged("a frame cannot be decoded")

    def _decode(self, stream: VideoStream, pending: deque[int]) -> Iterator[av.VideoFrame]:
        """Decodes towards the first of `pending`, which the caller shortens, and jumps to its keyframe if it can."""
        codec, wanted = stream.codec_context, set(pending)
        packets = self._packets(self._reader)
        reached = None  # The latest keyframe that the decoder has had.
        while pending:
            key = self._seen[pending[0]]
            if reached is None or key > reached:
                if reached is not None:
                    codec.flush_buffers()
                if self._seeks and key > self._first:
                    self._reader.seek(key, stream=stream)
                    packets = self._packets(self._reader)
                packet = next((packet for packet in packets if packet.pts == key), None)
            else:
                packet = next(packets, None)
            if packet is None:
                yield from codec.decode(None)
                return
            if packet.is_keyframe:
                reached = packet.pts
            if codec.name == "h264":  # Its non-reference flag is exact. HEVC's holds only within a layer.
                codec.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            yield from codec.decode(packet)
            # A keyframe that is wanted alone can be pushed out now. Otherwise it would take several more frames.
            if pending and pending[0] == packet.pts == key and (len(pending) == 1 or self._seen[pending[1]] > key):
                yield from codec.decode(None)
                if pending and pending[0] == key:
                    return

    def _time(self, stamp: int) -> float:
        return float((stamp - self._first) * self._unit)

    def _packets(self, container: InputContainer) -> Iterator[av.Packet[VideoStream]]:
        packets, name = self._demux(container), format_name(container)
        if name in BROADCAST:
            return _in_one_timeline(packets, CLOCK_LEAP / float(self._unit))
        return _in_one_timeline(packets, math.inf) if name in ("matroska", "flv") and not self._seeks else packets

    def _demux(self, container: InputContainer) -> Iterator[av.Packet[VideoStream]]:
        for packet in container.demux():
            self._lease.check()
            if container is self._scout:
                self._coverage.add(packet)
            if packet.stream.index != self._stream.index:
                continue
            if packet.pts is None:  # AVI keeps only decoding times.
                packet.pts = packet.dts
            if packet.size and packet.pts is not None:
                yield cast("av.Packet[VideoStream]", packet)

    def _scan(self, start: int | None, seconds: float) -> None:
        """Notes the frames from the keyframe before `start` until `seconds` after `start`."""
        if start is not None:
            self._scout.seek(start, stream=self._stream)
        key = earlier_key = None
        span, latest = seconds / float(self._unit), -math.inf
        for packet in self._packets(self._scout):
            stamp = packet.pts or 0
            if packet.is_keyframe:
                if (latest - stamp) * self._unit > _REORDER and self._scout.format.name.startswith("matroska"):
                    raise several_files()  # A long one is read by its index, which covers the first alone.
                key, earlier_key = stamp, key
            latest = max(latest, stamp)
            # In an open group of pictures, frames stored after a keyframe but shown before it need the one before.
            origin = key if key is not None and stamp >= key else earlier_key
            if origin is None or packet.is_discard:  # A trimmed video keeps the frames that its first depends on.
                continue
            self._seen[stamp] = origin
            self._end = max(self._end, stamp + max(packet.duration or 0, 1))
            start = stamp if start is None else start
            if stamp > start + span:
                return
            if len(self._seen) > _MOST_PACKETS:
                raise InvalidRequest(f"it has over {_MOST_PACKETS:,} frames. Send it in parts.")

    def _choose(self, schedule: Schedule) -> list[int]:
        for target in schedule.targets if self._seeks else ():
            # Far enough to meet the next keyframe in most videos, however long the gaps between targets grow.
            self._scan(self._first + round(target / self._unit), min(schedule.reach, 5) + _REORDER)
        stamps = sorted(self._seen)
        unit = float(self._unit)
        times = [(stamp - self._first) * unit for stamp in stamps]
        keys = [time for stamp, time in zip(stamps, times, strict=True) if self._seen[stamp] == stamp]
        # The last frame stays near the end, where a keyframe could be many seconds early.
        picks = [schedule.pick(target, times, keys) for target in schedule.targets[1:-1]]
        picks += [0, schedule.pick(schedule.targets[-1], times)]
        return [stamps[index] for index in sorted(set(picks))]

    def _check_work(self) -> None:
        stamps, runs = sorted(self._seen), {self._seen[stamp]: stamp for stamp in self._chosen}
        count = sum(bisect.bisect(stamps, last) - bisect.bisect_left(stamps, key) for key, last in runs.items())
        if count * self._stream.width * self._stream.height > limits.DECODED_PIXELS:
            raise InvalidRequest(
                f"its keyframes are so far apart that {count:,} frames would have to be decoded. Encode it again "
                "with a keyframe every few seconds."
            )


def _in_one_timeline(packets: Iterator[av.Packet[VideoStream]], gap: float) -> Iterator[av.Packet[VideoStream]]:
    """Recordings that were joined end to end each have a clock of their own. Each is moved to follow the last."""
    shift, joined = 0, False
    latest = end = stored = None  # The greatest stamp so far, when that frame ends, and the last decoding time.
    for packet in packets:
        stamp = packet.pts or 0
        if latest is not None and end is not None:
            back = stored is not None and packet.dts is not None and packet.dts < stored
            joined |= back or (packet.is_keyframe and stamp + shift <= latest) or stamp + shift > end + gap
            if joined and not packet.is_keyframe:  # It began between two keyframes.
                continue
            if joined:
                shift, joined = end - stamp, False
                stored = None
        # Not every packet states a duration.
        step = packet.dts - stored if packet.dts is not None and stored is not None else 0
        stored, packet.pts = packet.dts, stamp + shift
        if packet.dts is not None:
            packet.dts += shift
        if latest is None or packet.pts > latest:
            latest, end = packet.pts, packet.pts + max(packet.duration or 0, step, 1)
        yield packet


def _picture_stream(container: InputContainer) -> VideoStream:
    cover = av.stream.Disposition.attached_pic
    streams = [stream for stream in container.streams.video if not stream.disposition & cover]
    if not streams:
        raise NoPicture("the file has no picture or video stream. If it is a recording, send it as audio.")
    for stream in streams:
        if stream.codec_context is not None:
            return stream
    raise InvalidRequest("the video's codec is not supported. Convert it to H.264, HEVC, VP9 or AV1.")


def _render(frame: av.VideoFrame, stream: VideoStream, resize: Resize, converter: VideoReformatter) -> Image.Image:
    limits.check_size(frame.width, frame.height, limits.FRAME_PIXELS)
    orientation = 1
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        a, b, _, c, d = np.round(np.frombuffer(bytes(matrix), np.int32)[:5] / 65536).clip(-1, 1).astype(int).tolist()
        orientation = _ORIENTATIONS.get((a, b, c, d), 1)
    # Pixels need not be square.
    shown = max(1, round(frame.width * (stream.sample_aspect_ratio or 1))), frame.height
    size = resize.fit(*(shown[::-1] if orientation > 4 else shown))
    if is_hdr(frame):
        width, height = size[::-1] if orientation > 4 else size
        image = tone_mapped(frame, min(width, frame.width), min(height, frame.height), converter)
    else:
        clear = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
        image = on_white(Image.fromarray(converter.reformat(frame, format="rgba" if clear else "rgb24").to_ndarray()))
    return upright(image, orientation).resize(size, resize.resample)
