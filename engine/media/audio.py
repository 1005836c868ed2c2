"""Any sound file as mono clips at one rate. Only about one clip is in memory at a time."""

import contextlib
import itertools
import math
from collections.abc import Generator, Iterable, Iterator
from typing import IO, cast

import av
import numpy as np
import soxr
from av.audio.stream import AudioStream
from av.container import InputContainer
from numpy.typing import NDArray

from engine.errors import InvalidRequest
from engine.media import limits
from engine.media.containers import BROADCAST, format_name, open_container, stated_seconds
from engine.media.coverage import Coverage
from engine.media.cut_files import check_whole
from engine.media.faults import damaged, decoding
from engine.media.languages import Language
from engine.media.lease import Lease
from engine.media.timeline import CLOCK_LEAP
from engine.media.tracks import ranked_tracks

Samples = NDArray[np.float32]
_Block = tuple[Samples, int]  # [channels, samples], and their rate
_Piece = tuple[Samples, int, float | None]  # The same, and when they begin

_EXPECTED = "audio in a known format. Send WAV, FLAC, MP3, Ogg, Opus, M4A or WebM"
_BLOCK = 1 << 14
_TAGS = (b"ID3", b"TAG", b"LYRICS")  # APETAGEX too.
_SILENT_PEAK = 10 ** (-70 / 20)  # Above dither.
_LEAST_GAP = 0.1  # Seconds. Timestamps jitter by less.


class Sound:
    """`seconds` is the length that the headers state, if they do. Iterating yields mono blocks at `rate`, once."""

    def __init__(self, blocks: Iterator[_Block], seconds: float | None, rate: int) -> None:
        limits.check_duration(seconds or 0)
        self._blocks, self.seconds, self._rate = blocks, seconds, rate

    def __iter__(self) -> Iterator[Samples]:
        total = 0
        with decoding():
            for block in _resampled(self._blocks, self._rate):
                total += len(block)
                limits.check_duration(total / self._rate)
                yield block
        if total == 0:
            raise InvalidRequest("the audio holds no samples. Record it again.")


@contextlib.contextmanager
def open_sound(
    file: IO[bytes], rate: int, lease: Lease, language: Language | None = None, timed: bool = False
) -> Iterator[Sound]:
    """If `timed`, silence fills the times at which the track has no sound, so that samples follow the file's clock."""
    size = check_whole(file)
    with open_container(file, size, _EXPECTED) as container:
        tracks = ranked_tracks(container, language)
        index = tracks[0]
        if len(tracks) > 1:
            index = next((track for track in tracks if _has_sound(file, size, track, lease)), index)
        stream = container.streams[index]
        assert isinstance(stream, AudioStream)
        with contextlib.closing(_frames(file, size, container, index, lease)) as frames:
            pieces = _on_clock(_floats(frames), container) if timed else _floats(frames)
            yield Sound(_gathered(pieces), _stated_seconds(container, stream, size), rate)


def is_mute(file: IO[bytes], lease: Lease) -> bool:
    """Whether every sound track is silent or empty."""
    size = check_whole(file)
    with open_container(file, size, _EXPECTED) as container:
        return not any(_has_sound(file, size, track, lease) for track in ranked_tracks(container, None))


def _has_sound(file: IO[bytes], size: int, index: int, lease: Lease) -> bool:
    seconds = 0.0
    with open_container(file, size, _EXPECTED) as container, decoding():
        for samples, rate in _gathered(_floats(_frames(file, size, container, index, lease))):
            check_samples(samples)
            if np.abs(samples).max(initial=0) > _SILENT_PEAK:
                return True
            seconds += samples.shape[1] / rate
            limits.check_duration(seconds)
    return False


def _stated_seconds(container: InputContainer, stream: AudioStream, size: int) -> float | None:
    if (
        format_name(container) == "wav"
        and stream.codec.name.startswith("pcm_")
        and container.duration
        and stream.bit_rate
    ):
        # A program that writes to a pipe states a length that the file does not have.
        return min(container.duration / av.time_base, 8 * size / stream.bit_rate)
    whole = stated_seconds(container)
    if whole and stream.duration and stream.time_base:
        return min(whole, float(stream.duration * stream.time_base))
    return whole if len(container.streams) == 1 else None  # A picture may outlast its sound.


def check_samples(samples: Samples) -> None:
    if not np.abs(samples).max(initial=0) <= 2.0**31:  # NaN fails this too.
        raise damaged("some samples are not finite numbers")


