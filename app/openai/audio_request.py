"""The form of a transcription or a translation."""

from fastapi import UploadFile
from pydantic import Field, field_validator
from starlette.datastructures import FormData

from app.wire import Body, Integer, unsupported
from engine import InvalidRequest, Speech

_NO_TIMES = "the model gives no word times. verbose_json has the start and end of each clip of up to 30 s"
_NO_SPEAKERS = "the model does not tell speakers apart"
_REFUSED_FORMATS = {"srt": _NO_TIMES, "vtt": _NO_TIMES, "diarized_json": _NO_SPEAKERS}


class SpeechForm(Body):
    file: UploadFile
    model: str = Field("", description="Any name is served.")
    language: str = Field("", description="The spoken language, as an ISO 639-1 code or an English name.")
    to_language: str = Field("", description="Translate into this. /translations defaults to English.")
    prompt: str = ""
    response_format: str = Field("json", description="json, text or verbose_json.")
    temperature: float = Field(0, ge=0, le=2)
    seed: Integer | None = None
    stream: bool = False

    @field_validator("file", mode="before")
    @classmethod
    def _uploaded(cls, value: object) -> object:
        if isinstance(value, str):
            raise ValueError("it is text, not an upload. Send the file itself, as in curl -F file=@speech.wav")
        return value

    def speech(self, to_language: str, lists: dict[str, list[str]]) -> Speech:
        _check(self, lists)
        return Speech(
            language=self.language or lists.get("languages", [""])[0],
            to_language=to_language,
            prompt=", ".join(filter(None, [self.prompt, *lists.get("keywords", ())])),
            temperature=self.temperature,
            seed=self.seed,
            logprobs="include" in lists or self.response_format == "verbose_json",
        )


def listed_fields(form: FormData) -> dict[str, list[str]]:
    """Clients spell a list `name[]` or `name`, and an object `name[key]`."""
    lists: dict[str, list[str]] = {}
    for name, value in form.multi_items():
        if isinstance(value, str) and value:
            lists.setdefault(name.partition("[")[0], []).append(value)
    return lists


def _check(form: SpeechForm, lists: dict[str, list[str]]) -> None:
    if reason := _REFUSED_FORMATS.get(form.response_format):
        raise InvalidRequest(f"response_format {form.response_format} is not supported: {reason}.", "response_format")
    if form.response_format not in ("json", "text", "verbose_json"):
        raise InvalidRequest("response_format must be json, text or verbose_json.", "response_format")
    if form.stream and form.response_format == "verbose_json":
        raise InvalidRequest("verbose_json cannot be streamed. Use json, or leave stream out.", "response_format")
    for name, allowed, reason in (
        ("timestamp_granularities", {"segment"}, _NO_TIMES),
        ("include", {"logprobs"}, "only logprobs can be included"),
        ("chunking_strategy", {"auto"}, "only auto is offered, which splits at quiet points"),
        ("known_speaker_names", set(), _NO_SPEAKERS),
        ("known_speaker_references", set(), _NO_SPEAKERS),
    ):
        if set(lists.get(name, ())) - allowed:
            raise unsupported(name, reason)
    if "include" in lists and form.response_format != "json":
        raise InvalidRequest("include[]=logprobs needs response_format json.", "include")
    if len(set(lists.get("languages", ())) | {form.language} - {""}) > 1:
        raise unsupported("languages", "the model takes one language. Name one, or none to let it decide")
