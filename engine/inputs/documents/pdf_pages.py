"""A script that reads one PDF from stdin, and prints each page's text and then the pictures, as lines of JSON.

PDFium is not thread-safe, so it never runs in the server's own process. The script imports nothing of ours, which keeps
its start short. engine/inputs/documents/reader.py describes the records.
"""

import base64
import ctypes
import io
import json
import math
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, NamedTuple

import liteparse
import pypdfium2 as pdfium  # type: ignore[import-untyped]
from pypdfium2 import raw

_LITTLE_TEXT = 100  # Characters. A page number, a heading or a scanner's stamp has fewer.
_PIXELS = 2_600_000  # What the largest image budget takes in.
_LONGEST_SIDE = 8000
_MOST_OBJECTS = 20_000  # That are looked at. A page with more needs a picture.
_MOST_LAYERS = 2000  # Times that a page may be painted over with transparency.
_MOST_DECORATIONS = 100  # More rules, dots or shades than this are a drawing.
_PALE = 230  # Of 255, in each channel.
_RULE, _BULLET, _TICK_BOX = 3, 5, 16  # The largest of each, in points.
_LOGO = 0.025  # Of the page's area.
_FORMULA = re.compile("[∂∏∑√∫\U0001d400-\U0001d7ff]")
_PRIVATE = re.compile("(?![\uf0a7\uf0b7])[\ue000-\uf8ff\ufffd]")  # Those two are Word's bullets.
_DIRECTIONS = {"L": "L", "R": "R", "AL": "R", "EN": "N", "AN": "N", "CS": ".", "ES": ".", "ET": "%"}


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

    def crosses(self, text: "Box") -> bool:
        """Whether it lies over the middle third of the text's height, as an underline does not."""
        beside = self.right <= text.left + 1 or self.left >= text.right - 1
        return not beside and self.top > text.bottom + text.height / 3 and self.bottom < text.top - text.height / 3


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


def records(data: bytes, pictures: str, most_pages: int, most_pictures: int, most_characters: int) -> Iterator[Any]:
    """`pictures` is all, needed or none."""
    try:
        document = pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        locked = error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY)
        yield {"fault": "encrypted" if locked else "damaged"}
        return
    if len(document) > most_pages:
        yield {"fault": "pages", "count": len(document)}
        return
    document.init_forms()
    annotations = []
    for page in document:
        annotations.append(_flatten(page))
        page.close()
        yield {}
    if any(annotations):
        document.save(file := io.BytesIO(), flags=raw.FPDF_REMOVE_SECURITY)
        data = file.getvalue()

    pages, characters = [], 0
    for at, layout in enumerate(_layouts(data, len(document))):
        page = _examined(document[at])
        text, trusted = _best_text(page, layout)
        text = "\n".join([text, *(f"[Comment: {comment}]" for comment in annotations[at] if comment)]).strip("\n")
        page.essential |= pictures == "all"
        page.more |= page.essential or bool(annotations[at]) or not trusted
        pages.append(page)
        flags = {"figure": page.more, "essential": page.essential, "scanned": page.scanned}
        yield {"text": text, "label": f"Page {at + 1}", **flags}
        characters += len(text)
        if characters > most_characters:
            yield {"read": True}  # More than any prompt may hold, so the request will be refused.
            return
    yield {"read": True}
    if pictures != "none":
        yield from _pictures(document, pages, most_pictures)


