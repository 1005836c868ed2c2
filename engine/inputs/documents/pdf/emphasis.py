"""Finds a page's bold, italic and underlined text, and marks it as Markdown does."""

import ctypes
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import groupby, islice, pairwise
from typing import Any

import pypdfium2 as pdfium  # type: ignore[import-untyped]
from pypdfium2 import raw

from engine.inputs.documents.pdf.objects import Box

_BOLD_FONT = re.compile(r"(?i:bold|black|heavy)|Demi|-Medi(?!um)|CM\w*BX|SFBX")  # The last three are TeX's.
_ITALIC_FONT = re.compile(r"(?i:italic|oblique)")
_ITALIC_FLAG, _BOLD_FLAG = 1 << 6, 1 << 18  # In a font's descriptor.
_CELL = re.compile(r"\S+(?:\s\S+)*")
_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2212", "''\"\"---")  # As LiteParse writes it.
_CHARACTER = re.compile(r"[\ud800-\udbff][\udc00-\udfff]|[^\s\0]")  # PDFium counts in UTF-16.
_MARKDOWN = {"b": ("**", "**"), "i": ("*", "*"), "u": ("<u>", "</u>")}
_HTML = {tag: (f"<{tag}>", f"</{tag}>") for tag in _MARKDOWN}

Style = tuple[str, ...]
"""The HTML tags of emphasized text, outermost first."""
Emphasis = dict[str, set[tuple[Style, ...]]]
"""For the text of each line, without its spaces: the styles of its characters, in each line that has this text."""


def find_emphasis(
    page: pdfium.PdfPage, letters: pdfium.PdfTextPage, characters: str, underlines: list[Box]
) -> Emphasis:
    fonts: dict[bytes, Style] = {}
    emphasis: Emphasis = defaultdict(set)
    # A hyphen at the end of a line is \x02, and no line break follows it.
    for line in re.finditer(r"[^\r\n\x02]+\x02?", characters):
        text, styles = "", []
        for character in _CHARACTER.finditer(line[0].replace("\x02", "-")):
            at = line.start() + character.start()
            part = raw.FPDFText_GetTextObject(letters, at)
            if (address := bytes(part)) not in fonts:
                fonts[address] = _font_style(letters, at, part)
            underlined = underlines and _is_underlined(page, Box(*letters.get_charbox(at, loose=True)), underlines)
            style = ("u", *fonts[address]) if underlined else fonts[address]
            text += (plain := unspaced(character[0]))
            styles += [style] * len(plain)
        emphasis[text].add(tuple(styles))
    return emphasis


def _font_style(letters: pdfium.PdfTextPage, at: int, part: Any) -> Style:
    """Where a font has no bold or italic, writers outline or slant its letters."""
    buffer, flags, matrix = ctypes.create_string_buffer(256), ctypes.c_int(), raw.FS_MATRIX()
    raw.FPDFText_GetFontInfo(letters, at, buffer, len(buffer), flags)
    raw.FPDFText_GetMatrix(letters, at, matrix)
    name = buffer.value.decode("latin-1")
    outlined = raw.FPDFTextObj_GetTextRenderMode(part) == raw.FPDF_TEXTRENDERMODE_FILL_STROKE
    slanted = abs(matrix.a * matrix.c + matrix.b * matrix.d) > abs(matrix.a * matrix.d - matrix.b * matrix.c) / 10
    marks = {
        "b": outlined or flags.value & _BOLD_FLAG or _BOLD_FONT.search(name),
        "i": slanted or flags.value & _ITALIC_FLAG or _ITALIC_FONT.search(name),
    }
    return tuple(mark for mark, applies in marks.items() if applies)


def _is_underlined(page: pdfium.PdfPage, letter: Box, underlines: list[Box]) -> bool:
    """A link's underline says only that it is a link. The letter's box reaches down as far as a g does."""
    middle = (letter.left + letter.right) / 2, (letter.bottom + letter.top) / 2
    underlined = any(line.left < middle[0] < line.right and line.is_just_under(letter) for line in underlines)
    return underlined and not raw.FPDFLink_GetLinkAtPoint(page, *middle)


def emphasized(text: str, emphasis: Emphasis) -> tuple[str, bool]:
    """The text with its emphasis marked, and whether all of that found its line."""
    missing = {key for key, found in emphasis.items() if any(map(any, found))}
    lines = text.split("\n")
    marked = list(lines)
    for at, line in enumerate(lines):
        keys = [unspaced(line)]
        if keys[0] not in emphasis:  # To PDFium, blocks that stand side by side have lines of their own.
            keys = [unspaced(cell) for cell in _CELL.findall(line)]
        if all(len(emphasis.get(key, ())) == 1 for key in keys):
            styles = [style for key in keys for found in emphasis[key] for style in found]
            marked[at] = _marked(line, iter(styles)) if any(styles) else line
            missing.difference_update(keys)
    return text if marked == lines else _realigned(lines, marked), not missing


@cache
def unspaced(line: str) -> str:
    """Equal for a line as PDFium gives it and as LiteParse does."""
    line = line.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return "".join(unicodedata.normalize("NFKD", line).translate(_PUNCTUATION).split())


def _marked(line: str, styles: Iterator[Style]) -> str:
    characters = [(at, [*islice(styles, len(unspaced(each)))]) for at, each in enumerate(line) if not each.isspace()]
    runs = []
    for style, run in groupby(characters, key=lambda character: max(character[1], default=())):
        places = [at for at, _ in run]
        start, end = places[0], places[-1] + 1
        if style and line[start:end].strip(" .,:;"):  # TeX sets the dots of a table of contents in italics.
            runs.append((start, end, style))
    # Markdown's asterisks would run together with each other, or with those of the text.
    touching = any(end == start for (_, end, _), (start, _, _) in pairwise(runs))
    marks = _HTML if touching or "*" in line else _MARKDOWN
    for start, end, style in reversed(runs):
        opening, closing = zip(*(marks[tag] for tag in style), strict=True)
        line = "".join([line[:start], *opening, line[start:end], *reversed(closing), line[end:]])
    return line


def _realigned(lines: list[str], marked: list[str]) -> str:
    """The marked lines, with their cells in columns. Where marks need room, the rest of every line moves right."""
    cells = sorted(
        (old.start(), at, new)
        for at, line in enumerate(lines)
        for old, new in zip(_CELL.finditer(line), _CELL.findall(marked[at]), strict=True)
    )
    result, shift = [""] * len(lines), 0
    for column, group in groupby(cells, key=lambda cell: cell[0]):
        in_column = {at: cell for _, at, cell in group}
        shift = max([shift, *(len(result[at]) + 2 - column for at in in_column if result[at])])
        for at, cell in in_column.items():
            result[at] = result[at].ljust(column + shift) + cell
    return "\n".join(result)