def split(blocks: Iterable[Samples], rate: int, longest: int) -> Iterator[Samples]:
    """Clips of at most `longest` samples that add up to the input. Each cut is in the last third of its clip."""
    least = min(rate, longest // 3)  # The last clip gets at least this much.
    held: list[Samples] = [np.zeros(0, np.float32)]
    count = 0
    for block in blocks:
        held.append(block)
        count += len(block)
        while count >= longest + least:
            rest = np.concatenate(held) if len(held) > 1 else held[0]
            cut = _quietest(rest, rate, longest * 2 // 3, longest)
            yield rest[:cut].copy()
            held, count = [rest[cut:]], count - cut
    rest = np.concatenate(held)
    if count > longest:
        cut = _quietest(rest, rate, longest * 2 // 3, count - least)
        yield rest[:cut]
        rest = rest[cut:]
    if len(rest):
        yield rest


def _quietest(samples: Samples, rate: int, start: int, stop: int) -> int:
    """The middle of the quietest fifth of a second; the latest, among equals. Gaps inside a word are shorter."""
    step, width = rate // 100, 20
    steps = (stop - start) // step
    energy = np.square(samples[start : start + steps * step], dtype=np.float64).reshape(steps, step).sum(axis=1)
    windows = np.convolve(energy, np.ones(width), "valid")
    return start + (len(windows) - 1 - int(np.argmin(windows[::-1])) + width // 2) * step


def _frames(
    file: IO[bytes], size: int, container: InputContainer, index: int, lease: Lease
) -> Generator[av.AudioFrame]:
    coverage = Coverage(file, size, container, lease)
    for packet in container.demux():
        lease.check()
        try:
            if packet.stream.index == index:
                yield from cast("list[av.AudioFrame]", packet.decode())
            coverage.add(packet)
        except av.FFmpegError:
            # Joined and retagged MP3 files hold tags and padding between their frames.
            data = bytes(packet)
            if format_name(container) != "mp3" or not (data.startswith(b"\0\0") or any(tag in data for tag in _TAGS)):
                coverage.check_joins()
                raise
    coverage.check()


def _floats(frames: Iterator[av.AudioFrame]) -> Iterator[_Piece]:
    """The frames as float32. Their format, rate and channels may change midway."""
    for (_, _, channels, rate), run in itertools.groupby(frames, _shape):
        converter = av.AudioResampler("flt")  # Interleaved, since PyAV miscounts the planes of eight channels or more.
        for frame in run:
            for converted in converter.resample(frame):
                samples = np.frombuffer(memoryview(converted.planes[0]), np.float32, converted.samples * channels)
                yield samples.reshape(-1, channels).T.copy(), rate, frame.time


def _shape(frame: av.AudioFrame) -> tuple[str, str, int, int]:
    layout = frame.layout
    return frame.format.name, layout.name, layout.nb_channels, frame.sample_rate


def _on_clock(pieces: Iterator[_Piece], container: InputContainer) -> Iterator[_Piece]:
    """Where the clock goes back, or leaps in a broadcast format, another recording begins, with no gap before it."""
    longest = CLOCK_LEAP if format_name(container) in BROADCAST else math.inf
    due = latest = (container.start_time or 0) / av.time_base
    for number, (samples, rate, time) in enumerate(pieces):
        if time is not None:
            if time < latest - _LEAST_GAP or (number > 0 and time > due + longest):
                due = time
            if time > due + _LEAST_GAP:
                limits.check_duration(time - due)
                for left in range(round((time - due) * rate), 0, -_BLOCK):
                    yield np.zeros((len(samples), min(left, _BLOCK)), np.float32), rate, None
                due = time
            latest = time
        due += samples.shape[1] / rate
        yield samples, rate, time


def _gathered(pieces: Iterator[_Piece]) -> Iterator[_Block]:
    """Joins frames, which last only a few milliseconds each, into blocks."""
    held: list[Samples] = []
    count, shape = 0, (0, 0)
    for samples, rate, _ in pieces:
        if held and (count >= _BLOCK or shape != (len(samples), rate)):
            yield np.concatenate(held, axis=1), shape[1]
            held, count = [], 0
        held.append(samples)
        count, shape = count + samples.shape[1], (len(samples), rate)
    if held:
        yield np.concatenate(held, axis=1), shape[1]


def _mono(block: Samples) -> Samples:
    check_samples(block)
    if len(block) == 1:
        return block.reshape(-1)
    mean: Samples = block.mean(axis=0)
    energies = np.square(block).sum(axis=1)
    # A miswired cable inverts one channel, and the mean of the two is silence.
    cancelled = len(block) == 2 and np.square(mean).sum() < 0.01 * energies.max()
    return np.ascontiguousarray(block[0]) if cancelled else mean


def _resampled(blocks: Iterator[_Block], rate: int) -> Iterator[Samples]:
    """soxr at the quality that librosa and transformers ask of it, as a stream."""
    resampler, current = None, rate
    for block, block_rate in blocks:
        if block_rate != current:
            if block_rate not in limits.SAMPLE_RATES:
                rates = limits.SAMPLE_RATES
                raise InvalidRequest(f"its sample rate is {block_rate} Hz. Use {rates[0]} to {rates[-1]} Hz.")
            if resampler is not None:
                yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
            resampler = None if block_rate == rate else soxr.ResampleStream(block_rate, rate, 1, quality="HQ")
            current = block_rate
        yield _mono(block) if resampler is None else resampler.resample_chunk(_mono(block))
    if resampler is not None:
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
