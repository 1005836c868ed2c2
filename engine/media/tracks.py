"""Which of a file's sound tracks to hear."""

from av.audio.stream import AudioStream
from av.container import InputContainer
from av.stream import Disposition

from engine.errors import InvalidRequest
from engine.media import limits
from engine.media.languages import Language, tagged_language


def ranked_tracks(container: InputContainer, language: Language | None) -> list[int]:
    """The indexes of the streams that may be heard, best first: those in `language`, and then the default one."""
    streams = list(container.streams.audio)
    if not streams:
        raise InvalidRequest("the file has no audio stream. Send a recording with sound.")
    if len(streams) > limits.SOUND_TRACKS:
        raise InvalidRequest(f"it has {len(streams)} sound tracks; the limit is {limits.SOUND_TRACKS}. Keep one.")
    streams.sort(key=lambda stream: not stream.disposition & Disposition.default)
    if language:
        streams = _in_language(streams, language.name)
    # iPhones add a spatial track that FFmpeg cannot decode.
    if not (indexes := [stream.index for stream in streams if stream.codec_context is not None]):
        raise InvalidRequest("the audio's codec is not supported. Convert it to WAV, FLAC, MP3, AAC or Opus.")
    return indexes


def _in_language(streams: list[AudioStream], wanted: str) -> list[AudioStream]:
    tags = [tagged_language(stream.language) for stream in streams]
    if len(set(tags)) == 1:  # Recorders tag every track as English, whatever is spoken.
        return streams
    matching = [stream for stream, tag in zip(streams, tags, strict=True) if tag == wanted]
    untagged = [stream for stream, tag in zip(streams, tags, strict=True) if tag is None]
    if not matching and not untagged:
        names = ", ".join(sorted(set(map(str, tags))))
        raise InvalidRequest(f"it has no sound track in {wanted}. Set language to one of {names}, or leave it out.")
    return matching + untagged
