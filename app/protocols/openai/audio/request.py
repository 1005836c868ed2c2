"""The form of a transcription or a translation."""

from typing import Literal

from fastapi import UploadFile
from pydantic import Field, field_validator
from starlette.datastructures import FormData

from app.protocols.common.errors import validated
from app.protocols.common.wire import Body, CacheSalt, Integer, Number, parse_json, unsupported
from engine import InvalidRequest, Speech, VoiceDetection

_NO_TIMES = "the model gives no word times. verbose_json, srt and vtt have the start and end of each phrase"
_NO_SPEAKERS = "the model does not tell speakers apart"
_HINTS = ("initial_prompt", "keywords", "hotwords")
_OFF = {"false", "False", "0"}
_TRANSLATING = "the route and to_language decide whether speech is translated"
_TIMED = ("verbose_json", "srt", "vtt")
_LONGEST_CUE, _LONGEST_UNTIMED = 7, 20  # Seconds.


class ServerVad(Body):
    type: Literal["server_vad"] = "server_vad"
    threshold: Number = Field(0.5, ge=0, le=1)
    prefix_padding_ms: Integer = Field(300, ge=0, le=10_000)
    silence_duration_ms: Integer = Field(500, ge=0, le=10_000)

    def detection(self, longest: float) -> VoiceDetection:
        return VoiceDetection(self.threshold, self.prefix_padding_ms / 1000, self.silence_duration_ms / 1000, longest)


class SpeechForm(Body):
    file: UploadFile
    model: str = Field("", description="One that /v1/models lists. Any other means the main model.")
    language: str = Field("", description="The spoken language, as an ISO 639-1 code or an English name.")
    to_language: str = Field("", description="Translate into this. /translations defaults to English.")
    prompt: str = ""
    response_format: str = Field("json", description="json, text, verbose_json, srt or vtt.")
    temperature: float = Field(0, ge=0, le=2)
    seed: Integer | None = None
    cache_salt: CacheSalt = ""
    stream: bool = False
    progress: bool = Field(False, description="Answer with transcript.progress events, and then one transcript.file.")

    @field_validator("file", mode="before")
    @classmethod
    def _uploaded(cls, value: object) -> object:
        if isinstance(value, str):
            raise ValueError("it is text, not an upload. Send the file itself, as in curl -F file=@speech.wav")
        return value

    def speech(self, to_language: str, sent: FormData) -> Speech:
        lists, timed = _listed_fields(sent), self.response_format in _TIMED
        _check(self, to_language, lists)
        pauses = _chunking(sent, timed)
        hints = [self.prompt, *(hint for name in _HINTS for hint in lists.get(name, ()))]
        return Speech(
            language=self.language or lists.get("languages", [""])[0],
            to_language=to_language,
            prompt=", ".join(filter(None, hints)),
            temperature=self.temperature,
            seed=self.seed,
            logprobs="include" in lists or self.response_format == "verbose_json",
            pauses=pauses.detection(_LONGEST_CUE if timed else _LONGEST_UNTIMED) if pauses else None,
            stream=self.stream,
            cache_salt=self.cache_salt,
        )


def _chunking(form: FormData, timed: bool) -> ServerVad | None:
    """It comes as a word, as JSON, or as fields such as `chunking_strategy[type]`."""
    name = "chunking_strategy"
    fields = {key[len(name) + 1 : -1]: value for key, value in form.items() if key.startswith(f"{name}[")}
    whole = str(form.get(name) or "auto").strip()
    if whole == "auto" and not fields and not timed:
        return None
    given: dict[str, object] = {}
    if whole.startswith("{"):
        try:
            given = parse_json(whole)
        except ValueError as error:
            raise InvalidRequest(f"{name} is {error}.", name) from None
    elif whole != "auto":
        given = {"type": whole}
    return validated(ServerVad, given | fields, name)


def _listed_fields(form: FormData) -> dict[str, list[str]]:
    """Clients spell a list `name[]` or `name`, and an object `name[key]`."""
    lists: dict[str, list[str]] = {}
    for name, value in form.multi_items():
        if isinstance(value, str) and value:
            lists.setdefault(name.partition("[")[0], []).append(value)
    return lists


def _check(form: SpeechForm, to_language: str, lists: dict[str, list[str]]) -> None:
    if form.response_format == "diarized_json":
        raise InvalidRequest(f"response_format diarized_json is not supported: {_NO_SPEAKERS}.", "response_format")
    if form.response_format not in ("json", "text", *_TIMED):
        raise InvalidRequest("response_format must be json, text, verbose_json, srt or vtt.", "response_format")
    if form.stream and form.response_format in _TIMED:
        message = f"{form.response_format} cannot be streamed. Use json, or progress in place of stream."
        raise InvalidRequest(message, "response_format")
    if form.stream and form.progress:
        raise InvalidRequest("stream and progress are two forms of the reply. Send one of them.", "progress")
    for name, allowed, reason in (
        ("timestamp_granularities", {"segment"}, _NO_TIMES),
        ("include", {"logprobs"}, "only logprobs can be included"),
        ("word_timestamps", _OFF, _NO_TIMES),
        ("diarize", _OFF, _NO_SPEAKERS),
        ("task", {"translate" if to_language else "transcribe"}, _TRANSLATING),
        ("translate", {"true", "True", "1"} if to_language else _OFF, _TRANSLATING),
        ("known_speaker_names", set(), _NO_SPEAKERS),
        ("known_speaker_references", set(), _NO_SPEAKERS),
    ):
        if set(lists.get(name, ())) - allowed:
            raise unsupported(name, reason)
    if "include" in lists and form.response_format != "json":
        raise InvalidRequest("include[]=logprobs needs response_format json.", "include")
    if len(set(lists.get("languages", ())) | {form.language} - {""}) > 1:
        raise unsupported("languages", "the model takes one language. Name one, or none to let it decide")
