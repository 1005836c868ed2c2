"""A text file's bytes as text."""

import codecs
import re

import chardet
import webencodings

from engine.errors import InvalidRequest

_NOT_TEXT = "it is not a PDF, a Word (DOCX) file or text. Export it as a PDF, or a spreadsheet as CSV."
_NEVER_GUESSED = ("hz", "utf-7")  # Plain ASCII can look like them.


def decode_text(data: bytes, charset: str | None = None, *, whole: bool = True) -> str:
    """With plain line ends. A stated `charset` means what it does to a browser. Raises InvalidRequest."""
    try:
        if charset:
            text: str = webencodings.IncrementalDecoder(charset, "strict").decode(data, whole)
        else:
            found = chardet.detect(
                data, max_bytes=len(data) + 1, prefer_superset=True, exclude_encodings=_NEVER_GUESSED
            )
            # chardet has no answer for a log full of terminal colors.
            text = codecs.getincrementaldecoder(found["encoding"] or "utf-8")().decode(data, whole)
    except (LookupError, UnicodeError) as error:
        stated = f"it cannot be read in its stated charset, {charset!r}. Correct that, or save it as UTF-8."
        raise InvalidRequest(stated if charset else _NOT_TEXT) from error
    if "\0" in text:
        raise InvalidRequest(_NOT_TEXT)
    return re.sub(r"\r\n?", "\n", text)
