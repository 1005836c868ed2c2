"""Any sound file as mono clips at one rate. Only about one clip is in memory at a time."""

import contextlib
import os
from collections.abc import Generator, Iterable, Iterator
from typing import IO

import av
import numpy as np
import soundfile
import soxr
from av.audio.stream import AudioStream
from av.container import InputContainer
from numpy.typing import NDArray

from engine.errors import InvalidRequest
from engine.media import limits
from engine.media.containers import open_container, stated_seconds
from engine.media.faults import damaged, decoding
from engine.media.lease import Lease
from engine.media.truncation import check_whole

Samples = NDArray[np.float32]
_Block = tuple[Samples, int]  # [channels, samples], and their rate

_EXPECTED = "audio in a known format. Send WAV, FLAC, MP3, Ogg, Opus, M4A or WebM"
_BLOCK = 1 << 16
_TAGS = (b"ID3", b"TAG", b"LYRICS")  # APETAGEX too.


class NoSamples(InvalidRequest):
    """An empty track: a fault in a recording, but none in a video."""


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
            raise NoSamples("the audio holds no samples. Record it again.")


@contextlib.contextmanager
def open_sound(file: IO[bytes], rate: int, lease: Lease) -> Iterator[Sound]:
    size = check_whole(file, lease)
    if (wav := _open_wav(file, size)) is not None:
        with wav:
            yield Sound(_wav_blocks(wav, lease), wav.frames / wav.samplerate, rate)
        return
    with open_container(file, size, _EXPECTED) as container:
        if not container.streams.audio:
            raise InvalidRequest("the file has no audio stream. Send a recording with sound.")
        if (stream := audible_stream(container)) is None:
            raise InvalidRequest("the audio's codec is not supported. Convert it to WAV, FLAC, MP3, AAC or Opus.")
        with contextlib.closing(_decoded_blocks(container, stream, lease)) as blocks:
            yield Sound(blocks, _stated_seconds(container, stream), rate)


def _stated_seconds(container: InputContainer, stream: AudioStream) -> float | None:
    whole = stated_seconds(container)
    if whole and stream.duration and stream.time_base:
        return min(whole, float(stream.duration * stream.time_base))
    return whole if len(container.streams) == 1 else None  # A picture may outlast its sound.


def audible_stream(container: InputContainer) -> AudioStream | None:
    """The default track, or else the first that FFmpeg can decode. iPhones add a spatial one that it cannot."""
    streams = [stream for stream in container.streams.audio if stream.codec_context is not None]
    return max(streams, key=lambda stream: bool(stream.disposition & av.stream.Disposition.default), default=None)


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


def _open_wav(file: IO[bytes], size: int) -> soundfile.SoundFile | None:
    """None leaves the file to FFmpeg, which also reads compressed WAV and the unfinished headers of a pipe."""
    file.seek(0)
    head = file.read(12)
    if head[:4] != b"RIFF" or head[8:] != b"WAVE" or int.from_bytes(head[4:8], "little") + 8 != size:
        return None
    file.seek(0)
    try:
        wav = soundfile.SoundFile(_Unnamed(file))
    except soundfile.SoundFileError:
        return None
    if wav.frames > 0 and wav.subtype.startswith(("PCM", "FLOAT", "DOUBLE")):
        return wav
    wav.close()
    return None


class _Unnamed:
    """soundfile takes a name that ends in .raw at its word, and prints a traceback when a seek fails."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.read, self.tell = file, file.read, file.tell

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._file.seek(offset, whence)


def _wav_blocks(wav: soundfile.SoundFile, lease: Lease) -> Iterator[_Block]:
    while len(block := wav.read(max(1024, _BLOCK // wav.channels), dtype="float32", always_2d=True)):
        lease.check()
        yield np.ascontiguousarray(block.T), wav.samplerate


def _decoded_blocks(container: InputContainer, stream: AudioStream, lease: Lease) -> Generator[_Block]:
    """Frames are a few milliseconds each, so they are gathered into blocks. Rate and channels may change midway."""
    held: list[Samples] = []
    count, shape, seconds = 0, (0, 0), 0.0
    for frame in _frames(container, stream, lease):
        samples = _to_float(frame)
        if held and (count >= _BLOCK or shape != (len(samples), frame.sample_rate)):
            yield np.concatenate(held, axis=1), shape[1]
            held, count = [], 0
        held.append(samples)
        count, shape = count + frame.samples, (len(samples), frame.sample_rate)
        seconds += frame.samples / frame.sample_rate
    if held:
        yield np.concatenate(held, axis=1), shape[1]
    # FLAC states its exact length, and nothing in its structure shows a cut.
    if container.format.name == "flac" and seconds < (stated_seconds(container) or 0) - 0.001:
        raise damaged("it ends before its headers say it should")


def _frames(container: InputContainer, stream: AudioStream, lease: Lease) -> Iterator[av.AudioFrame]:
    for packet in container.demux(stream):
        lease.check()
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            # Joined and retagged MP3 files hold tags and padding between their frames.
            data = bytes(packet)
            if container.format.name != "mp3" or not (data.startswith(b"\0\0") or any(tag in data for tag in _TAGS)):
                raise


def _to_float(frame: av.AudioFrame) -> Samples:
    """[channels, samples], from -1 to 1."""
    channels = frame.layout.nb_channels
    kind = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}[frame.format.name.rstrip("p")]
    if frame.format.is_planar and channels > 1:
        if channels >= 8:  # PyAV miscounts the planes of such frames, and then reads past them.
            return _to_float(av.AudioResampler("flt").resample(frame)[0])
        raw = np.stack([np.frombuffer(memoryview(plane), kind, frame.samples) for plane in frame.planes])
    else:
        raw = np.frombuffer(memoryview(frame.planes[0]), kind, frame.samples * channels).reshape(-1, channels).T
    with np.errstate(all="ignore"):  # check_samples refuses what does not fit.
        samples: Samples = raw.astype(np.float32)
    if kind == "u1":
        samples -= 128
    if kind[0] != "f":
        samples /= 2.0 ** (8 * raw.itemsize - 1)
    return samples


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
