"""HLG and PQ frames as the SDR pictures that models are trained on. The constants are those of ITU-R BT.2100.

FFmpeg's scaler can do this too, but takes ten seconds to build its table.
"""

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

from engine.arrays import Floats

_PQ, _HLG, _BT709 = 16, 18, 1  # Codes of ITU-T H.273.
_WHITE = 203  # The nits of white paper in HDR, by BT.2408.
_KNEE = 0.8  # Light above this share of white is compressed.
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


def is_hdr(frame: av.VideoFrame) -> bool:
    return frame.color_trc in (_PQ, _HLG)


def tone_mapped(frame: av.VideoFrame, width: int, height: int, converter: VideoReformatter) -> Image.Image:
    """It is scaled down first, since the arithmetic is slow on a whole frame."""
    scaled = converter.reformat(frame, width, height, "rgb48le", interpolation="BICUBIC").to_ndarray()
    signal = np.divide(scaled, 65535, dtype=np.float32)
    light = (_pq_nits(signal) if frame.color_trc == _PQ else _hlg_nits(signal)) / _WHITE
    if frame.color_primaries != _BT709:
        light = (light @ _BT2020_TO_BT709.T).clip(0)
    # One gain for the three channels keeps a highlight's hue.
    peak = light.max(axis=2, keepdims=True).clip(_KNEE)
    excess, room = peak - _KNEE, 1 - _KNEE
    light *= (_KNEE + room * excess / (excess + room)) / peak
    return Image.fromarray((255 * light ** (1 / 2.4)).round().astype(np.uint8))


def _pq_nits(signal: Floats) -> Floats:
    power = signal ** (1 / 78.84375)
    ratio = (power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)
    return np.asarray(10_000 * ratio ** (1 / 0.1593017578125), np.float32)


def _hlg_nits(signal: Floats) -> Floats:
    """On the reference display, of 1,000 nits."""
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return np.asarray(1000 * scene * (scene @ _LUMINANCE)[..., None] ** 0.2, np.float32)
