"""A script that reads one Word file from stdin, and prints its text and pictures in order, as lines of JSON.

anydoc writes the Markdown. What it would pass over is first put into the body as plain text. The script imports
nothing of ours, which keeps its start short. engine/inputs/documents/reader.py describes the records.
"""

import base64
import io
import json
import posixpath
import re
import sys
import uuid
import zipfile
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import anydoc
from lxml import etree
from PIL import Image, UnidentifiedImageError

Element = Any

_MOST_UNPACKED = 256 << 20
_LITTLE_TEXT = 100  # Characters.
_MARK = uuid.uuid4().hex  # On both sides of a picture's number, in the text.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP")
_MARGINS = ("header", "footer", "comments")
_OFF = ("0", "false", "off")
_SCRIPT = re.compile(r"(?!(st|nd|rd|th)\s*$)[-+\u2212]?\w")  # But not the end of 1st or 2nd.
_SCRIPT_MARKS = {"superscript": "^", "subscript": "_"}
_WINGDINGS = {"6F": "☐", "A8": "☐", "FB": "✗", "FC": "✓", "FD": "☒", "FE": "☑"}


def records(data: bytes, pictures: str, most_pictures: int, most_characters: int) -> Iterator[Any]:
    """`pictures` is none, or anything else for all that it holds."""
    archive = zipfile.ZipFile(io.BytesIO(data))
    if sum(entry.file_size for entry in archive.infolist()) > _MOST_UNPACKED:
        yield {"fault": "unpacked", "count": _MOST_UNPACKED >> 20}
        return
    main = next(path for kind, path in _related(archive, "").values() if kind == "officeDocument")
    related = _related(archive, main)
    root = _parsed(archive, main)
    _spell_out(root)
    paths: dict[str, int] = {}
    _mark_pictures(root, related, paths)
    in_body = len(paths)
    _add_margins(root, archive, related, paths)
    markdown = anydoc.to_markdown_bytes(_repacked(archive, main, root), "docx")

    texts, numbers = (pieces := markdown.split(_MARK))[::2], pieces[1::2]
    numbered = list(paths)
    shown = [numbered[int(number)] for number in numbers]
    # A letterhead neither makes a short letter a scan, nor has the file refused.
    needed = {at for at, number in enumerate(numbers) if int(number) < in_body}
    scanned = bool(needed) and sum(len(text.strip()) for text in texts) < _LITTLE_TEXT
    room = most_characters + 1
    for at, text in enumerate(texts):
        figure = at < len(shown)
        yield {"text": text[:room], "figure": figure, "essential": scanned and at in needed, "scanned": scanned}
        room = max(0, room - len(text))
    yield {"read": True}
    if pictures == "none":
        return
    if scanned and len(shown) > most_pictures:
        yield {"fault": "pictures", "count": len(shown)}
        return
    for at, path in enumerate(shown[:most_pictures]):
        try:
            Image.open(io.BytesIO(picture := archive.read(path)), formats=_FORMATS)
        except (KeyError, UnidentifiedImageError):  # It is linked, drawn, or in Windows' own format.
            if at not in needed:
                continue
            yield {"fault": "drawing", "count": at + 1}
            return
        yield {"of": at, "picture": base64.b64encode(picture).decode()}


def _parsed(archive: zipfile.ZipFile, path: str) -> Element:
    root = etree.fromstring(archive.read(path), etree.XMLParser(resolve_entities=False))
    etree.strip_elements(root, "{*}del", "{*}moveFrom")  # Tracked changes count as accepted.
    return root


def _related(archive: zipfile.ZipFile, part: str) -> dict[str, tuple[str, str]]:
    """The kind and path of each part that this one refers to, by id. Links to anything outside are never followed."""
    folder, name = posixpath.split(part)
    if (listing := posixpath.join(folder, "_rels", f"{name}.rels")) not in archive.namelist():
        return {}
    return {
        link.get("Id"): (
            posixpath.basename(link.get("Type")),
            posixpath.normpath(posixpath.join(folder, link.get("Target"))).lstrip("/"),
        )
        for link in _parsed(archive, listing).iter("{*}Relationship")
        if link.get("TargetMode") != "External"
    }


def _attribute(element: Element, name: str) -> str:
    """In any namespace, since Strict files have their own."""
    return next((value for key, value in element.items() if etree.QName(key).localname == name), "")


def _is_on(element: Element) -> bool:
    return element is not None and _attribute(element, "val") not in _OFF


