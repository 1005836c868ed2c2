"""librosa's mel filters. Its import takes seconds and 140 MB, so a child process makes them once to be saved."""

import contextlib
import functools
import json
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from engine import child_process
from engine.errors import StartupError

_SECONDS = 600


def mel_filters(cache_dir: Path, rate: int, fft: int, count: int, low: float, high: float) -> NDArray[np.float64]:
    """[bins, count] triangles of height 1, evenly spaced on the HTK mel scale."""
    path = cache_dir / f"mel-{rate}-{fft}-{count}-{low:g}-{high:g}.f64"
    with contextlib.suppress(OSError, ValueError):
        return np.fromfile(path).reshape(fft // 2 + 1, count)
    data = _from_child(rate, fft, count, low, high)
    with contextlib.suppress(OSError):
        cache_dir.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return np.frombuffer(data).reshape(-1, count)


@functools.cache
def _from_child(*numbers: float) -> bytes:
    status, output, why = child_process.run(__file__, numbers, seconds=_SECONDS)
    if status != 0:
        raise StartupError(f"librosa cannot make the mel filters: {why}. Reinstall it, or set Options.audio to false.")
    return output


def _write(rate: int, fft: int, count: int, low: float, high: float) -> None:
    import librosa

    # Slaney's scaling is undone, because `norm=None` imports a module that numba compiles for many seconds.
    filters = librosa.filters.mel(sr=rate, n_fft=fft, n_mels=count, fmin=low, fmax=high, htk=True, dtype=np.float64)
    corners = librosa.mel_frequencies(count + 2, fmin=low, fmax=high, htk=True)
    sys.stdout.buffer.write((filters.T * (corners[2:] - corners[:-2]) / 2).tobytes())


if __name__ == "__main__":
    _write(*map(json.loads, sys.argv[1:]))
