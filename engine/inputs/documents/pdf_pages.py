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
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, islice, pairwise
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
_DARK, _PALE, _WHITE = 80, 230, 250  # Of 255, in each channel.
_TINT = 12  # Channels that differ by more make a color, not a gray.
_RULE, _BULLET = 2, 5  # The largest of each, in points.
_LOGO = 0.025  # Of the page's area.
_FORMULA = re.compile("[∂∏∑√∫\U0001d400-\U0001d7ff]")
_PRIVATE = re.compile("(?![\uf0a7\uf0b7])[\ue000-\uf8ff\ufffd]")  # Those two are Word's bullets.
_BOLD_FONT = re.compile(r"(?i:bold|black|heavy)|Demi|-Medi(?!um)|CM\w*BX|SFBX")  # The last three are TeX's.
_ITALIC_FONT = re.compile(r"(?i:italic|oblique)")
_ITALIC_FLAG, _BOLD_FLAG = 1 << 6, 1 << 18  # In a font's descriptor.
_CELL = re.compile(r"\S+(?:\s\S+)*")
_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2212", "''\"\"---")  # As LiteParse writes it.
_CLOSING = {"**": "**", "*": "*", "<u>": "</u>"}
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

    def is_level_with(self, text: "Box") -> bool:
        """Whether it reaches the middle third of the text's height, as an underline does not."""
        return self.top > text.bottom + text.height / 3 and self.bottom < text.top - text.height / 3

    def crosses(self, text: "Box") -> bool:
        return self.is_level_with(text) and self.right > text.left + 1 and self.left < text.right - 1

    def is_just_under(self, text: "Box") -> bool:
        overlaps = self.right > text.left and self.left < text.right
        return overlaps and abs(self.top - text.bottom) < text.height / 3


Style = tuple[str, ...]
"""The marks that open emphasized text, outermost first."""
Emphasis = dict[str, set[tuple[Style, ...]]]
"""For the text of each line, without its spaces: the styles of its characters, in each line that has this text."""


class Drawn(NamedTuple):
    """An object, with its place on the page."""

    part: pdfium.PdfObject
    box: Box
    form_matrix: pdfium.PdfMatrix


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

    pages, texts, characters = [], [], 0
    for at, layout in enumerate(_layouts(data, len(document))):
        page = _examined(document[at])
        if page.hides_text:
            layout = _visible_layout(document, at)
        text, trusted = _best_text(page, layout)
        text = "\n".join([text, *(f"[Comment: {comment}]" for comment in annotations[at] if comment)]).strip("\n")
        page.essential |= pictures == "all"
        page.more |= page.essential or bool(annotations[at]) or not trusted
        pages.append(page)
        texts.append(text)
        yield {}
        characters += len(text)
        if characters > most_characters:  # More than any prompt may hold, so the request will be refused.
            pictures = "none"
            break
    _show_small_marks(pages)
    for number, (page, text) in enumerate(zip(pages, texts, strict=True), 1):
        flags = {"figure": page.more, "essential": page.essential, "scanned": page.scanned}
        yield {"text": text, "label": f"Page {number}", "pages": len(document), **flags}
    yield {"read": True}
    if pictures != "none":
        yield from _pictures(document, pages, most_pictures)


def _show_small_marks(pages: list[Page]) -> None:
    """A logo is what every page has, but perhaps a cover. It is shown once, and any other mark each time."""
    body = pages[1:] if len(pages) > 2 else pages
    logo = frozenset.intersection(*(page.small_marks for page in body))
    shown: frozenset[object] = frozenset()
    for page in pages:
        page.more |= bool(page.small_marks - shown)
        shown |= page.small_marks & logo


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


def _visible_layout(document: pdfium.PdfDocument, at: int) -> liteparse.ParsedPage | None:
    """From a copy of the page, since PDFium may lose some of a page that it writes again."""
    copy = pdfium.PdfDocument.new()
    copy.import_pages(document, [at])
    page = copy[0]
    _remove_hidden_text(page, list(islice(_objects(page, pdfium.PdfMatrix()), _MOST_OBJECTS)))
    page.gen_content()
    copy.save(file := io.BytesIO())
    copy.close()
    with pdfium.PdfDocument(file.getvalue()) as saved:
        if _examined(saved[0]).hides_text:  # PDFium does not always write a form again.
            return None
    return next(_layouts(file.getvalue(), 1))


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
    if columns:  # Its Markdown has the emphasis already.
        return text, False
    text, complete = _emphasized(text, page.emphasis)
    return text, complete and not (lost or layout.complexity.is_garbled)


def _emphasized(text: str, emphasis: Emphasis) -> tuple[str, bool]:
    """The text with its emphasis marked, and whether all of that found its line."""
    missing = {key for key, found in emphasis.items() if any(map(any, found))}
    lines = text.split("\n")
    marked = list(lines)
    for at, line in enumerate(lines):
        key = _unspaced(line)
        if len(found := emphasis.get(key, set())) == 1:
            [styles] = found
            marked[at] = _marked(line, iter(styles)) if any(styles) else line
            missing.discard(key)
    return text if marked == lines else _realigned(lines, marked), not missing


