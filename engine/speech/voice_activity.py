"""Finds speech in a stream of sound, and cuts it at its pauses."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import webrtcvad
from numpy.lib.stride_tricks import sliding_window_view

from engine.errors import InvalidRequest
from engine.media.audio import Samples

RATE = 16_000
_FRAME = 320  # 20 ms. What follows is in frames.
_MOMENT = 5  # Energies are averaged over this many.
_LEAST_SPEECH = 7  # A click lasts six at most, in that average.
_LEAST_PAUSE = 6  # The stops inside a word are shorter.
_LEAST_PIECE = 50
_TAIL = 10  # Kept after the last word, whose end may be too faint to detect.
_CLIP = 1450  # With its padding, a piece is still one clip to the model.
_FLOOR_SPAN = 250
_BAND = slice(6, 70)  # 300 to 3,500 Hz, where speech is. Rumble lies below, and swells and fades by itself.
_NOISE_LEVEL = 10 ** (-51 / 20)
_SURELY_HEARD = 30  # Times the floor. WebRTC's detector can take a hummed note for noise, however loud.
_SILENT, _LOUDEST_FLOOR = 1e-10, 1e-3  # Energies. The first is a third of the last bit of 16.


@dataclass(frozen=True)
class VoiceDetection:
    """Times are seconds."""

    threshold: float = 0.5
    """From 0 to 1. Higher needs speech to stand further out from the noise."""
    padding: float = 0.3
    """How much of the sound before an utterance belongs to it."""
    silence: float = 0.5
    """A pause this long ends an utterance."""
    longest: float = 7.0
    """An utterance that passes this is cut at a shorter pause, if it has one."""

    def __post_init__(self) -> None:
        if not (0 <= self.threshold <= 1 and 0 <= self.padding <= 10 and 0 <= self.silence <= 10 and self.longest >= 2):
            raise InvalidRequest("threshold must be 0 to 1, padding and silence 0 to 10 s, and longest 2 s or more.")


@dataclass(frozen=True)
class Utterance:
    """Times are seconds from the start of the stream."""

    start: float
    end: float
    samples: Samples
    """At 16 kHz. They include the padding around `start` and `end`."""


class _Detector:
    """WebRTC's detector misses quiet speech, and takes loud or new noise for speech.

    So it hears the noise at one level, and is believed only while the sound stands out from that noise.
    """

    def __init__(self, threshold: float) -> None:
        self._vad, self._least_ratio = webrtcvad.Vad(0), 1 + 16 ** (threshold - 0.5)
        self._recent: deque[float] = deque(maxlen=_MOMENT)
        self._moments: deque[float] = deque(maxlen=_FLOOR_SPAN)
        self._unmuted = 0  # Frames since the last that was silent.
        self.floor = _LOUDEST_FLOOR

    def is_speech(self, frame: Samples, energy: float, coming: float | None) -> bool:
        """`coming` is the floor of the sound that follows, if that is known."""
        self._recent.append(energy)
        moment = sum(self._recent) / len(self._recent)
        self._unmuted = self._unmuted + 1 if energy > _SILENT else 0
        if self._unmuted >= _MOMENT:  # A muted microphone says nothing of the room.
            self._moments.append(moment)
        past = min(self._moments, default=_LOUDEST_FLOOR)
        if coming is not None and self._unmuted < _FLOOR_SPAN:
            past = _SILENT  # At the start or after a silence, only what follows shows the noise.
        self.floor = min(max(past, coming or 0), _LOUDEST_FLOOR)
        scaled = (frame * (_NOISE_LEVEL / self.floor**0.5)).clip(-1, 1)
        voiced = self._vad.is_speech((scaled * 32767).astype(np.int16).tobytes(), RATE)
        return (voiced and moment > self._least_ratio * self.floor) or energy > _SURELY_HEARD * self.floor


class Listener:
    """Holds the sound that has not been given out. With no `detection`, only `flush` gives any."""

    def __init__(self, detection: VoiceDetection | None) -> None:
        self._rest = np.zeros(0, np.float32)  # Less than a frame.
        self._frames: list[Samples] = []
        self._energies: list[float] = []  # 0 where there is no speech.
        self._offset = 0  # Samples before the first frame.
        self._first: int | None = None  # The first frame of speech, and the one after its last.
        self._last = self._run = 0
        self.detect(detection)

    def detect(self, detection: VoiceDetection | None) -> None:
        self._detection, self._detector = detection, _Detector(detection.threshold) if detection else None

    @property
    def speaking(self) -> bool:
        return self._first is not None

    @property
    def held(self) -> float:
        """In seconds."""
        return (len(self._frames) * _FRAME + len(self._rest)) / RATE

    def hear(self, samples: Samples, ahead: Samples | None = None) -> Iterator[float | Utterance]:
        """Yields the time at which an utterance's samples begin as soon as it is known, and later the utterance.

        `ahead` is the sound that follows, if that is known. It tells a noise that has begun from speech.
        """
        samples = np.concatenate([self._rest, samples])
        whole = len(samples) // _FRAME * _FRAME
        frames, self._rest = samples[:whole].reshape(-1, _FRAME), samples[whole:]
        floors = [] if ahead is None else _coming_floors(np.concatenate([samples, ahead]))
        comings = itertools.chain(floors, itertools.repeat(None))
        for frame, energy, coming in zip(frames, _energies(samples).tolist(), comings, strict=False):
            voiced = self._detector is not None and self._detector.is_speech(frame, energy, coming)
            self._frames.append(frame)
            self._energies.append(energy * voiced)
            self._run = self._run + 1 if voiced else 0
            if self._detection:
                yield from self._step(self._detection)

    def flush(self) -> Utterance:
        """All that is held, speech or not."""
        self._frames.append(self._rest)
        self._rest, self._run = self._rest[:0], 0
        return self._cut(len(self._frames), self._last if self.speaking else len(self._frames))

    def skip(self, samples: Samples) -> None:
        """Forgets what is held and these samples. Later times still count them."""
        self.flush()
        self._offset += len(samples)

    def _step(self, detection: VoiceDetection) -> Iterator[float | Utterance]:
        count = len(self._frames)
        if self._first is None:
            self._drop(max(0, count - self._run - _frames(detection.padding)))
            if self._run >= _LEAST_SPEECH:
                self._first, self._last = len(self._frames) - self._run, len(self._frames)
                yield self._offset / RATE
        elif self._run:
            self._last = count
            longest = _frames(detection.longest)
            if count - self._first > longest and (cut := self._pause(self._first, count >= max(_CLIP, 2 * longest))):
                yield self._cut(cut, cut)
                self._first, self._last = 0, len(self._frames)
                yield self._offset / RATE
        elif count - self._last >= _frames(detection.silence):
            yield self._cut(min(count, self._last + _TAIL), self._last)

    def _pause(self, first: int, forced: bool) -> int | None:
        """The middle of the longest pause that is over; if there is none and one is `forced`, the quietest moment."""
        assert self._detector
        start = first + _LEAST_PIECE
        energies = np.array(self._energies[start:-_LEAST_SPEECH])
        quiet = energies < max(energies.mean() / 30, min(2.5 * self._detector.floor, energies.mean() / 2))
        edges = np.flatnonzero(np.diff(quiet, prepend=False))
        runs = [(end - begin, (begin + end) // 2) for begin, end in zip(edges[::2], edges[1::2], strict=False)]
        length, middle = max(runs, default=(0, 0))
        if length >= _LEAST_PAUSE:
            return start + int(middle)
        late = len(energies) * 2 // 3
        return start + late + int(np.argmin(energies[late:])) if forced else None

    def _cut(self, count: int, last: int) -> Utterance:
        samples = np.concatenate(self._frames[:count])
        start, end = self._offset + (self._first or 0) * _FRAME, self._offset + min(last * _FRAME, len(samples))
        self._drop(count)
        self._first = None
        return Utterance(start / RATE, end / RATE, samples)

    def _drop(self, count: int) -> None:
        self._offset += sum(map(len, self._frames[:count]))
        del self._frames[:count], self._energies[:count]


def utterances(blocks: Iterable[Samples], detection: VoiceDetection) -> Iterator[Utterance]:
    """Those of a whole recording."""
    listener, held, span = Listener(detection), np.zeros(0, np.float32), _FLOOR_SPAN * _FRAME
    for block in itertools.chain(blocks, [None]):
        held = held if block is None else np.concatenate([held, block])
        if block is not None and len(held) < 2 * span:  # Each look ahead costs as much as a span.
            continue
        now, held = np.split(held, [len(held) if block is None else max(0, len(held) - span)])
        yield from (heard for heard in listener.hear(now, held) if isinstance(heard, Utterance))
    if listener.speaking:
        yield listener.flush()


def _energies(samples: Samples) -> Samples:
    """Of each whole frame, within the band."""
    frames, window = samples[: len(samples) // _FRAME * _FRAME].reshape(-1, _FRAME), np.hanning(_FRAME)
    power = np.abs(np.fft.rfft(frames * window)[:, _BAND]) ** 2
    return np.asarray(2 * power.sum(axis=1) / (_FRAME * np.square(window).sum()), np.float32)


def _coming_floors(samples: Samples) -> list[float]:
    """For each frame that has enough sound after it, the energy of the quietest moment there."""
    if len(samples) < _FLOOR_SPAN * _FRAME:
        return []
    moments = sliding_window_view(_energies(samples), _MOMENT).mean(axis=1)
    return list(map(float, sliding_window_view(moments, _FLOOR_SPAN - _MOMENT + 1).min(axis=1)))


def is_silence(samples: Samples) -> bool:
    """Whether it is faint and steady throughout, and even a keen detector hears no speech in it."""
    window = 5 * _FRAME
    if len(samples) <= window or samples.var() > _LOUDEST_FLOOR:
        return False
    changes = np.diff(samples)  # Rumble swells and fades by itself, and has little part in these.
    energies = changes[: len(changes) // window * window].reshape(-1, window).var(axis=1)
    if energies.max() > 2 * max(energies.min(), 10 * _SILENT):
        return False
    return next(utterances([samples], VoiceDetection(threshold=0.4)), None) is None


def _frames(seconds: float) -> int:
    return round(seconds * RATE / _FRAME)
