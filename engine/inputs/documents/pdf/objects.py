"""What a page draws, where, and in which colors."""

import ctypes
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import pypdfium2 as pdfium  # type: ignore[import-untyped]
from pypdfium2 import raw

_PIXELS = 2_600_000  # What the largest image budget takes in.
_LONGEST_SIDE = 8000
MOST_OBJECTS = 20_000  # That are looked at. A page with more needs a picture.


class Box(NamedTuple):
    left: float
    bottom: float
    right: float
    top: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.top - self.bottom

    @property
    def area(self) -> float:
        return self.width * self.height

    def is_level_with(self, text: "Box") -> bool:
        """Whether it reaches the middle third of the text's height, as an underline does not."""
        return self.top > text.bottom + text.height / 3 and self.bottom < text.top - text.height / 3

    def crosses(self, text: "Box") -> bool:
        return self.is_level_with(text) and self.right > text.left + 1 and self.left < text.right - 1

    def is_just_under(self, text: "Box") -> bool:
        overlaps = self.right > text.left and self.left < text.right
        return overlaps and abs(self.top - text.bottom) < text.height / 3


class Drawn(NamedTuple):
    """An object, with its place on the page."""

    part: pdfium.PdfObject
    box: Box
    form_matrix: pdfium.PdfMatrix


def drawn_objects(parent: Any, matrix: pdfium.PdfMatrix) -> Iterator[Drawn]:
    """Everything that a page or a form draws, in order."""
    is_page = isinstance(parent, pdfium.PdfPage)
    parts = parent.get_objects(max_depth=1) if is_page else parent.page.get_objects(max_depth=1, form=parent, level=1)
    for part in parts:
        if part.type == raw.FPDF_PAGEOBJ_FORM:
            yield from drawn_objects(part, part.get_matrix().multiply(matrix))
        else:
            yield Drawn(part, Box(*matrix.on_rect(*part.get_bounds())), matrix)


def inks_of(part: pdfium.PdfObject) -> list[tuple[int, ...]]:
    """The colors that a text or a path is filled and stroked with, as they look on white."""
    filled, stroked = ctypes.c_int(), ctypes.c_int()
    if part.type == raw.FPDF_PAGEOBJ_TEXT:
        mode = raw.FPDFTextObj_GetTextRenderMode(part) % 4  # The other four modes also clip.
        filled.value, stroked.value = mode in (0, 2), mode in (1, 2)
    else:
        raw.FPDFPath_GetDrawMode(part, filled, stroked)
    inks = []
    for used, get_color in ((filled, raw.FPDFPageObj_GetFillColor), (stroked, raw.FPDFPageObj_GetStrokeColor)):
        if used:
            *channels, alpha = color = [ctypes.c_uint(value) for value in (0, 0, 0, 255)]
            get_color(part, *color)
            inks.append(tuple(255 - (255 - each.value) * alpha.value // 255 for each in channels))
    return inks


def render_scale(page: pdfium.PdfPage) -> float:
    width, height = page.get_size()
    return float(min(math.sqrt(_PIXELS / (width * height)), _LONGEST_SIDE / max(width, height)))
