"""PDFs, Word files and text files, as text and pictures for a message.

A script reads each of the first two, and prints these records:

    {"text", "label"}      a page or passage, and its heading if it has one. It comes with:
        "pages"            how many the file has, if it is a page
        "figure"           a picture follows it
        "essential"        that picture may not be left out
        "scanned"          it is an image, with no text to speak of
    {"read"}               all of the text has been printed
    {"of", "picture"}      the picture that follows the passage with this index, as base64
    {"fault", "count"}     why the file is refused
"""

import hashlib
import io
import json
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import anydoc

from engine import child_process
from engine.errors import InvalidRequest, TooLarge
from engine.inputs.documents.figures import Figure
from engine.inputs.documents.text_files import decode_text
from engine.lru import LRUCache
from engine.media.faults import damaged
from engine.media.lease import Lease
from engine.media.sniffer import file_kind
from engine.media.sources import Sources
from engine.request import Document, Media

Record = dict[str, Any]
Command = tuple[Path, tuple[object, ...]]
"""A script and its arguments."""

SECONDS = 60
PAGE_SECONDS = 20
_READER_MEMORY = 2 << 30
MAX_BYTES = 64 << 20
MAX_PAGES = 1000
MAX_PICTURES = 100
_CACHE_BYTES = 64 << 20
_ENTRY_BYTES = 2048  # For its key, with the longest salt.
_PDF_SCRIPT = Path(__file__).parent / "pdf" / "script.py"
_WORD_SCRIPT = Path(__file__).with_name("word_parts.py")
_BLIND = "this server takes no images: Options.vision is off, or the model is text-only"

Contents = tuple[str | Media | Figure, ...]


class Page(str):
    """The text of one page of a PDF that has `total` of them."""

    total: int


class DocumentReader:
    """Shared by all requests' threads."""

    def __init__(self, sources: Sources, sees: bool) -> None:
        self._sources, self._sees = sources, sees
        self.cache = LRUCache[bytes](_CACHE_BYTES)
        """What the scripts printed. A chat sends its documents again with every turn."""

    def read(self, document: Document, most_characters: int, lease: Lease, cache_salt: str = "") -> Contents:
        """Past `most_characters` it may stop early. A file that turns out to be media is given as that alone."""
        media = Media("image", document.source, document.where, document.image_tokens)
        with lease.turn("file"), self._sources.open_labeled(media, lease) as (file, charset):
            kind = file_kind(file)
            if kind in ("image", "audio", "video"):
                return (_fetched(replace(media, kind=kind), file, lease),)
            if (size := file.seek(0, io.SEEK_END)) > MAX_BYTES:
                raise TooLarge(f"it is {size:,} bytes; the limit for a document is {MAX_BYTES:,}. Send it in parts.")
            if kind in ("pdf", "office"):
                command = self._command(file, kind, document, most_characters)
                parts = self._contents(*self._records(command, file, lease, cache_salt), document)
            else:
                parts = _text(file, charset, most_characters)
            lease.take(sum(map(_size, parts)))
        name = f" name={json.dumps(document.name, ensure_ascii=False)}" if document.name else ""
        return f"<document{name}>\n", *parts, "</document>\n"

    def identified(self, media: Media, lease: Lease) -> Media:
        """As audio, if it is a recording."""
        with lease.turn("file"), self._sources.open(media, lease) as file:
            return _fetched(replace(media, kind="audio") if file_kind(file) == "audio" else media, file, lease)

    def _command(self, file: IO[bytes], kind: str, document: Document, most_characters: int) -> Command:
        if kind == "office" and anydoc.format_from_bytes(_whole(file)) != "docx":
            raise InvalidRequest(
                "it is not a PDF, a Word (DOCX) file or text. It is an archive, an Office file such as DOC or XLSX, "
                "or password-protected. Save it as DOCX, PDF or CSV, with no password."
            )
        if document.pictures and not self._sees:
            raise InvalidRequest(f"pictures of its pages were asked for, but {_BLIND}. Leave detail out.")
        pictures = "all" if document.pictures else "needed"
        if not self._sees:
            pictures = "none"
        if kind == "pdf":
            return _PDF_SCRIPT, (pictures, MAX_PAGES, MAX_PICTURES, most_characters)
        return _WORD_SCRIPT, (pictures, MAX_PICTURES, most_characters)

    def _records(
        self, command: Command, file: IO[bytes], lease: Lease, cache_salt: str
    ) -> tuple[list[Record], InvalidRequest | None]:
        """What a script printed, and what cut it short, if anything did. A bad file can crash it, or keep it busy."""
        key = command, hashlib.sha256(_whole(file)).digest(), cache_salt
        if output := self.cache.get(key):
            return _parsed(output), None
        with lease.turn("document"):
            if output := self.cache.get(key):  # Another request has read it meanwhile.
                return _parsed(output), None
            data = _whole(file)  # Only now, so that those who wait hold no copy.
            status, output, _ = child_process.run(
                *command, data, seconds=SECONDS, silent_seconds=PAGE_SECONDS, memory=_READER_MEMORY, check=lease.check
            )
            if status == 0:
                self.cache.put(key, output, len(output) + _ENTRY_BYTES)
        if status is None:
            return _parsed(output), InvalidRequest(
                f"it could not be read in {SECONDS} s, or a page of it in {PAGE_SECONDS} s. Send fewer pages, or "
                "export it again."
            )
        return _parsed(output), damaged("it cannot be read") if status else None

    def _contents(self, records: list[Record], failure: InvalidRequest | None, document: Document) -> Contents:
        if fault := next((record for record in records if "fault" in record), None):
            raise _refusal(fault["fault"], fault.get("count", 0))
        if failure and not any("read" in record for record in records):
            raise failure
        passages = [record for record in records if "text" in record]
        for record in records:
            if "picture" in record:
                passages[record["of"]]["picture"] = record["picture"]
        if not self._sees and _is_scan(passages):
            raise InvalidRequest(f"it is a scan, and {_BLIND}. Switch vision on, or send a file that holds its text.")
        return self._assembled(passages, document, failure)

    def _assembled(self, passages: list[Record], document: Document, failure: InvalidRequest | None) -> Contents:
        parts: list[str | Media | Figure] = []
        for number, passage in enumerate(passages, 1):
            label = passage.get("label")
            text = f"[{label}]\n{passage['text']}".rstrip() + "\n" if label else passage["text"]
            if "pages" in passage:
                text = Page(text)
                text.total = passage["pages"]
            parts.append(text)
            name = label.lower() if label else f"picture {number}"
            if "picture" in passage:
                media = Media("image", passage["picture"], f"{document.where}, {name}", document.image_tokens)
                parts.append(media if passage["essential"] else Figure(document.where, name, media))
            elif passage["essential"] and self._sees:
                raise failure or damaged(f"{name} cannot be drawn")
            elif passage["figure"]:
                parts.append(Figure(document.where, name, None, self._why_unseen(passages)))
        return tuple(parts)

    def _why_unseen(self, passages: list[Record]) -> str:
        if not self._sees:
            return _BLIND
        if sum("picture" in passage for passage in passages) == MAX_PICTURES:
            return f"the limit is {MAX_PICTURES} images for each document"
        return "they could not be drawn"


