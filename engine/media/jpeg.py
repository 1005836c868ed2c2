"""Tells a JPEG that lacks only its end marker from one that is cut. libjpeg would fill the second up with gray."""

import io
import re

# Longer than the decoder reads ahead, and as unlike as can be. Neither holds a marker.
_FILLERS = (bytes(16), b"\xa7\x5c" * 8)
_FRAME = re.compile(rb"\xff([\xc0-\xc2])\0[\x0b\x0e\x11\x14]\x08....([\1-\4])", re.DOTALL)
_SCAN = re.compile(rb"\xff\xda\0[\x08\x0a\x0c\x0e]([\1-\4])")


def completions(data: bytes) -> list[io.BytesIO]:
    """The file with two different endings. If both decode to one picture, no part of it came from them."""
    data = data.removesuffix(b"\xff")
    frames = list(_FRAME.finditer(data))  # The earlier ones are thumbnails.
    if not frames or frames[-1][1] != b"\xc2":
        return [io.BytesIO(data + filler) for filler in _FILLERS]
    # A progressive file shows nothing before its end marker, and looks whole after any of its scans.
    finished: set[int] = set()
    for scan in _SCAN.finditer(data, frames[-1].end()):
        count = scan[1][0]
        header = data[scan.end() : scan.end() + 2 * count + 3]  # Components, first and last coefficient, precision.
        if header[2 * count + 1 :] in (b"\x3f\0", b"\x3f\x10"):
            finished |= set(header[: 2 * count : 2])
    whole = len(finished) == frames[-1][2][0]
    return [io.BytesIO(data + filler + b"\xff\xd9" * whole) for filler in _FILLERS]
