"""Any picture as upright RGB on white, at the size that a model wants."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, cast

import numpy as np
import pi_heif
from PIL import (
    AvifImagePlugin,
    ExifTags,
    Image,
    PngImagePlugin,
    TiffImagePlugin,
    UnidentifiedImageError,
    WebPImagePlugin,
)

from engine.errors import InvalidRequest
from engine.media import jpeg, limits
from engine.media.faults import damaged, decoding
from engine.media.lease import Lease

pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
Image.preinit()
Image.MAX_IMAGE_PIXELS = limits.JPEG_PIXELS  # Pillow's own default refuses a 200-megapixel photo.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = limits.METADATA_BYTES  # Editors' XMP passes its 1 MB.
# Pillow knows 12-bit gray in one byte order only, though the bits are packed alike in both.
TiffImagePlugin.OPEN_INFO.setdefault((TiffImagePlugin.MM, 1, (1,), 1, (12,), ()), ("I;16", "I;12"))
# glibc always gives freed blocks over 32 MB back to the system. Pillow's usual 16 MB would stay in each thread's heap.
Image.core.set_block_size(64 << 20)  # type: ignore[attr-defined]

# A closed list: Pillow also knows formats that it reads by running other programs. Naming plugins that are already
# imported spares it from importing all the others.
_FORMATS = (
    *("JPEG", "PNG", "GIF", "BMP", "PPM"),
    *(WebPImagePlugin.WebPImageFile.format, TiffImagePlugin.TiffImageFile.format, AvifImagePlugin.AvifImageFile.format),
    "HEIF",
)
_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*")
_BRANDS = (b"WEBP", b"avif", b"avis", b"heic", b"heix", b"mif1")
_EXACT_PIXELS = 16_000_000
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Resize:
    fit: Callable[[int, int], tuple[int, int]]
    """From the upright width and height to those wanted."""
    resample: Image.Resampling = Image.Resampling.BICUBIC


class _Watched:
    """Pillow decodes most formats as it reads, so a read is the place to stop."""

    def __init__(self, file: IO[bytes], lease: Lease) -> None:
        self._file, self._lease = file, lease

    def read(self, count: int = -1) -> bytes:
        self._lease.check()
        return self._file.read(count)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def open_image(file: IO[bytes], lease: Lease) -> Image.Image | None:
    """Reads the headers only. None if it is not in an image format."""
    file.seek(0)
    head = file.read(12)
    with decoding():
        try:
            image = Image.open(cast(IO[bytes], _Watched(file, lease)), formats=[name for name in _FORMATS if name])
        except Image.DecompressionBombError as error:
            raise InvalidRequest(f"it is over {limits.JPEG_PIXELS // 10**6} megapixels. Scale it down.") from error
        except UnidentifiedImageError as error:
            if head.startswith(_SIGNATURES) or head[8:12] in _BRANDS:
                raise damaged("the image's headers cannot be read") from error
            return None
    limits.check_size(*image.size, limits.JPEG_PIXELS if image.format in ("JPEG", "MPO") else limits.IMAGE_PIXELS)
    return image


def render(image: Image.Image, resize: Resize) -> Image.Image:
    """Decodes the current frame."""
    with decoding():
        if image.format not in ("JPEG", "MPO"):
            image.load()  # TIFF and HEIF turn themselves upright here, and a PNG's EXIF may follow its pixels.
        orientation = _orientation(image)
        width, height = image.size[::-1] if orientation > 4 else image.size
        size = resize.fit(width, height)
        if width * height > _EXACT_PIXELS:
            # A JPEG decodes at a half, quarter or eighth of its size for that much less memory. Keeping twice the
            # wanted size leaves the last resize to do the filtering. Other formats ignore this.
            shrink = 2 * max(size[0] / width, size[1] / height)
            image.draft(None, (math.ceil(image.width * shrink), math.ceil(image.height * shrink)))
        return upright(on_white(image), orientation).resize(size, resize.resample)


def render_unterminated(file: IO[bytes], resize: Resize, lease: Lease) -> Image.Image:
    """For a JPEG that ends before its end marker."""
    file.seek(0)
    images = (open_image(completed, lease) for completed in jpeg.completions(file.read()))
    one, other = (render(image, resize) for image in images if image)
    if one.tobytes() != other.tobytes():
        raise damaged("the picture is incomplete")
    return one


def upright(image: Image.Image, orientation: int) -> Image.Image:
    """`orientation` is EXIF's, from 1 to 8."""
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def on_white(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        image = _eight_bits(image)
    elif image.mode in ("La", "RGBa"):
        image = image.convert(image.mode.upper())
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white


def _orientation(image: Image.Image) -> int:
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Editors leave broken EXIF on good pictures, and every viewer shows those as they are.
        return 1
    return value if isinstance(value, int) and value in _TURNS else 1


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow clips deep grays at 255, which turns them white. Where no range is stated, the values decide."""
    values = np.array(image, dtype=np.float32)
    clear = values == image.info["transparency"] if "transparency" in image.info else None
    np.nan_to_num(values, copy=False, posinf=0, neginf=0)
    low, high = min(0.0, float(values.min())), float(values.max())
    ranges = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    tags = getattr(image, "tag_v2", {})  # A TIFF may state one.
    if tags.get(ExifTags.Base.BitsPerSample) == (12,):
        ranges = (4095,)
    elif image.mode != "F" and (stated := tags.get(ExifTags.Base.MaxSampleValue, (0,))[0]) > 1:
        ranges = (stated, *ranges)
    top = next((top for top in ranges if high <= top), high)
    values *= 255 / (top - low)
    values += 0.5 - low * 255 / (top - low)
    gray = values.astype(np.uint8)
    if clear is not None:
        gray[clear] = 255
    return Image.fromarray(gray)