def _unspaced(line: str) -> str:
    return "".join(unicodedata.normalize("NFKD", line).translate(_PUNCTUATION).split())


def _marked(line: str, styles: Iterator[Style]) -> str:
    characters = [(at, [*islice(styles, len(_unspaced(each)))]) for at, each in enumerate(line) if not each.isspace()]
    pieces, end = [], 0
    for style, run in groupby(characters, key=lambda character: max(character[1], default=())):
        places = [at for at, _ in run]
        closing = [_CLOSING[mark] for mark in reversed(style)]
        pieces += [line[end : places[0]], *style, line[places[0] : places[-1] + 1], *closing]
        end = places[-1] + 1
    return "".join(pieces)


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


def _letters(text: str) -> Counter[str]:
    return Counter(filter(str.isalnum, unicodedata.normalize("NFKD", text)))


def _examined(page: pdfium.PdfPage) -> Page:
    objects = list(islice(_objects(page, pdfium.PdfMatrix()), _MOST_OBJECTS))
    painted = sum(box.area for part, box, _ in objects if raw.FPDFPageObj_HasTransparency(part))
    area = math.prod(page.get_size())
    drawable = painted <= _MOST_LAYERS * area
    visible = _remove_hidden_text(page, objects) if drawable else objects
    letters = page.get_textpage()
    # PDFium marks a hyphen at the end of a line with a character of its own.
    text = letters.get_text_bounded().replace("\r\n", "\n").replace("\x02", "-").strip()
    characters = "".join(chr(raw.FPDFText_GetUnicode(letters, at)) for at in range(letters.count_chars()))
    unmapped = sum(raw.FPDFText_HasUnicodeMapError(letters, at) == 1 for at in range(len(characters)))
    doubtful = bool(unmapped or _FORMULA.search(text) or _PRIVATE.search(text))
    words = [each for each in visible if each.part.type == raw.FPDF_PAGEOBJ_TEXT and each.box.area]
    styled = _has_scripts(words) or any(_is_colored(page, word) for word in words)
    right_to_left = any(_direction(character) == "R" for character in set(characters))
    little = len(text) < _LITTLE_TEXT
    marks, underlines = _marks(visible, text)
    emphasis = _emphasis(page, letters, characters, underlines)
    small = [mark for mark in marks[:_MOST_DECORATIONS] if mark.box.area <= _LOGO * area and not little]
    small_marks = frozenset(map(_identity, small))
    drawn = len(objects) == _MOST_OBJECTS or len(small) < len(marks)
    if right_to_left:
        text = "\n".join(_reordered(letters, characters, line) for line in re.finditer(r"[^\r\n]+", characters))
    elif unmapped > len(characters) / 2 and re.search("[\0-\x08]", text):
        text = ""  # These are the numbers of glyphs, in which a space is 1 or 3.
    scanned = little and any(part.type == raw.FPDF_PAGEOBJ_IMAGE for part, *_ in objects)
    page.close()
    more, hides_text = drawn or doubtful or styled, len(visible) < len(objects)
    return Page(text, right_to_left, more, drawn and little, scanned, drawable, small_marks, hides_text, emphasis)


def _emphasis(page: pdfium.PdfPage, letters: pdfium.PdfTextPage, characters: str, underlines: list[Box]) -> Emphasis:
    fonts: dict[bytes, Style] = {}
    emphasis: Emphasis = defaultdict(set)
    # A hyphen at the end of a line is \x02, and no line break follows it.
    for line in re.finditer(r"[^\r\n\x02]+\x02?", characters):
        text, styles = "", []
        for at, character in enumerate(line[0].replace("\x02", "-"), line.start()):
            if character.isspace():
                continue
            part = raw.FPDFText_GetTextObject(letters, at)
            if (address := bytes(part)) not in fonts:
                fonts[address] = _font_style(letters, at, part)
            underlined = underlines and _is_underlined(page, Box(*letters.get_charbox(at, loose=True)), underlines)
            style = ("<u>", *fonts[address]) if underlined else fonts[address]
            text += (plain := _unspaced(character))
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
        "**": outlined or flags.value & _BOLD_FLAG or _BOLD_FONT.search(name),
        "*": slanted or flags.value & _ITALIC_FLAG or _ITALIC_FONT.search(name),
    }
    return tuple(mark for mark, applies in marks.items() if applies)


def _is_underlined(page: pdfium.PdfPage, letter: Box, underlines: list[Box]) -> bool:
    """A link's underline says only that it is a link. The letter's box reaches down as far as a g does."""
    middle = (letter.left + letter.right) / 2, (letter.bottom + letter.top) / 2
    underlined = any(line.left < middle[0] < line.right and line.is_just_under(letter) for line in underlines)
    return underlined and not raw.FPDFLink_GetLinkAtPoint(page, *middle)


