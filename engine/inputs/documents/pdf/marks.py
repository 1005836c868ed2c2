"""Judges what a page shows beyond its plain text, and which of its text is hidden."""

import math
import zlib
from itertools import pairwise

import pypdfium2 as pdfium  # type: ignore[import-untyped]
from pypdfium2 import raw

from engine.inputs.documents.pdf.objects import Box, Drawn, inks_of, render_scale

MOST_DECORATIONS = 100  # More rules, dots or shades than this are a drawing.
_DARK, _PALE, _WHITE = 80, 230, 250  # Of 255, in each channel.
_TINT = 12  # Channels that differ by more make a color, not a gray.
_RULE, _BULLET = 2, 5  # The largest of each, in points.


def _is_gray(part: pdfium.PdfObject, darkest: int = 0) -> bool:
    return all(min(ink) >= darkest and max(ink) - min(ink) <= _TINT for ink in inks_of(part))


def remove_hidden_text(page: pdfium.PdfPage, objects: list[Drawn]) -> list[Drawn]:
    """Removes white or unpainted text from places that look blank, and gives the objects that are left."""
    half = math.prod(page.get_size()) / 2
    scanned = any(part.type == raw.FPDF_PAGEOBJ_IMAGE and box.area > half for part, box, _ in objects)
    visible, bitmap = [], None
    for each in objects:
        part, box, _ = each
        if part.type == raw.FPDF_PAGEOBJ_TEXT and box.area and _may_be_hidden(part, scanned):
            bitmap = bitmap or page.render(scale=render_scale(page), grayscale=True)
            place = bitmap.get_posconv(page).to_bitmap
            (left, right), (top, bottom) = map(sorted, zip(place(*box[:2]), place(*box[2:]), strict=True))
            if bitmap.to_pil().crop((left, top, right + 1, bottom + 1)).getextrema()[0] >= _PALE:
                page.remove_obj(part)
                continue
        visible.append(each)
    return visible


def _may_be_hidden(text: pdfium.PdfObject, scanned: bool) -> bool:
    """Unpainted text on a scan is what OCR read there, and it need not lie where the words do."""
    inks = inks_of(text)
    return all(min(ink) >= _WHITE for ink in inks) if inks else not scanned


def has_scripts(words: list[Drawn]) -> bool:
    """Whether any text is raised or lowered by less than a line. As plain text, ten to the third would be 103."""
    places = []
    for part, _, form_matrix in words:
        matrix = part.get_matrix().multiply(form_matrix)
        places.append((complex(matrix.e, matrix.f), complex(matrix.a, matrix.b) * part.get_font_size()))
    for (start, em), (next_start, next_em) in pairwise(places):
        # Dividing by the larger em, as a vector along the line, makes the imaginary part the rise in ems.
        if (unit := max(em, next_em, key=abs)) and 0.1 < abs(((next_start - start) / unit).imag) < 0.7:
            return True
    return False


def is_colored(page: pdfium.PdfPage, word: Drawn) -> bool:
    """A link's color says only that it is a link."""
    middle = (word.box.left + word.box.right) / 2, (word.box.bottom + word.box.top) / 2
    return any(max(ink) > _DARK for ink in inks_of(word.part)) and not raw.FPDFLink_GetLinkAtPoint(page, *middle)


def find_marks(objects: list[Drawn], text: str) -> tuple[list[Drawn], list[Box]]:
    """All that is drawn but text, rules, bullets and the pale gray behind text; and the rules that underline text."""
    words: list[Box] = []
    shades: list[Drawn] = []
    marks, rules, bullets = [], [], []
    for each in objects:
        part, box, _ = each
        is_path = part.type == raw.FPDF_PAGEOBJ_PATH
        if part.type == raw.FPDF_PAGEOBJ_TEXT:
            words.append(box)
        elif box.height <= _RULE < box.width:
            rules.append(each)
        elif is_path and max(box.width, box.height) <= _BULLET and _is_gray(part):
            bullets.append(each)
        elif is_path and _is_gray(part, _PALE) and len(shades) < MOST_DECORATIONS and not any(map(box.crosses, words)):
            shades.append(each)  # Over earlier words it would paint them out.
        else:
            marks.append(each)
    if len(rules) + len(bullets) > (MOST_DECORATIONS if text else 0):
        return marks + rules + bullets, []
    # A shade with no text on it is a shape. So is a gradient, which PDFium reports as white.
    marks += [shade for shade in shades if words and not any(map(shade.box.crosses, words))]
    # A rule that is level with text strikes it out, or is a bar beside its label. A comma is level with an underline.
    tall = [word for word in words if word.height > 2 * _RULE]
    marks += [rule for rule in rules if any(map(rule.box.is_level_with, tall))]
    uprights = [box for _, box, _ in marks if box.width <= _RULE < box.height]
    underlines = [rule.box for rule in rules if _underlines(rule.box, tall) and not _is_border(rule.box, uprights)]
    return marks + _bars([rule for rule in rules if rule.box not in underlines]), underlines


def _underlines(rule: Box, words: list[Box]) -> bool:
    """A rule under a heading goes on past its text."""
    above = [word for word in words if rule.is_just_under(word)]
    starts = any(word.left - word.height / 2 < rule.left for word in above)
    return starts and any(word.right + word.height / 2 > rule.right for word in above)


def _is_border(rule: Box, uprights: list[Box]) -> bool:
    """A cell's border may be no wider than its text, but it ends at a vertical line."""
    beside = [line for line in uprights if line.bottom - 1 < rule.top and rule.bottom < line.top + 1]
    return any(line.left - 1 < end < line.right + 1 for line in beside for end in (rule.left, rule.right))


def _bars(rules: list[Drawn]) -> list[Drawn]:
    """Rules that share one end and not the other are the bars of a chart."""
    return [
        rule
        for rule in rules
        if any((abs(rule.box.left - box.left) < 1) != (abs(rule.box.right - box.right) < 1) for _, box, _ in rules)
    ]


def identity(mark: Drawn) -> object:
    """Equal for the same mark in the same place on two pages."""
    part, box, _ = mark
    if part.type == raw.FPDF_PAGEOBJ_IMAGE:
        return box, zlib.crc32(part.get_data())
    return box, raw.FPDFPath_CountSegments(part), *inks_of(part)
