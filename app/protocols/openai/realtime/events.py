"""The client's events, and the queue of the server's."""

import asyncio
import json
import logging
import uuid
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from app.protocols.common.errors import OpenAIError, explain
from app.protocols.common.foreign_fields import IN_A_MESSAGE, IN_A_REQUEST, LIMITS
from app.protocols.common.media_fields import MediaFields
from app.protocols.common.options import SamplingFields
from app.protocols.common.wire import ADAPTERS, Body, Integer, Items, JsonObject, Number, unsupported
from app.protocols.openai.audio.request import ServerVad
from app.protocols.openai.messages import ContentPart
from app.settings import as_variables
from engine import Chat, EngineError, Message, PcmStream, Request, Speech, Tool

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
_SILENCE_MS = {"low": 1500, "medium": 800, "auto": 800, "high": 400}


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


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

    def speech(self, logprobs: bool) -> Speech:
        language = self.language or "".join(self.languages)
        prompt = ", ".join(filter(None, [self.prompt, *self.keywords]))
        return Speech(language, prompt=prompt, logprobs=logprobs, stream=True)


class AudioInput(Body):
    format: AudioFormat = Field(default_factory=lambda: AudioFormat.model_validate({}))
    transcription: InputTranscription | None = None
    turn_detection: TurnDetection | None = None


class Audio(Body):
    input: AudioInput = Field(default_factory=AudioInput)


class Reasoning(Body):
    effort: str | None = None


def _only_text(modalities: list[str]) -> list[str]:
    if modalities != ["text"]:
        raise ValueError('this server answers in text and has no voice. Use ["text"]')
    return modalities


class Function(Body):
    type: Literal["function"] = "function"
    name: str


class FunctionTool(Function):
    refused = dict.fromkeys(("input_schema", "inputSchema"), "put the schema in parameters")

    description: str = ""
    parameters: JsonObject = {}
    strict: bool = False


class ReplyOptions(SamplingFields, MediaFields):
    """A session has them, and a response may have its own."""

    foreign = {**IN_A_REQUEST, **dict.fromkeys(LIMITS, "use max_output_tokens")}
    refused = {
        **ADAPTERS,
        **dict.fromkeys(("reasoning_effort", "thinking", "chat_template_kwargs"), "use reasoning.effort"),
        "prompt": "the server stores no prompts, so use instructions",
    }

    instructions: str = ""
    tools: Items[FunctionTool] = []
    tool_choice: Literal["auto", "none", "required"] | Function = "auto"
    parallel_tool_calls: bool = True
    output_modalities: Annotated[Items[str], AfterValidator(_only_text)] = ["text"]
    max_output_tokens: Annotated[Integer, Field(ge=1)] | Literal["inf"] = "inf"
    reasoning: Reasoning | None = None
    temperature: Number | None = Field(None, ge=0, le=2)

    @model_validator(mode="before")
    @classmethod
    def _not_beta(cls, data: object) -> object:
        for name, instead in _BETA_FIELDS.items():
            if isinstance(data, dict) and name in data:
                raise unsupported(name, f"it belongs to the protocol's beta. Use {instead}")
        return data

    def request(self, messages: list[Message], id: str) -> Request:
        system = [Message("system", self.instructions)] if self.instructions else []
        tools = tuple(Tool(tool.name, tool.description, tool.parameters, tool.strict) for tool in self.tools)
        chat = Chat([*system, *messages], tools, parallel_tool_calls=self.parallel_tool_calls)
        if isinstance(self.tool_choice, str):
            chat = replace(chat, tool_choice=self.tool_choice)
        else:
            chat = replace(chat, tool_choice="required", required_tool=self.tool_choice.name)
        if self.reasoning and self.reasoning.effort:
            chat = replace(chat, thinking=False if self.reasoning.effort in ("none", "minimal") else "auto")
        limit = None if self.max_output_tokens == "inf" else self.max_output_tokens
        return Request(chat, self.sampling(limit, None), media=self.media(), id=id)


class Retention(Body):
    refused = {"token_limits": "the limit is max_context in engine_config.json"}

    type: Literal["retention_ratio"]
    retention_ratio: Number = Field(ge=0, le=1)


class SessionOptions(ReplyOptions):
    type: Literal["realtime", "transcription"] = "realtime"
    audio: Audio = Field(default_factory=Audio)
    include: Items[Literal["item.input_audio_transcription.logprobs"]] = []
    truncation: Literal["auto", "disabled"] | Retention = "auto"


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
