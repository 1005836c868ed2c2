"""PDFs and text files, as text and pictures for a message."""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from engine.errors import InvalidRequest, TooLarge
from engine.media import Sources, blaming
from engine.media.faults import damaged
from engine.media.lease import Lease
from engine.request import Document, Media

MAX_BYTES = 64 << 20
MAX_PAGES = 1000
MAX_PICTURES = 100
SECONDS = 60
_READERS = 2  # Child processes at once.
_POLL_SECONDS = 0.1
_SCRIPT = Path(__file__).with_name("pdf_pages.py")
_BLIND = "this server cannot see: Options.vision is off, or its model takes text only"


@dataclass(frozen=True)
class Contents:
    parts: tuple[str | Media, ...]
    notices: tuple[str, ...] = ()


class DocumentReader:
    """Shared by all requests' threads."""

    def __init__(self, sources: Sources, sees: bool) -> None:
        self._sources, self._sees = sources, sees
        self._places = threading.Semaphore(_READERS)

    def read(self, document: Document, most_characters: int, lease: Lease) -> Contents:
        """Past `most_characters` it may stop early."""
        with (
            blaming(document.where),
            self._sources.open(Media("image", document.source, document.where), lease) as file,
        ):
            if (size := file.seek(0, io.SEEK_END)) > MAX_BYTES:
                raise TooLarge(f"it is {size:,} bytes; the limit for a document is {MAX_BYTES:,}. Send it in parts.")
            file.seek(0)
            head = file.read(1024)
            file.seek(0)
            if head.lstrip().startswith(b"%PDF-") or (document.name.lower().endswith(".pdf") and b"%PDF-" in head):
                contents = self._pdf(file, document, most_characters, lease)
            else:
                contents = Contents((_text(file, json.detect_encoding(head), most_characters), "\n"))
        lease.take(sum(len(part if isinstance(part, str) else part.source) for part in contents.parts))
        name = f" name={json.dumps(document.name, ensure_ascii=False)}" if document.name else ""
        return Contents((f"<document{name}>\n", *contents.parts, "</document>\n"), contents.notices)

    def _pdf(self, file: IO[bytes], document: Document, most_characters: int, lease: Lease) -> Contents:
        if document.pictures and not self._sees:
            raise InvalidRequest(f"pictures of its pages were asked for, but {_BLIND}. Leave detail out.")
        pictures = "all" if document.pictures else "needed" if self._sees else "none"
        with self._places:
            answer = _run([pictures, MAX_PAGES, MAX_PICTURES, most_characters], file.read(), lease)
        if "fault" in answer:
            raise _refusal(answer["fault"], answer.get("count", 0))
        pages = answer["pages"]
        unseen = [number for number, page in enumerate(pages, 1) if page["drawn"] and not self._sees]
        if unseen and all(page["scanned"] or not page["text"] for page in pages):
            raise InvalidRequest(f"it is a scan, and {_BLIND}. Switch vision on, or send a PDF that holds its text.")
        parts: list[str | Media] = []
        for number, page in enumerate(pages, 1):
            parts.append(f"[Page {number}]\n{page['text']}".rstrip() + "\n")
            if "picture" in page:
                parts.append(Media("image", page["picture"], f"{document.where}, page {number}", document.image_tokens))
        left_out = f"{document.where}: the pictures of pages {', '.join(map(str, unseen))} were left out: {_BLIND}."
        return Contents(tuple(parts), (left_out,) if unseen else ())


def _text(file: IO[bytes], encoding: str, most_characters: int) -> str:
    unknown = "it is neither a PDF nor Unicode text. Export it as a PDF, or save it as UTF-8."
    try:
        text = io.TextIOWrapper(io.BytesIO(file.read()), encoding).read(most_characters + 1)
    except UnicodeError as error:
        raise InvalidRequest(unknown) from error
    if "\0" in text:
        raise InvalidRequest(unknown)
    return text if len(text) > most_characters else text.rstrip()  # One that was cut must stay too long to pass.


def _run(arguments: list[object], data: bytes, lease: Lease) -> dict[str, Any]:
    deadline = time.monotonic() + SECONDS
    with tempfile.TemporaryFile() as given:
        given.write(data)
        given.seek(0)
        command = [sys.executable, "-P", str(_SCRIPT), *map(str, arguments)]
        with subprocess.Popen(command, stdin=given, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
            try:
                while time.monotonic() < deadline:
                    lease.check()
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        output, _ = child.communicate(timeout=_POLL_SECONDS)
                        return {"fault": "damaged"} if child.returncode else json.loads(output)
            finally:
                child.kill()
    raise InvalidRequest(f"it could not be read in {SECONDS} s. Send fewer pages, or export it again.")


def _refusal(fault: str, count: int) -> InvalidRequest:
    match fault:
        case "encrypted":
            return InvalidRequest("the PDF is encrypted. Save a copy without a password, and send that.")
        case "pages":
            return InvalidRequest(f"the PDF has {count:,} pages; the limit is {MAX_PAGES:,}. Send it in parts.")
        case "pictures":
            return InvalidRequest(
                f"{count} of its pages need a picture; the limit is {MAX_PICTURES}. Send it in parts."
            )
    return damaged("it cannot be read as a PDF")