def _new(like: Element, name: str) -> Element:
    return etree.Element(etree.QName(etree.QName(like).namespace, name))


def _run(like: Element, text: str) -> Element:
    run, words = _new(like, "r"), _new(like, "t")
    words.text = text
    words.set("{http://www.w3.org/XML/1998/namespace}space", "preserve")
    run.append(words)
    return run


def _spell_out(root: Element) -> None:
    """Tick boxes, drop-down lists, symbols, superscripts and subscripts become text. Hidden text goes."""
    for run in list(root.iter(etree.QName(etree.QName(root).namespace, "r").text)):
        if _is_on(run.find("{*}rPr/{*}vanish")):
            etree.strip_elements(run, "{*}t")
        for box in run.iterfind("{*}fldChar/{*}ffData/{*}checkBox"):
            state = box.find("{*}checked")
            run.addprevious(_run(run, "☒ " if _is_on(box.find("{*}default") if state is None else state) else "☐ "))
        for menu in run.iterfind("{*}fldChar/{*}ffData/{*}ddList"):
            chosen = int(next((_attribute(result, "val") for result in menu.iterfind("{*}result")), 0))
            for entry in menu.findall("{*}listEntry")[chosen : chosen + 1]:
                run.addprevious(_run(run, _attribute(entry, "val")))
        for symbol in run.iterfind("{*}sym"):
            font, code = _attribute(symbol, "font"), _attribute(symbol, "char").upper()
            known = _WINGDINGS.get(code[-2:]) if font == "Wingdings" else None
            symbol.addnext(_run(run, known or f"[{font} symbol {code}]")[0])
    # Word may split one superscript into several runs.
    for mark, group in groupby(root.iter("{*}p", "{*}tab", "{*}br", "{*}t"), key=_script_mark):
        pieces = [piece for piece in group if piece.text]
        if mark and _SCRIPT.match("".join(piece.text for piece in pieces)):
            pieces[0].text = mark + pieces[0].text


def _script_mark(piece: Element) -> str:
    shift = piece.getparent().find("{*}rPr/{*}vertAlign")
    if shift is None or etree.QName(piece).localname != "t":
        return ""
    return _SCRIPT_MARKS.get(_attribute(shift, "val"), "")


def _mark_pictures(root: Element, related: dict[str, tuple[str, str]], paths: dict[str, int]) -> None:
    """Numbers each one's path in the archive. That of a linked picture, or of a drawing made of shapes, is empty."""
    for picture in list(root.iter("{*}blip", "{*}imagedata", "{*}wgp", "{*}wpc")):
        run = next(picture.iterancestors("{*}r"), None)
        if run is None or next(picture.iterancestors("{*}Fallback"), None) is not None:
            continue
        _, path = related.get(_attribute(picture, "embed") or _attribute(picture, "id"), ("", ""))
        number = paths.setdefault(path, len(paths))
        run.addprevious(_run(run, f" {_MARK}{number}{_MARK} "))


def _add_margins(
    root: Element, archive: zipfile.ZipFile, related: dict[str, tuple[str, str]], paths: dict[str, int]
) -> None:
    """Headers, footers and comments follow the body, each once."""
    lines: dict[str, None] = {}
    for kind, path in related.values():
        if kind not in _MARGINS:
            continue
        part = _parsed(archive, path)
        etree.strip_elements(part, "{*}Fallback")
        etree.strip_tags(part, "{*}wgp", "{*}wpc")  # Here shapes are a template's ornament, and their text is kept.
        _spell_out(part)
        _mark_pictures(part, _related(archive, path), paths)
        for item in part if kind == "comments" else [part]:
            words = item.iter("{*}p", "{*}tab", "{*}br", "{*}t", "{*}textpath")  # The last is a watermark.
            if text := " ".join("".join(word.text or word.get("string") or " " for word in words).split()):
                lines[f"{kind.removesuffix('s').title()}: {text}"] = None
    body = root.find("{*}body")
    for line in lines:
        body.append(paragraph := _new(body, "p"))
        paragraph.append(_run(body, line))


def _repacked(archive: zipfile.ZipFile, main: str, root: Element) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as copy:
        for name in dict.fromkeys(archive.namelist()):
            copy.writestr(name, etree.tostring(root) if name == main else archive.read(name))
    return file.getvalue()


if __name__ == "__main__":
    for record in records(sys.stdin.buffer.read(), sys.argv[1], *map(int, sys.argv[2:])):
        print(json.dumps(record), flush=True)
