"""Headerless mono sound that arrives in pieces, as from a microphone or a telephone line."""

import io
from typing import Literal

import numpy as np
import soundfile
import soxr

from engine.media.audio import Samples
from engine.speech.voice_activity import RATE


class PcmStream:
    """Gives samples at 16 kHz. PCM_16 is little-endian, and the other two are G.711."""

    def __init__(self, encoding: Literal["PCM_16", "ULAW", "ALAW"], rate: int) -> None:
        self._encoding, self._rate, self._width = encoding, rate, 2 if encoding == "PCM_16" else 1
        self._resampler = soxr.ResampleStream(rate, RATE, 1, quality="HQ")
        self._odd = b""

    def seconds(self, data: bytes) -> float:
        return len(data) / self._width / self._rate

    def decode(self, data: bytes, last: bool = False) -> Samples:
        """The resampler holds some milliseconds back until `last`. A new stream may follow that."""
        data = self._odd + data
        whole = len(data) - len(data) % self._width
        self._odd = b"" if last else data[whole:]
        layout = {"samplerate": self._rate, "channels": 1, "format": "RAW", "subtype": self._encoding}
        samples, _ = soundfile.read(io.BytesIO(data[:whole]), dtype="float32", endian="LITTLE", **layout)
        resampled = np.asarray(self._resampler.resample_chunk(samples, last=last), np.float32)
        if last:
            self._resampler.clear()
        return resampled
