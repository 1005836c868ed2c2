"""Gemma 4's audio: log-mel features, and the calls to the audio encoder."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from engine.arrays import Feed, Floats
from engine.errors import GenerationFailed, StartupError
from engine.inputs.multimodal import Encoder
from engine.media.audio import Samples
from engine.media.mel import mel_filters

_FRAMES_A_TOKEN = 4  # The encoder starts with two convolutions of stride 2.
_PADDED_TO = 128  # Samples. The reference pads so, and the graph has only been seen to run on what that gives.
# No published checkpoint changes these. One that does is refused, not misheard.
_FIXED: Mapping[str, Any] = {
    "dither": 0,
    "preemphasis": 0,
    "input_scale_factor": 1,
    "per_bin_mean": None,
    "per_bin_stddev": None,
}


class Features:
    """Built from processor_config.json."""

    def __init__(self, processor: Mapping[str, Any], cache_dir: Path) -> None:
        section = processor.get("feature_extractor", {})
        for key, value in _FIXED.items():
            if section.get(key, value) != value:
                raise StartupError(
                    f"processor_config.json sets feature_extractor.{key}, which is not implemented. "
                    "Set Options.audio to false to serve this model without audio."
                )
        self.rate = int(section.get("sampling_rate", 16000))
        self._frame = int(section.get("frame_length", self.rate // 50))
        self._hop = int(section.get("hop_length", self.rate // 100))
        self._fft = int(section.get("fft_length", 1 << (self._frame - 1).bit_length()))
        self._floor = float(section.get("mel_floor", 1e-3))
        self.samples_a_token = self._hop * _FRAMES_A_TOKEN
        self.longest = int(processor.get("audio_seq_length", 750)) * self.samples_a_token
        self._window = np.hanning(self._frame + 1)[:-1].astype(np.float32)
        band = float(section.get("min_frequency", 0)), float(section.get("max_frequency", 8000))
        self._filters = mel_filters(cache_dir, self.rate, self._fft, int(section.get("feature_size", 128)), *band)

    def _frames(self, samples: int) -> int:
        """The first frame is centered on the first sample, and each needs one sample beyond its window."""
        return max(1, (samples + self._frame // 2 - self._frame - 1) // self._hop + 1)

    def tokens(self, samples: int) -> int:
        return math.ceil(self._frames(samples) / _FRAMES_A_TOKEN)

    def feed(self, clip: Samples) -> Feed:
        """[1, frames, mels] features and their [1, frames] mask. A clip shorter than a frame is filled with silence."""
        real, total = self._frames(len(clip)), self._frames(math.ceil(len(clip) / _PADDED_TO) * _PADDED_TO)
        padded = np.pad(clip, (self._frame // 2, self._frame))
        frames = sliding_window_view(padded, self._frame)[:: self._hop][:real]
        spectrum = np.abs(np.fft.rfft(frames * self._window, self._fft))
        features = np.zeros((1, total, self._filters.shape[1]), np.float32)
        features[0, :real] = np.log(spectrum @ self._filters + self._floor)
        return {"input_features": features, "input_features_mask": np.arange(total)[None] < real}

    def encode(self, encoder: Encoder, clip: Samples) -> Floats:
        output, tokens = encoder.run(self.feed(clip)), self.tokens(len(clip))
        rows = output.reshape(-1, output.shape[-1])
        if not tokens <= len(rows) <= tokens + 1:  # A graph that keeps its padding has at most one row of it.
            raise GenerationFailed(f"The audio encoder gave {len(rows)} rows for {tokens} tokens.")
        return rows[:tokens].astype(np.float32, copy=False)
