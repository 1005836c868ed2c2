"""What kind of file some bytes are. Names mislead: a .ts is code or a video, and a .webm may hold only sound."""

import codecs
import io
from typing import Literal

import av
from av.stream import Disposition

from engine.errors import InvalidRequest
from engine.media.containers import open_part
from engine.media.images import open_image
from engine.media.lease import Lease
from engine.request import Modality


def file_kind(data: bytes) -> Modality | Literal["pdf", "text"] | None:
    """None for anything else, such as a Word file. Media are recognized by the readers that will decode them."""
    if data[:1024].lstrip().startswith(b"%PDF-"):
        return "pdf"
    if b"\0" not in data[:8192] or data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "text"
    file = io.BytesIO(data)
    try:
        if open_image(file, Lease()):
            return "image"
    except InvalidRequest:  # Damaged or too large, which the request that holds it will be told.
        return "image"
    try:
        with open_part(file, 0, len(data)) as container:
            if any(Disposition.attached_pic not in stream.disposition for stream in container.streams.video):
                return "video"
            return "audio" if container.streams.audio else None
    except (av.FFmpegError, ValueError):
        return None
