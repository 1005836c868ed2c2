"""A text file's bytes as text."""

import codecs
import re

import chardet
import webencodings

from engine.errors import InvalidRequest

_NOT_TEXT = (
    "it is not a PDF, a Word (DOCX) file or media, and its NUL bytes rule out text. Export it as a PDF, "
    "or a spreadsheet as CSV, or remove those bytes."
)
_FIX = "Save it as UTF-8, or state its charset, as in data:text/csv;charset=windows-1252;base64,DATA."
_NEVER_GUESSED = ("hz", "utf-7")  # Plain ASCII can look like them.
_CERTAIN = 0.95  # chardet's confidence in a byte order mark or a declaration.
# A guess must rest on this many different words, and outscore every other reading by this factor.
_LEAST_WORDS, _LEAST_CONFIDENCE, _LEAD = 5, 0.05, 1.3


def decode_text(data: bytes, charset: str | None = None, *, whole: bool = True) -> str:
    """With plain line ends. A stated `charset` means what it does to a browser. Raises InvalidRequest."""
    if charset:
        try:
            text: str = webencodings.IncrementalDecoder(charset, "strict").decode(data, whole)
        except (LookupError, UnicodeError) as error:
            message = f"it cannot be read in its stated charset, {charset!r}. Correct that, or save it as UTF-8."
            raise InvalidRequest(message) from error
    else:
        encoding = _sure_encoding(data)
        try:
            text = codecs.getincrementaldecoder(encoding or "utf-8")().decode(data, whole)
        except UnicodeDecodeError as error:
            if b"\0" in data and not encoding:
                raise InvalidRequest(_NOT_TEXT, code="unknown_file_type") from error
            raise InvalidRequest(_undecodable(error), code="unknown_text_encoding") from error
    if "\0" in text:
        raise InvalidRequest(_NOT_TEXT, code="unknown_file_type")
    return re.sub(r"\r\n?", "\n", text)


def _sure_encoding(data: bytes) -> str | None:
    if data.isascii() and b"\0" not in data and b"\x1b" not in data:  # Those two could mean UTF-16 or ISO 2022.
        return "ascii"  # chardet's first call takes a tenth of a second.
    found = chardet.detect(data, max_bytes=len(data) + 1, prefer_superset=True, exclude_encodings=_NEVER_GUESSED)
    if found["confidence"] >= _CERTAIN:
        return found["encoding"]
    # ASCII and repeated words sway chardet's scores, though they say nothing more about the encoding.
    words = [word for word in dict.fromkeys(re.findall(rb"[@-\xff]+", data)) if not word.isascii()]
    in_utf8 = sum(word.decode(errors="ignore").encode() == word for word in words)
    if len(words) < _LEAST_WORDS or in_utf8 > len(words) / 10:
        return None
    sample = b" ".join(words)
    best, *others = chardet.detect_all(sample, ignore_threshold=True, prefer_superset=True)
    close = [guess["encoding"] for guess in (best, *others) if guess["confidence"] * _LEAD > best["confidence"]]
    readings = [sample.decode(encoding, "replace") for encoding in close if encoding]
    plausible = {reading for reading in readings if not re.search("[\x80-\x9f]", reading)}  # Controls, in no text.
    return best["encoding"] if best["confidence"] >= _LEAST_CONFIDENCE and plausible == set(readings[:1]) else None


def _undecodable(error: UnicodeDecodeError) -> str:
    name, before = error.encoding.upper(), error.object[: error.start].decode(error.encoding, "replace")
    if error.end == len(error.object):
        return f"it ends inside a character, so it is cut short or is not {name}. Send the whole file. {_FIX}"
    line = len(re.findall(r"\r\n?|\n", before)) + 1
    byte = error.object[error.start]
    return f"line {line} is not {name} (byte 0x{byte:02X}), and the file's encoding cannot be detected. {_FIX}"
