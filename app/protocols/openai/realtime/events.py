"""The client's events, and the queue of the server's."""

import asyncio
import json
import logging
import uuid
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, TypeAdapter, field_serializer, model_validator

from app.protocols.common.errors import OpenAIError, explain, validated
from app.protocols.common.foreign_fields import IN_A_MESSAGE, IN_A_REQUEST, LIMITS, inherited
from app.protocols.common.media_fields import MediaFields
from app.protocols.common.memory import check_settings
from app.protocols.common.options import Reasoning, SamplingFields, ThinkingOptions
from app.protocols.common.tools import FunctionTool, ToolOptions
from app.protocols.common.wire import Body, CacheSalt, Integer, Items, Number, unsupported
from app.protocols.openai.audio.request import ServerVad
from app.protocols.openai.messages import ContentPart
from app.settings import as_variables
from engine import Chat, EngineError, Message, PcmStream, Request, Speech

logger = logging.getLogger(__name__)

Json = dict[str, Any]
Id = Annotated[str, Field(min_length=1, max_length=128)]

_BETA_FIELDS = {
    "modalities": "output_modalities",
    "input_audio_format": "audio.input.format",
    "input_audio_transcription": "audio.input.transcription",
    "turn_detection": "audio.input.turn_detection",
    "max_response_output_tokens": "max_output_tokens",
}
_ANY: TypeAdapter[Any] = TypeAdapter(Any)
_SILENCE_MS = {"low": 1500, "medium": 800, "auto": 800, "high": 400}


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


def merged(old: object, new: object) -> object:
    """An update changes only the fields that it names."""
    if isinstance(old, dict) and isinstance(new, dict) and new.get("type") in (None, old.get("type")):
        return old | {name: merged(old.get(name), value) for name, value in new.items()}
    return new


def error_fields(error: Exception) -> Json:
    if not isinstance(error, EngineError):
        logger.error("A realtime session met an internal error", exc_info=error)
    status, message, param = explain(error)
    detail = OpenAIError.of(status, as_variables(message), param, error).error
    return detail.model_dump() | {"type": "invalid_request_error" if status < 500 else "server_error"}


def event_json(type: str, /, **fields: object) -> str:
    return json.dumps({"type": type, "event_id": new_id("event"), **fields})


