"""From a data URI, base64, a URL or a path to an open file."""

import binascii
import contextlib
import io
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO
from urllib.parse import unquote, unquote_to_bytes, urlsplit
from urllib.request import url2pathname

from engine.config import Options
from engine.errors import InvalidRequest, NoTemporarySpace, TooLarge
from engine.media import limits
from engine.media.faults import blaming
from engine.media.fetch import Fetcher, is_public
from engine.media.lease import Lease
from engine.request import Media

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]{1,15}):", re.IGNORECASE)  # One letter is a Windows drive.
_CHARSET = re.compile(r'\s*data:[^,]*;\s*charset="?([^";,\s]+)', re.IGNORECASE)
_TO_STANDARD = bytes.maketrans(b"-_", b"+/")
_LONGEST_PATH = 4096
_SHORTEST_BASE64 = 44  # The smallest GIF. Anything shorter is more likely a path.
_IN_MEMORY = 2 << 20
_BLOCK = 1 << 20
_FORMS = "Send a data URI, base64, an http(s) URL, or a path inside Options.media_dir."


class Sources:
    def __init__(self, media_dir: Path | None, allow_private_urls: bool, allow_any_path: bool = False) -> None:
        self._folder = media_dir.resolve() if media_dir else None
        self._confined = bool(media_dir) or not allow_any_path
        if not self._confined:
            self._folder = Path.cwd()
        self.fetcher = Fetcher(lambda address: allow_private_urls or is_public(address))

    @classmethod
    def of(cls, options: Options) -> "Sources":
        return cls(options.media_dir, options.allow_private_urls, options.allow_any_path)

    @contextlib.contextmanager
    def open(self, media: Media, lease: Lease) -> Iterator[IO[bytes]]:
        """A seekable file. An InvalidRequest raised here or inside the block is made to name `media.where`."""
        with self.open_labeled(media, lease) as (file, _):
            yield file

    @contextlib.contextmanager
    def open_labeled(self, media: Media, lease: Lease) -> Iterator[tuple[IO[bytes], str | None]]:
        """As `open`, with the charset that a data URI or a URL's host states."""
        with blaming(media.where), contextlib.ExitStack() as stack:
            lease.check()
            source, charset = media.source, None
            if isinstance(source, bytes):
                file: IO[bytes] = io.BytesIO(source)
            elif not isinstance(source, str):
                raise InvalidRequest(f"only audio can be given as an array. {_FORMS}")
            elif source[:256].lstrip().lower().startswith(("http:", "https:")):
                file, charset = self._download(source.strip(), lease)
                stack.enter_context(file)
            else:
                file = stack.enter_context(self._local(source.strip()))
                charset = stated[1] if (stated := _CHARSET.match(source[:512])) else None
            check_file(file)
            yield file, charset

    def _download(self, url: str, lease: Lease) -> tuple[IO[bytes], str | None]:
        try:
            with lease.turn("download"), contextlib.ExitStack() as stack:
                file = stack.enter_context(tempfile.SpooledTemporaryFile(_IN_MEMORY))
                charset = self.fetcher.fetch(url, file, lease)
                file.flush()
                stack.pop_all()
        except OSError as error:
            raise NoTemporarySpace(error) from error
        return file, charset

    def _local(self, source: str) -> IO[bytes]:
        scheme = match[1].lower() if (match := _SCHEME.match(source)) else None
        if scheme == "data":
            return io.BytesIO(_data_uri(source))
        if scheme == "file":
            return self._named(_file_uri(source))
        if scheme and source.startswith("//", len(scheme) + 1):
            raise InvalidRequest(f"{scheme}:// URLs are not fetched. {_FORMS}")
        # A JPEG's base64 starts with a slash, and a path may use only base64's letters: a file that exists decides.
        if not source or self._find(source) is None:
            data = _base64(source)
            if data is not None and not 0 < len(source) < _SHORTEST_BASE64:
                return io.BytesIO(data)
            if len(source) > _LONGEST_PATH:
                raise InvalidRequest(f"it is not valid base64. {_FORMS}")
        return self._named(source)

    def _find(self, name: str) -> Path | None:
        if self._folder is None or len(name) > _LONGEST_PATH:
            return None
        try:
            path = self._folder / name
            if not self._confined:
                return path if path.is_file() else None
            if path.drive != self._folder.drive:  # Resolving \\host\share would make Windows contact that host.
                return None
            path = path.resolve(strict=True)
            return path if path.is_relative_to(self._folder) and path.is_file() else None
        except (OSError, ValueError, RuntimeError):
            return None

    def _named(self, name: str) -> IO[bytes]:
        if self._folder is None:
            raise InvalidRequest(
                "it is not a URL or a file's base64, and paths are refused because Options.media_dir is not set. "
                + _FORMS
            )
        if (path := self._find(name)) is None:
            if not self._confined:
                raise InvalidRequest(f"it is not a URL or a file's base64, and there is no file {self._folder / name}.")
            # One message for missing and for outside, so that nobody can learn what exists outside.
            raise InvalidRequest(f"it is not a URL or a file's base64, nor a file inside Options.media_dir. {_FORMS}")
        try:
            return path.open("rb")
        except OSError as error:
            raise InvalidRequest(f"the server cannot read that file: {error.strerror}.") from error


def check_file(file: IO[bytes]) -> None:
    """Refuses an empty or oversized file, and rewinds any other."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if size == 0:
        raise InvalidRequest("it is empty. Send the file's contents.")
    if size > limits.FILE_BYTES:
        raise TooLarge(f"it is {size:,} bytes; the limit is {limits.FILE_BYTES:,}. Send a smaller file.")


def _file_uri(source: str) -> str:
    with contextlib.suppress(ValueError, OSError):
        parts = urlsplit(source)
        if parts.netloc in ("", "localhost"):
            return url2pathname(parts.path)
    raise InvalidRequest("a file URL must name a local path, as in file:///folder/photo.jpg.")


def _data_uri(source: str) -> bytes:
    # The media type may itself hold commas, as in `video/webm;codecs=vp8,opus;base64,`.
    marker = re.search(r";\s*base64\s*,", source[:512], re.IGNORECASE)
    if marker is None:
        _, comma, payload = source.partition(",")
        if not comma:
            raise InvalidRequest("the data URI has no comma. Write it as data:image/png;base64,DATA.")
        return unquote_to_bytes(payload.encode(errors="replace"))
    escaped = source.find("%", marker.end()) >= 0
    data = _base64(unquote(source[marker.end() :])) if escaped else _base64(source, marker.end())
    if data is None:
        raise InvalidRequest("the data URI's base64 is not valid. Encode the file's bytes again.")
    return data


def _base64(text: str, start: int = 0) -> bytes | None:
    """Standard or URL-safe, wrapped or not, padded or not. A block at a time, since each step makes a copy."""
    decoded, rest = io.BytesIO(), b""
    try:
        for at in range(start, len(text), _BLOCK):
            block = rest + text[at : at + _BLOCK].encode(errors="replace").translate(_TO_STANDARD, b" \t\r\n")
            whole = len(block.rstrip(b"=")) // 4 * 4
            decoded.write(binascii.a2b_base64(block[:whole], strict_mode=True))
            rest = block[whole : whole + 4]
        rest = rest.rstrip(b"=")
        decoded.write(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except binascii.Error:
        return None
    return decoded.getvalue()