def _flatten(page: pdfium.PdfPage) -> list[str]:
    """Makes form fields, stamps and marks a part of the page. Gives an entry for each: its comment, if it has one."""
    comments = []
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        if raw.FPDFAnnot_GetSubtype(annotation) not in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP):
            size = raw.FPDFAnnot_GetStringValue(annotation, b"Contents", None, 0)
            buffer = (ctypes.c_ushort * (size // 2))()
            raw.FPDFAnnot_GetStringValue(annotation, b"Contents", buffer, size)
            comments.append(bytes(buffer).decode("utf-16-le", "replace").strip("\0 "))
        raw.FPDFPage_CloseAnnot(annotation)
    if comments:
        raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)
    return comments


def _layouts(data: bytes, count: int) -> Iterator[liteparse.ParsedPage | None]:
    """None for a page that cannot be laid out."""
    parser = liteparse.LiteParse(
        ocr_enabled=False,
        quiet=True,
        max_pages=count,
        output_format="markdown",
        image_mode="off",
        extract_links=False,
        keep_headers_footers=True,
        preserve_very_small_text=True,
        include_complexity=True,
    )
    done = 0
    try:
        for batch in parser.parse_batches(data[data.find(b"%PDF-") :], batch_size=1):
            yield next(iter(batch.result.pages), None)
            done += 1
    except liteparse.ParseError:
        pass
    yield from [None] * (count - done)


def _best_text(page: Page, layout: liteparse.ParsedPage | None) -> tuple[str, bool]:
    """The text, and whether it can be trusted alone."""
    if page.right_to_left or layout is None or layout.complexity is None:
        return page.text, False
    # Newspaper columns are read one after the other. Any other page keeps its places, by means of spaces.
    columns = layout.complexity.layout is not None and layout.complexity.layout.column_count > 1
    text = re.sub(r"\n{3,}", "\n\n", layout.markdown if columns else layout.text)
    lost = _letters(page.text) - _letters(text)
    if lost.total() > _letters(page.text).total() / 10:
        return page.text, False
    return text, not (columns or lost or layout.complexity.is_garbled)


def _letters(text: str) -> Counter[str]:
    return Counter(filter(str.isalnum, unicodedata.normalize("NFKD", text)))


def _examined(page: pdfium.PdfPage) -> Page:
    letters = page.get_textpage()
    # PDFium marks a hyphen at the end of a line with a character of its own.
    text = letters.get_text_bounded().replace("\r\n", "\n").replace("\x02", "-").strip()
    characters = "".join(chr(raw.FPDFText_GetUnicode(letters, at)) for at in range(letters.count_chars()))
    unmapped = sum(raw.FPDFText_HasUnicodeMapError(letters, at) == 1 for at in range(len(characters)))
    doubtful = bool(unmapped or _FORMULA.search(text) or _PRIVATE.search(text)) or _has_powers(letters, characters)
    right_to_left = any(_direction(character) == "R" for character in set(characters))
    objects = list(islice(_objects(page, pdfium.PdfMatrix()), _MOST_OBJECTS))
    little = len(text) < _LITTLE_TEXT
    drawn = len(objects) == _MOST_OBJECTS or _has_figure(page, objects, text)
    painted = sum(box.area for part, box in objects if raw.FPDFPageObj_HasTransparency(part))
    drawable = painted <= _MOST_LAYERS * math.prod(page.get_size())
    if right_to_left:
        text = "\n".join(_reordered(letters, characters, line) for line in re.finditer(r"[^\r\n]+", characters))
    elif unmapped > len(characters) / 2 and re.search("[\0-\x08]", text):
        text = ""  # These are the numbers of glyphs, in which a space is 1 or 3.
    scanned = little and any(part.type == raw.FPDF_PAGEOBJ_IMAGE for part, _ in objects)
    page.close()
    return Page(text, right_to_left, drawn or doubtful, drawn and little, scanned, drawable)


def _has_powers(letters: pdfium.PdfTextPage, characters: str) -> bool:
    """As plain text, ten to the third would be 103."""
    for pair in re.finditer(r"\d(?=[-\u2212]?\d)", characters):
        base, following = (Box(*letters.get_charbox(at)) for at in (pair.start(), pair.end()))
        if following.bottom > base.bottom + base.height / 3 and following.top > base.top:
            return True
    return False


def _objects(parent: Any, matrix: pdfium.PdfMatrix) -> Iterator[tuple[pdfium.PdfObject, Box]]:
    """Everything that a page or a form draws, in order, with its place on the page."""
    is_page = isinstance(parent, pdfium.PdfPage)
    parts = parent.get_objects(max_depth=1) if is_page else parent.page.get_objects(max_depth=1, form=parent)
    for part in parts:
        if part.type == raw.FPDF_PAGEOBJ_FORM:
            yield from _objects(part, part.get_matrix().multiply(matrix))
        else:
            yield part, Box(*matrix.on_rect(*part.get_bounds()))


def _has_figure(page: pdfium.PdfPage, objects: list[tuple[pdfium.PdfObject, Box]], text: str) -> bool:
    """Whether anything is drawn but text, pale shading, rules, bullets and a logo."""
    words: list[Box] = []
    rules, marks, bullets, shades = [], [], 0, 0
    for part, box in objects:
        is_path = part.type == raw.FPDF_PAGEOBJ_PATH
        if part.type == raw.FPDF_PAGEOBJ_TEXT:
            words.append(box)
        elif is_path and _is_pale(part):
            shades += 1
            if shades > _MOST_DECORATIONS or any(map(box.crosses, words)):  # The second paints text out.
                return True
        elif box.height <= _RULE < box.width:
            rules.append(box)
        elif is_path and max(box.width, box.height) <= _BULLET:
            bullets += 1
        else:
            marks.append(box)
    if len(rules) + bullets > (_MOST_DECORATIONS if text else 0):
        return True
    if any(rule.crosses(word) for rule in rules for word in words):  # Struck out.
        return True
    return bool(marks) and (len(text) < _LITTLE_TEXT or not _is_logo(page, marks))


def _is_pale(path: pdfium.PdfObject) -> bool:
    filled, stroked = ctypes.c_int(), ctypes.c_int()
    raw.FPDFPath_GetDrawMode(path, filled, stroked)
    for used, get_color in ((filled, raw.FPDFPageObj_GetFillColor), (stroked, raw.FPDFPageObj_GetStrokeColor)):
        *channels, alpha = color = [ctypes.c_uint() for _ in "RGBA"]
        if used and (not get_color(path, *color) or (alpha and min(each.value for each in channels) < _PALE)):
            return False
    return True


def _is_logo(page: pdfium.PdfPage, marks: list[Box]) -> bool:
    """Whether they are small, together, and in the page's top fifth or bottom tenth."""
    lefts, bottoms, rights, tops = zip(*marks, strict=True)
    whole, sheet = Box(min(lefts), min(bottoms), max(rights), max(tops)), Box(*page.get_bbox())
    in_margin = whole.bottom > sheet.top - sheet.height / 5 or whole.top < sheet.bottom + sheet.height / 10
    tick_boxes = all(min(mark.width, mark.height) <= _TICK_BOX for mark in marks)
    return in_margin and whole.area <= _LOGO * sheet.area and not tick_boxes and not page.get_rotation()


def _direction(character: str) -> str:
    """Left to right, Right to left, a Number, what may stand within or beside one, or a space for all else."""
    return _DIRECTIONS.get(unicodedata.bidirectional(character), " ")


def _reordered(letters: pdfium.PdfTextPage, characters: str, line: re.Match[str]) -> str:
    """A line from the places of its letters. Both libraries reverse some Arabic words and not others."""
    glyphs = [
        (Box(*letters.get_charbox(at, loose=True)), characters[at], word.start())
        for word in re.compile(r"\S+").finditer(characters, *line.span())
        for at in range(*word.span())
    ]
    size = max((box.height for box, *_ in glyphs), default=0)
    if not glyphs or max(box.top for box, *_ in glyphs) - min(box.bottom for box, *_ in glyphs) > 3 * size:
        return line[0]  # It is turned.
    glyphs.sort(key=lambda glyph: glyph[0].left + glyph[0].right)
    seen = glyphs[0][1]
    for (before, _, last_word), (box, character, word) in pairwise(glyphs):
        gap = (box.left - before.right) / (size or 1)
        if gap > 2:
            seen += "\t"
        elif gap > (0.25 if word == last_word else 0.05):
            seen += " "
        seen += character
    return _logical(seen).encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _logical(seen: str) -> str:
    """From left to right on the page, to the order of reading."""
    kinds = "".join("\t" if character == "\t" else _direction(character) for character in seen)
    forward = r"L([^R\t]*[LN])?|%*N+(\.N+)*%*"
    if kinds.count("R") < kinds.count("L"):
        parts, end = [], 0
        for run in re.finditer(r"R([^L\t]*R)?", kinds):
            parts += [seen[end : run.start()], _logical(seen[run.start() : run.end()])]
            end = run.end()
        return "".join(parts) + seen[end:]
    runs = [seen[run.start() : run.end()] for run in re.finditer(f"{forward}|.", kinds)]
    # Writers disagree on whether a mirrored bracket is named by its shape or by its meaning.
    text = re.sub(r"(?<!\S)\)(?=\S)", "(", "".join(reversed(runs)))
    return re.sub(r"(?<=\S)\((?![^\s.,])", ")", text)


def _pictures(document: pdfium.PdfDocument, pages: list[Page], most: int) -> Iterator[Any]:
    essential = [at for at, page in enumerate(pages) if page.essential]
    if len(essential) > most:
        yield {"fault": "pictures", "count": len(essential)}
    elif undrawable := [at for at in essential if not pages[at].drawable]:
        yield {"fault": "layers", "count": undrawable[0] + 1}
    else:
        others = [at for at, page in enumerate(pages) if page.more and page.drawable and not page.essential]
        for at in [*essential, *others][:most]:
            yield {"of": at, "picture": _picture(document[at])}


def _picture(page: pdfium.PdfPage) -> str:
    width, height = page.get_size()
    scale = min(math.sqrt(_PIXELS / (width * height)), _LONGEST_SIDE / max(width, height))
    page.render(scale=scale).to_pil().save(file := io.BytesIO(), "JPEG", quality=90)
    page.close()
    return base64.b64encode(file.getvalue()).decode()


if __name__ == "__main__":
    for record in records(sys.stdin.buffer.read(), sys.argv[1], *map(int, sys.argv[2:])):
        print(json.dumps(record), flush=True)