def _fetched(media: Media, file: IO[bytes], lease: Lease) -> Media:
    """With its bytes, to spare a second download, unless they are too many to hold."""
    if (size := file.seek(0, io.SEEK_END)) > MAX_BYTES:
        return media
    lease.take(size)
    return replace(media, source=_whole(file))


def _whole(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def _is_scan(passages: list[Record]) -> bool:
    """Whether nothing but pictures could tell what it says."""
    unread = [passage["scanned"] or not passage["text"].strip() for passage in passages]
    return all(unread) and any(passage["figure"] for passage in passages)


def _size(part: str | Media | Figure) -> int:
    if isinstance(part, Figure):
        return _size(part.media or "")
    return len(part if isinstance(part, str) else part.source)


def _parsed(output: bytes) -> list[Record]:
    """A line that was cut short is left out."""
    return [json.loads(line) for line in output.split(b"\n")[:-1]]


def _text(file: IO[bytes], charset: str | None, most: int) -> Contents:
    data = _whole(file)
    enough = 4 * (most + 4)  # For more than `most` characters in any encoding.
    text = decode_text(data[:enough], charset, whole=len(data) <= enough)
    if len(data) > enough or len(text) > most:
        return (text[: most + 1].ljust(most + 1),)  # One that was cut must stay too long to pass.
    return text.rstrip(), "\n"


def _refusal(fault: str, count: int) -> InvalidRequest:
    match fault:
        case "encrypted":
            return InvalidRequest("the PDF is encrypted. Save a copy without a password, and send that.")
        case "pages":
            return InvalidRequest(f"the PDF has {count:,} pages; the limit is {MAX_PAGES:,}. Send it in parts.")
        case "pictures":
            return InvalidRequest(f"it needs {count} pictures; the limit is {MAX_PICTURES}. Send it in parts.")
        case "layers":
            return InvalidRequest(f"page {count} has too many transparent layers to draw. Send it as an image.")
        case "drawing":
            return InvalidRequest(
                f"picture {count} is a drawing made of shapes, an EMF or WMF image, or a link to another file, so it "
                "cannot be shown to the model. Export the file as a PDF, and send that."
            )
        case "unpacked":
            return TooLarge(f"it unpacks to over {count} MiB, which is the limit. Send it in parts.")
    return damaged("it cannot be read as a PDF")