def _objects(parent: Any, matrix: pdfium.PdfMatrix) -> Iterator[Drawn]:
    """Everything that a page or a form draws, in order."""
    is_page = isinstance(parent, pdfium.PdfPage)
    parts = parent.get_objects(max_depth=1) if is_page else parent.page.get_objects(max_depth=1, form=parent, level=1)
    for part in parts:
        if part.type == raw.FPDF_PAGEOBJ_FORM:
            yield from _objects(part, part.get_matrix().multiply(matrix))
        else:
            yield Drawn(part, Box(*matrix.on_rect(*part.get_bounds())), matrix)


def _inks(part: pdfium.PdfObject) -> list[tuple[int, ...]]:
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


def _is_gray(part: pdfium.PdfObject, darkest: int = 0) -> bool:
    return all(min(ink) >= darkest and max(ink) - min(ink) <= _TINT for ink in _inks(part))


def _remove_hidden_text(page: pdfium.PdfPage, objects: list[Drawn]) -> list[Drawn]:
    """Removes white or unpainted text from places that look blank, and gives the objects that are left."""
    half = math.prod(page.get_size()) / 2
    scanned = any(part.type == raw.FPDF_PAGEOBJ_IMAGE and box.area > half for part, box, _ in objects)
    visible, bitmap = [], None
    for each in objects:
        part, box, _ = each
        if part.type == raw.FPDF_PAGEOBJ_TEXT and box.area and _may_be_hidden(part, scanned):
            bitmap = bitmap or page.render(scale=_scale(page), grayscale=True)
            place = bitmap.get_posconv(page).to_bitmap
            (left, right), (top, bottom) = map(sorted, zip(place(*box[:2]), place(*box[2:]), strict=True))
            if bitmap.to_pil().crop((left, top, right + 1, bottom + 1)).getextrema()[0] >= _PALE:
                page.remove_obj(part)
                continue
        visible.append(each)
    return visible


def _may_be_hidden(text: pdfium.PdfObject, scanned: bool) -> bool:
    """Unpainted text on a scan is what OCR read there, and it need not lie where the words do."""
    inks = _inks(text)
    return all(min(ink) >= _WHITE for ink in inks) if inks else not scanned


def _has_scripts(words: list[Drawn]) -> bool:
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


def _is_colored(page: pdfium.PdfPage, word: Drawn) -> bool:
    """A link's color says only that it is a link."""
    middle = (word.box.left + word.box.right) / 2, (word.box.bottom + word.box.top) / 2
    return any(max(ink) > _DARK for ink in _inks(word.part)) and not raw.FPDFLink_GetLinkAtPoint(page, *middle)


def _marks(objects: list[Drawn], text: str) -> tuple[list[Drawn], list[Box]]:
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
        elif is_path and _is_gray(part, _PALE) and len(shades) < _MOST_DECORATIONS and not any(map(box.crosses, words)):
            shades.append(each)  # Over earlier words it would paint them out.
        else:
            marks.append(each)
    if len(rules) + len(bullets) > (_MOST_DECORATIONS if text else 0):
        return marks + rules + bullets, []
    # A shade with no text on it is a shape. So is a gradient, which PDFium reports as white.
    marks += [shade for shade in shades if words and not any(map(shade.box.crosses, words))]
    # A rule that is level with text strikes it out, or is a bar beside its label. A comma is level with an underline.
    tall = [word for word in words if word.height > 2 * _RULE]
    marks += [rule for rule in rules if any(map(rule.box.is_level_with, tall))]
    underlines = [rule.box for rule in rules if _underlines(rule.box, tall)]
    return marks + _bars([rule for rule in rules if rule.box not in underlines]), underlines


def _underlines(rule: Box, words: list[Box]) -> bool:
    """A rule under a heading goes on past its text."""
    above = [word for word in words if rule.is_just_under(word)]
    starts = any(word.left - word.height / 2 < rule.left for word in above)
    return starts and any(word.right + word.height / 2 > rule.right for word in above)


def _bars(rules: list[Drawn]) -> list[Drawn]:
    """Rules that share one end and not the other are the bars of a chart."""
    return [
        rule
        for rule in rules
        if any((abs(rule.box.left - box.left) < 1) != (abs(rule.box.right - box.right) < 1) for _, box, _ in rules)
    ]


def _identity(mark: Drawn) -> object:
    """Equal for the same mark in the same place on two pages."""
    part, box, _ = mark
    if part.type == raw.FPDF_PAGEOBJ_IMAGE:
        return box, zlib.crc32(part.get_data())
    return box, raw.FPDFPath_CountSegments(part), *_inks(part)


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


def _scale(page: pdfium.PdfPage) -> float:
    width, height = page.get_size()
    return float(min(math.sqrt(_PIXELS / (width * height)), _LONGEST_SIDE / max(width, height)))


def _picture(page: pdfium.PdfPage) -> str:
    page.render(scale=_scale(page)).to_pil().save(file := io.BytesIO(), "JPEG", quality=90)
    page.close()
    return base64.b64encode(file.getvalue()).decode()


if __name__ == "__main__":
    for record in records(sys.stdin.buffer.read(), sys.argv[1], *map(int, sys.argv[2:])):
        print(json.dumps(record), flush=True)
