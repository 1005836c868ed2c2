"""A script that reads one PDF from stdin, and prints each page's text and then the pictures, as lines of JSON.

engine/inputs/documents/reader.py describes the records.
"""

import base64
import ctypes
import io
import json
import sys
from collections.abc import Iterator
from typing import Any

import pypdfium2 as pdfium  # type: ignore[import-untyped]
from pypdfium2 import raw

from engine.inputs.documents.pdf.layout import best_text, layouts, visible_layout
from engine.inputs.documents.pdf.objects import render_scale
from engine.inputs.documents.pdf.page import Page, examined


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
    for at, layout in enumerate(layouts(data, len(document))):
        page = examined(document[at])
        if page.hides_text:
            layout = visible_layout(document, at)
        text, trusted = best_text(page, layout)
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
    page.render(scale=render_scale(page)).to_pil().save(file := io.BytesIO(), "JPEG", quality=90)
    page.close()
    return base64.b64encode(file.getvalue()).decode()


if __name__ == "__main__":
    for record in records(sys.stdin.buffer.read(), sys.argv[1], *map(int, sys.argv[2:])):
        print(json.dumps(record), flush=True)
