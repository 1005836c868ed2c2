"""A script that reads one PDF from stdin and prints its pages as JSON.

PDFium is not thread-safe, and a bad file can crash it or keep it busy for hours, so it never runs in the server's own
process. The script imports nothing of ours, which keeps its start short.
"""

import base64
import contextlib
import io
import json
import math
import sys
from typing import Any

import pypdfium2 as pdfium  # type: ignore[import-untyped]

_LITTLE_TEXT = 100  # Characters. A page number, a heading or a scanner's stamp has fewer.
_PIXELS = 2_600_000  # What the largest image budget takes in.
_LONGEST_SIDE = 8000
_MEMORY = 2 << 30


def read(data: bytes, pictures: str, most_pages: int, most_pictures: int, most_characters: int) -> dict[str, Any]:
    """`pictures` is all, needed or none. The answer has `pages`, or a `fault` and perhaps a `count`."""
    try:
        document = pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        locked = error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)
        return {"fault": "encrypted" if locked else "damaged"}
    if len(document) > most_pages:
        return {"fault": "pages", "count": len(document)}
    document.init_forms()
    for page in document if document.formenv else ():
        page.flatten()  # What was typed into a form becomes part of the page's text.
        page.close()
    pages, characters = [], 0
    for page in document:
        pages.append(_described(page))
        page.close()
        characters += len(pages[-1]["text"])
        if characters > most_characters:
            return {"pages": pages}  # More than any prompt may hold, so the request will be refused.
    shown = [at for at, page in enumerate(pages) if pictures == "all" or (pictures == "needed" and page["drawn"])]
    if len(shown) > most_pictures:
        return {"fault": "pictures", "count": len(shown)}
    for at in shown:
        pages[at]["picture"] = _picture(document[at])
    return {"pages": pages}


def _described(page: pdfium.PdfPage) -> dict[str, Any]:
    """A `drawn` page has little text, and more to see than that. A `scanned` one is an image, or has no text at all."""
    # PDFium marks a hyphen at the end of a line with a character of its own.
    text = page.get_textpage().get_text_bounded().replace("\r\n", "\n").replace("\x02", "-").strip()
    kinds = {part.type for part in page.get_objects()} if len(text) < _LITTLE_TEXT else set()
    scanned = pdfium.raw.FPDF_PAGEOBJ_IMAGE in kinds or bool(kinds and not text)
    return {"text": text, "scanned": scanned, "drawn": scanned or bool(kinds - {pdfium.raw.FPDF_PAGEOBJ_TEXT})}


def _picture(page: pdfium.PdfPage) -> str:
    width, height = page.get_size()
    scale = min(math.sqrt(_PIXELS / (width * height)), _LONGEST_SIDE / max(width, height))
    page.render(scale=scale).to_pil().save(file := io.BytesIO(), "JPEG", quality=90)
    page.close()
    return base64.b64encode(file.getvalue()).decode()


if __name__ == "__main__":
    if sys.platform != "win32":
        import resource

        with contextlib.suppress(ValueError, OSError):  # A lower limit is already set, or the system takes none.
            resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
    json.dump(read(sys.stdin.buffer.read(), sys.argv[1], *map(int, sys.argv[2:])), sys.stdout)