class EventQueue:
    """Events for the client. Sending never waits, so a session's state and its events change in one step."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[str] = asyncio.Queue()
        self.size = 0

    def send(self, type: str, /, **fields: object) -> None:
        text = event_json(type, **fields)
        self.size += len(text)
        self._queue.put_nowait(text)

    async def next(self) -> str:
        text = await self._queue.get()
        self.size -= len(text)
        return text


class AudioFormat(Body):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Integer | None = None

    @model_validator(mode="after")
    def _at_its_rate(self) -> Self:
        rate = 24000 if self.type == "audio/pcm" else 8000
        if self.rate not in (None, rate):
            raise ValueError(f"the rate of {self.type} is {rate}. Resample the audio")
        self.rate = rate
        return self

    def stream(self) -> PcmStream:
        if self.type == "audio/pcm":
            return PcmStream("PCM_16", 24000)
        return PcmStream("ULAW" if self.type == "audio/pcmu" else "ALAW", 8000)


class TurnDetection(ServerVad):
    refused = {"idle_timeout_ms": "send response.create from a timer of your own"}

    create_response: bool = True
    interrupt_response: bool = True

    @model_validator(mode="before")
    @classmethod
    def _as_server_vad(cls, data: object) -> object:
        """Stock clients ask for semantic_vad by default. session.updated shows them what they got."""
        if isinstance(data, dict) and data.get("type") == "semantic_vad":
            return data | {
                "type": "server_vad",
                "silence_duration_ms": _SILENCE_MS.get(str(data.get("eagerness")), 800),
            }
        return data


class InputTranscription(Body):
    model: str | None = None
    language: str = ""
    languages: Annotated[list[str], Field(max_length=1)] = []
    prompt: str = ""
    keywords: Items[str] = []

    def speech(self, logprobs: bool, cache_salt: str) -> Speech:
        language = self.language or "".join(self.languages)
        prompt = ", ".join(filter(None, [self.prompt, *self.keywords]))
        return Speech(language, prompt=prompt, logprobs=logprobs, stream=True, cache_salt=cache_salt)


class AudioInput(Body):
    format: AudioFormat = Field(default_factory=lambda: AudioFormat.model_validate({}))
    transcription: InputTranscription | None = None
    turn_detection: TurnDetection | None = None

    @field_serializer("transcription")
    def _as_sent(self, value: InputTranscription | None) -> Json | None:
        """pipecat fails on a field that it does not know."""
        return value.model_dump(exclude_unset=True) if value else None


class Audio(Body):
    input: AudioInput = Field(default_factory=AudioInput)


def _as_text(_: list[str]) -> list[str]:
    """The model has no voice, and stock clients ask for one by default. session.updated shows them what they got."""
    return ["text"]


class OnlyFunction(FunctionTool):
    type: Literal["function"] = "function"


class ReplyOptions(SamplingFields, MediaFields, ToolOptions):
    """A session has them, and a response may have its own."""

    foreign = {**IN_A_REQUEST, **dict.fromkeys(LIMITS, "use max_output_tokens")}
    refused = {
        **dict.fromkeys(("reasoning_effort", "thinking", "chat_template_kwargs"), "use reasoning.effort"),
        "mm_processor_kwargs": "use visual_token_budget, video_fps, video_max_frames or use_audio_in_video",
        "prompt": "the server stores no prompts, so use instructions",
    }

    instructions: str = ""
    tools: Items[OnlyFunction] = []  # type: ignore[assignment]
    output_modalities: Annotated[Items[Literal["text", "audio"]], AfterValidator(_as_text)] = ["text"]
    max_output_tokens: Annotated[Integer, Field(ge=1)] | Literal["inf"] = "inf"
    reasoning: Reasoning | None = None
    cache_salt: CacheSalt = ""

    @model_validator(mode="before")
    @classmethod
    def _not_beta(cls, data: object) -> object:
        for name, instead in _BETA_FIELDS.items():
            if isinstance(data, dict) and name in data:
                raise unsupported(name, f"it belongs to the protocol's beta. Use {instead}")
        return data

    @model_validator(mode="before")
    @classmethod
    def _one_budget(cls, data: object) -> object:
        """Kept in one spelling, so that a later value always replaces an earlier one."""
        for name in ("max_thinking_tokens", "thinking_token_budget"):
            if isinstance(data, dict) and data.get(name) is not None:
                data = data | {"reasoning": merged(data.get("reasoning"), {"max_tokens": data[name]})}
        return data

    @field_serializer("tools", "tool_choice")
    def _as_sent(self, value: object) -> Any:
        return _ANY.dump_python(value, exclude_unset=True)

    def request(self, messages: list[Message], id: str) -> Request:
        system = [Message("system", self.instructions)] if self.instructions else []
        thinking = ThinkingOptions.model_validate({"reasoning": self.reasoning})
        chat = self.with_tools(thinking.with_thinking(Chat([*system, *messages])))
        if self.reasoning and self.reasoning.effort:
            chat = replace(chat, thinking=False if self.reasoning.effort in ("none", "minimal") else "auto")
        limit = None if self.max_output_tokens == "inf" else self.max_output_tokens
        return Request(chat, self.sampling(limit, None), media=self.media(), id=id, cache_salt=self.cache_salt)


class Retention(Body):
    refused = {"token_limits": "the limit is max_context in engine_config.json"}

    type: Literal["retention_ratio"]
    retention_ratio: Number = Field(ge=0, le=1)


class SessionOptions(ReplyOptions):
    type: Literal["realtime", "transcription"] = "realtime"
    model: str | None = None
    audio: Audio = Field(default_factory=Audio)
    include: Items[Literal["item.input_audio_transcription.logprobs"]] = []
    truncation: Literal["auto", "disabled"] | Retention = "auto"

    def changed(self, changes: Json) -> Json:
        """The fields of the updated session, or of a response."""
        old = inherited(self.model_dump(include=self.model_fields_set), changes)
        if "tool_choice" in changes:  # Its fields mean nothing apart.
            old.pop("tool_choice", None)
        return old | {name: merged(old.get(name), value) for name, value in changes.items()}

    def for_response(self, own: Json) -> "ResponseOptions":
        fields = self.changed({name: value for name, value in own.items() if value is not None})
        check_settings(fields | {"input": None})
        return validated(ResponseOptions, fields, "response")


class Content(ContentPart):
    type: Literal[  # type: ignore[assignment]
        "input_text", "input_audio", "input_image", "input_video", "input_file", "output_text", "output_audio"
    ]
    audio: str | None = None
    transcript: str | None = None


class NewItem(Body):
    foreign = IN_A_MESSAGE

    type: Literal["message", "function_call", "function_call_output", "item_reference"]
    id: Id | None = None
    role: Literal["user", "assistant", "system"] | None = None
    content: Items[Content] = []
    call_id: Id | None = None
    name: str | None = None
    arguments: str = "{}"
    output: str | None = None


class ResponseOptions(ReplyOptions):
    conversation: Literal["auto", "none"] = "auto"
    input: Items[NewItem] | None = None
    metadata: dict[str, str] | None = None


class ClientEvent(Body):
    """The fields of all types of event. Those that are merged with the session's own are checked after that."""

    type: str
    event_id: Annotated[str, Field(max_length=512)] | None = None
    session: Json | None = None
    audio: str | None = None
    item: NewItem | None = None
    item_id: Id | None = None
    previous_item_id: Id | None = None
    response: Json = {}
    response_id: Id | None = None
