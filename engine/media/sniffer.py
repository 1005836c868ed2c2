"""What kind of file some bytes are. Names and labels mislead: a .ts is code or a video, and a .webm may be a sound."""

import codecs
import io
from typing import IO, Literal

from engine.errors import InvalidRequest

_OFFICE = (b"PK\3\4", b"\xd0\xcf\x11\xe0")  # ZIP, and the older container, which also holds files with a password.
_MAY_LACK_ZEROS = (b"P4\n", b"P5\n", b"P6\n", b"#!AMR")


def file_kind(file: IO[bytes]) -> Literal["image", "audio", "video", "pdf", "office", "text"] | None:
    """None for anything else. Media are recognized by the readers that will decode them."""
    size = file.seek(0, io.SEEK_END)
    file.seek(max(0, size - 64))
    tail = file.read()
    file.seek(0)
    head = file.read(8192)
    if head.lstrip().startswith(b"%PDF-") or (b"%PDF-" in head[:1024] and tail.rstrip().endswith(b"%%EOF")):
        return "pdf"
    if head.startswith(_OFFICE):
        return "office"
    is_binary = b"\0" in head or head.startswith(_MAY_LACK_ZEROS)
    if not is_binary or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "text"

    # These are slow to import, and text that is piped into the command line does not need them.
    import av
    from av.stream import Disposition

    from engine.media.containers import has_signature, open_part
    from engine.media.images import open_image
    from engine.media.lease import Lease

    try:
        if open_image(file, Lease()):
            return "image"
    except InvalidRequest:  # Damaged or too large, which the request that holds it will be told.
        return "image"
    try:
        with open_part(file, 0, size) as container:
            if any(Disposition.attached_pic not in stream.disposition for stream in container.streams.video):
                return "video"
            return "audio" if container.streams.audio else None
    except (av.FFmpegError, ValueError):
        return "video" if has_signature(head) else None  # Damaged, as above.
