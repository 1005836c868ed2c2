"""Lays out a page's text with LiteParse, and falls back to PDFium's text where that loses too much."""

import io
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice

import liteparse
import pypdfium2 as pdfium  # type: ignore[import-untyped]

from engine.inputs.documents.pdf.emphasis import emphasized, unspaced
from engine.inputs.documents.pdf.marks import remove_hidden_text
from engine.inputs.documents.pdf.objects import MOST_OBJECTS, drawn_objects
from engine.inputs.documents.pdf.page import Page, examined

_SUPPLEMENTARY = re.compile("[\U00010000-\U0010ffff]")


def layouts(data: bytes, count: int) -> Iterator[liteparse.ParsedPage | None]:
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


def visible_layout(document: pdfium.PdfDocument, at: int) -> liteparse.ParsedPage | None:
    """From a copy of the page, since PDFium may lose some of a page that it writes again."""
    copy = pdfium.PdfDocument.new()
    copy.import_pages(document, [at])
    page = copy[0]
    remove_hidden_text(page, list(islice(drawn_objects(page, pdfium.PdfMatrix()), MOST_OBJECTS)))
    page.gen_content()
    copy.save(file := io.BytesIO())
    copy.close()
    with pdfium.PdfDocument(file.getvalue()) as saved:
        if examined(saved[0]).hides_text:  # PDFium does not always write a form again.
            return None
    return next(layouts(file.getvalue(), 1))


def best_text(page: Page, layout: liteparse.ParsedPage | None) -> tuple[str, bool]:
    """The text, and whether it can be trusted alone."""
    if page.right_to_left or layout is None or layout.complexity is None:
        return page.text, False
    # Newspaper columns are read one after the other. Any other page keeps its places, by means of spaces.
    columns = layout.complexity.layout is not None and layout.complexity.layout.column_count > 1
    text = re.sub(r"\n{3,}", "\n\n", layout.markdown if columns else layout.text)
    text = _restored(text, page.text)
    lost = _letters(page.text) - _letters(text)
    if lost.total() > _letters(page.text).total() / 10:
        return page.text, False
    if columns:  # Its Markdown has the emphasis already.
        return text, False
    text, complete = emphasized(text, page.emphasis)
    return text, complete and not (lost or layout.complexity.is_garbled)


def _restored(text: str, original: str) -> str:
    """LiteParse drops characters above U+FFFF, such as emoji and the letters of formulas. Their lines are put back."""
    if not _SUPPLEMENTARY.search(original):
        return text
    originals = defaultdict(set)
    for line in original.split("\n"):
        originals[unspaced(_SUPPLEMENTARY.sub("", line))].add(line)
    lines = text.split("\n")
    for at, line in enumerate(lines):
        found = originals[unspaced(line)]
        is_row = "   " in line.strip()  # PDFium's line would lose the columns.
        if line.strip() and not is_row and len(found) == 1 and _SUPPLEMENTARY.search(whole := found.copy().pop()):
            lines[at] = line.removesuffix(line.lstrip()) + whole
    return "\n".join(lines)


def _letters(text: str) -> Counter[str]:
    """With emoji."""
    return Counter(each for each in unicodedata.normalize("NFKD", text) if each.isalnum() or each > "\uffff")
