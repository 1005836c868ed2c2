"""Examines one page with PDFium: its text, and whether the model needs its picture too."""

import math
import re
from dataclasses import dataclass
from itertools import islice

import pypdfium2 as pdfium  # type: ignore[import-untyped]
from pypdfium2 import raw

from engine.inputs.documents.pdf.emphasis import Emphasis, find_emphasis
from engine.inputs.documents.pdf.marks import (
    MOST_DECORATIONS,
    find_marks,
    has_scripts,
    identity,
    is_colored,
    remove_hidden_text,
)
from engine.inputs.documents.pdf.objects import MOST_OBJECTS, drawn_objects
from engine.inputs.documents.pdf.right_to_left import direction, reordered

_LITTLE_TEXT = 100  # Characters. A page number, a heading or a scanner's stamp has fewer.
_MOST_LAYERS = 2000  # Times that a page may be painted over with transparency.
_LOGO = 0.025  # Of the page's area.
_FORMULA = re.compile("[∂∏∑√∫\U0001d400-\U0001d7ff]")
_PRIVATE = re.compile("(?![\uf0a7\uf0b7])[\ue000-\uf8ff\ufffd]")  # Those two are Word's bullets.


@dataclass
class Page:
    text: str
    """In the order that it is drawn, or for a page that runs `right_to_left` in the order that it is read."""
    right_to_left: bool
    more: bool
    """A reader sees something that the text does not tell."""
    essential: bool
    """There is little else."""
    scanned: bool
    drawable: bool
    small_marks: frozenset[object]
    """Each is a logo if the other pages have it too."""
    hides_text: bool
    emphasis: Emphasis


def examined(page: pdfium.PdfPage) -> Page:
    objects = list(islice(drawn_objects(page, pdfium.PdfMatrix()), MOST_OBJECTS))
    painted = sum(box.area for part, box, _ in objects if raw.FPDFPageObj_HasTransparency(part))
    area = math.prod(page.get_size())
    drawable = painted <= _MOST_LAYERS * area
    visible = remove_hidden_text(page, objects) if drawable else objects
    letters = page.get_textpage()
    # PDFium marks a hyphen at the end of a line with a character of its own.
    text = letters.get_text_bounded().replace("\r\n", "\n").replace("\x02", "-").strip()
    characters = "".join(chr(raw.FPDFText_GetUnicode(letters, at)) for at in range(letters.count_chars()))
    unmapped = sum(raw.FPDFText_HasUnicodeMapError(letters, at) == 1 for at in range(len(characters)))
    doubtful = bool(unmapped or _FORMULA.search(text) or _PRIVATE.search(text))
    words = [each for each in visible if each.part.type == raw.FPDF_PAGEOBJ_TEXT and each.box.area]
    styled = has_scripts(words) or any(is_colored(page, word) for word in words)
    right_to_left = any(direction(character) == "R" for character in set(characters))
    little = len(text) < _LITTLE_TEXT
    marks, underlines = find_marks(visible, text)
    emphasis = find_emphasis(page, letters, characters, underlines)
    small = [mark for mark in marks[:MOST_DECORATIONS] if mark.box.area <= _LOGO * area and not little]
    small_marks = frozenset(map(identity, small))
    drawn = len(objects) == MOST_OBJECTS or len(small) < len(marks)
    if right_to_left:
        text = "\n".join(reordered(letters, characters, line) for line in re.finditer(r"[^\r\n]+", characters))
    elif unmapped > len(characters) / 2 and re.search("[\0-\x08]", text):
        text = ""  # These are the numbers of glyphs, in which a space is 1 or 3.
    scanned = little and any(part.type == raw.FPDF_PAGEOBJ_IMAGE for part, *_ in objects)
    page.close()
    more, hides_text = drawn or doubtful or styled, len(visible) < len(objects)
    return Page(text, right_to_left, more, drawn and little, scanned, drawable, small_marks, hides_text, emphasis)
