"""Every limit on media. docs/media.md lists them."""

from engine.errors import InvalidRequest

FILE_BYTES = 2 << 30
PARTS = 256

FETCH_SECONDS = 120.0
FETCH_IDLE_SECONDS = 10.0
REDIRECTS = 5

IMAGE_PIXELS = 128_000_000
JPEG_PIXELS = 210_000_000  # Phones take 200 megapixels, and a JPEG can be decoded at an eighth of its size.
METADATA_BYTES = 64 << 20  # A PNG's text, once inflated.
IMAGE_SIDE = 100_000
FRAME_PIXELS = 36_000_000  # 8K is 35.4 million.
SIDE_BY_SIDE_PIXELS = 9_000_000  # 4K is 8.8 million. Larger pictures are decoded one at a time.
DECODED_PIXELS = 100_000_000_000  # To reach one video's frames: about 25 minutes of 1080p with a single keyframe.

SECONDS = 6 * 3600
SAMPLE_RATES = range(1000, 768_001)
SOUND_TRACKS = 32
VIDEO_FPS = 60
VIDEO_FRAMES = 256


def check_duration(seconds: float) -> None:
    if seconds > SECONDS:
        raise InvalidRequest(f"it is longer than the limit of {SECONDS // 3600} hours. Send it in parts.")


def check_size(width: int, height: int, pixels: int) -> None:
    if width * height > pixels or max(width, height) > IMAGE_SIDE:
        raise InvalidRequest(
            f"it is {width}x{height} pixels; the limit is {pixels // 10**6} megapixels and {IMAGE_SIDE} a side. "
            "Scale it down."
        )
