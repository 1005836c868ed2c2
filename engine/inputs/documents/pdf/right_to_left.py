"""Puts lines of Arabic or Hebrew in reading order."""

import re
import unicodedata
from itertools import pairwise

import pypdfium2 as pdfium  # type: ignore[import-untyped]

from engine.inputs.documents.pdf.objects import Box

_DIRECTIONS = {"L": "L", "R": "R", "AL": "R", "EN": "N", "AN": "N", "CS": ".", "ES": ".", "ET": "%"}


def direction(character: str) -> str:
    """Left to right, Right to left, a Number, what may stand within or beside one, or a space for all else."""
    return _DIRECTIONS.get(unicodedata.bidirectional(character), " ")


def reordered(letters: pdfium.PdfTextPage, characters: str, line: re.Match[str]) -> str:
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
    kinds = "".join("\t" if character == "\t" else direction(character) for character in seen)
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
