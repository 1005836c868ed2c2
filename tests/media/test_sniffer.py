import io

import pytest

from engine import file_kind
from tests.media.makers import picture, recording, saved, tones, video, wav
from tests.support.documents import docx, pdf

FILES = {
    "PDF": ("pdf", pdf("")),
    "PDF behind a server's warning": ("pdf", b"Warning: headers sent\n" + pdf("")),
    "DOCX": ("office", docx("")),
    "DOC": ("office", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(504)),
    "code that names PDF's header": ("text", b'MAGIC = b"%PDF-1.4"\n'),
    "prose that names GIF's": ("text", b"GIF89a is a format"),
    "playlist": ("text", b"#EXTM3U\n#EXTINF:10,\na.ts\n"),
    "UTF-16": ("text", "rain".encode("utf-16")),
    "PNG": ("image", saved(picture())),
    "damaged PNG": ("image", saved(picture())[:20]),
    "PPM with no zero byte": ("image", b"P6\n2 2\n255\n" + b"\xff" * 12),
    "WAV": ("audio", wav(tones(440))),
    "MP3": ("audio", recording(tones(440), 16000, "mp3", "libmp3lame")),
    "M4A": ("audio", recording(tones(440), 16000, "mp4", "aac")),
    "MP4": ("video", video([picture()])),
    "damaged MP4": ("video", video([picture()])[:40]),
    "zeros": (None, bytes(100)),
}


@pytest.mark.parametrize(("kind", "data"), FILES.values(), ids=FILES)
def test_the_bytes_tell_the_kind(kind, data):
    assert file_kind(io.BytesIO(data)) == kind
