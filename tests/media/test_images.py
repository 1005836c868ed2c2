import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from engine import InvalidRequest
from engine.media.images import Resize, on_white
from engine.media.lease import Lease
from engine.media.timeline import Pace
from engine.media.visuals import open_visual
from tests.media.decoded import pixels
from tests.media.makers import STORED, heic, noise, oriented, picture, saved


def distance(a, b):
    return np.abs(np.asarray(a, int) - b).mean()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIC"])
def test_every_format_gives_the_picture(format):
    scene = picture("blue", "left")
    assert distance(pixels(saved(scene, format)), scene) < 4


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF", "JPEG", "AVIF"])
@pytest.mark.parametrize("orientation", STORED)
def test_all_orientations_give_the_same_upright_pixels(format, orientation):
    scene = picture("red", "top")
    scene[:, :32] = 255
    assert distance(pixels(oriented(scene, orientation, format)), scene) <= (4 if format in ("JPEG", "AVIF") else 0)


def test_a_turned_heic_is_upright():
    scene = picture("red", "top")
    assert distance(pixels(heic(np.rot90(scene, -1), quarter_turns=1)), scene) < 4


def test_broken_exif_does_not_spoil_a_good_picture():
    assert pixels(saved(picture(), "PNG", exif=b"Exif\0\0not a TIFF header")).tolist() == picture().tolist()


@pytest.mark.parametrize(("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("P", "GIF"), ("PA", "TIFF")])
def test_black_on_transparent_black_lands_on_white(mode, format):
    ink = np.zeros((8, 8, 4), np.uint8)
    ink[:4, :, 3] = 255
    image = Image.fromarray(ink)
    if mode == "PA":
        alpha, image = image.getchannel("A"), image.convert("RGB").convert("PA")
        image.putalpha(alpha)
    result = pixels(saved(image.convert("LA") if mode == "LA" else image, format))
    assert (result[:4] == 0).all() and (result[4:] == 255).all()


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_mode_keeps_black_and_white(mode):
    gray = np.array([[0, 255]], np.uint8)
    if mode.startswith("I;16"):
        image = Image.frombytes(mode, (2, 1), b"\0\0\xff\xff")
    else:
        image = Image.fromarray(gray).convert("LA" if mode == "La" else "RGBA" if mode == "RGBa" else "RGB")
        image = image.convert(mode)
    assert distance(on_white(image), gray[..., None]) < 2


@pytest.mark.parametrize(
    ("values", "format"),
    [
        (np.array([[0, 32896, 65535]], np.uint16), "PNG"),
        (np.array([[0, 32896, 65535]], ">u2"), "TIFF"),
        (np.array([[0, 32896, 65535]], np.int32), "TIFF"),
        (np.array([[np.nan, 0.502, 1]], np.float32), "TIFF"),
    ],
)
def test_deep_gray_is_scaled_not_clipped(values, format):
    assert pixels(saved(values, format))[0, :, 0].tolist() == [0, 128, 255]


def test_cmyk_jpeg_keeps_its_colors():
    assert distance(pixels(saved(Image.fromarray(picture("green")).convert("CMYK"), "JPEG")), picture("green")) < 4


def test_a_large_photo_decoded_at_reduced_size_is_nearly_the_same():
    scene = Image.fromarray(noise(50, 34)).resize((5000, 3400), Image.Resampling.BILINEAR)
    data = oriented(np.asarray(scene), 6, "JPEG")
    asked = []
    small = pixels(data, Resize(lambda *size: asked.append(size) or (960, 624)))
    assert asked == [(5000, 3400)]
    assert distance(scene.resize((960, 624)), small) < 2


def tiff_pages(*pages):
    first, *rest = pages
    first.save(file := io.BytesIO(), "TIFF", save_all=True, append_images=rest)
    with open_visual(file, Pace(None, 32), Lease()) as seen:
        return [(page.size, page.getpixel((0, 0))) for page in seen.pages(Resize(lambda *size: size))]


def test_every_page_of_a_tiff_is_read_and_no_preview():
    preview = Image.new("RGB", (4, 4))
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    pages = tiff_pages(Image.new("RGB", (40, 30), "red"), preview, Image.new("1", (20, 50), 1))
    assert pages == [((40, 30), (255, 0, 0)), ((20, 50), (255, 255, 255))]


def test_a_tiffs_further_pages_have_limits_too():
    page = Image.new("1", (8, 8))
    with pytest.raises(InvalidRequest, match="100001x1 pixels"):
        tiff_pages(page, Image.new("1", (100_001, 1)))
    with pytest.raises(InvalidRequest, match="over 256 pages"):
        tiff_pages(*[page] * 257)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(12_000, 12_000), (16_000, 16_000), (60_000, 60_000), (2_000_000, 1)])
def test_too_many_pixels_are_refused_from_the_header(size):
    data = bytearray(saved(picture()))
    data[16:24] = struct.pack(">II", *size)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(InvalidRequest, match="megapixels"):
        pixels(bytes(data))
