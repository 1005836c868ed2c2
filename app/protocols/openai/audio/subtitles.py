"""Segments as SubRip and WebVTT."""

import html
import re
import textwrap
from collections.abc import Iterable, Iterator

from engine import Segment

VTT_HEADER = "WEBVTT\n\n"
_COLUMNS = 42


def srt(segments: Iterable[Segment], first_number: int = 1) -> str:
    # SubRip has no escapes. An invisible word joiner keeps players from reading a tag, a style or a time line.
    cues = (f"{times}\n" + re.sub(r"[<{\\]|--(?=>)", "\\g<0>\u2060", text) for times, text in _cues(segments, ","))
    return "".join(f"{number}\n{cue}\n\n" for number, cue in enumerate(cues, first_number))


def vtt(segments: Iterable[Segment]) -> str:
    cues = (f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in _cues(segments, "."))
    return VTT_HEADER + "".join(cues)


def _cues(segments: Iterable[Segment], point: str) -> Iterator[tuple[str, str]]:
    for segment in segments:
        if words := re.sub(r"[\s\x00-\x1f]+", " ", segment.text).strip():  # An empty line would end the cue.
            lines = textwrap.fill(words, _COLUMNS, break_long_words=False, break_on_hyphens=False)
            yield f"{_clock(segment.start, point)} --> {_clock(segment.end, point)}", lines


def _clock(seconds: float, point: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02d}:{whole // 60 % 60:02d}:{whole % 60:02d}{point}{milliseconds:03d}"
