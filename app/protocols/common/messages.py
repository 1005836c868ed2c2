"""The pieces of a message that several protocols share: attachments, past tool calls and an image's detail."""

import base64
from dataclasses import replace
from typing import Literal

from pydantic import Field

from app.protocols.common.wire import Arguments, Body, Items, first, required
from engine import Document, Media, Modality, Part, Role, ToolCall

Detail = Literal["auto", "low", "high", "original"]
DETAIL_TOKENS: dict[Detail, int | None] = {"auto": None, "low": 70, "high": 560, "original": 1120}
UNLABELED = "data:application/octet-stream"


def as_data_uri(data: str) -> str:
    """Without the prefix, the base64 of a short text file could be taken for a path."""
    return data if data.startswith("data:") else f"{UNLABELED};base64,{data}"


def with_detail(part: Media | Document, detail: Detail | None, tokens: int | None = None) -> Media | Document:
    part = replace(part, image_tokens=first(tokens, DETAIL_TOKENS[detail or "auto"]))
    return replace(part, pictures=detail in ("high", "original")) if isinstance(part, Document) else part


def translate_role(role: Role | Literal["developer"]) -> Role:
    return "system" if role == "developer" else role


class PastFunction(Body):
    name: str
    arguments: Arguments = Field(default_factory=dict)


class PastCustom(Body):
    name: str
    input: str


class PastToolCall(Body):
    id: str = ""
    type: Literal["function", "custom"] = "function"
    function: PastFunction | None = None
    custom: PastCustom | None = None

    def translate(self, where: str) -> ToolCall:
        if self.custom:
            return ToolCall(self.custom.name, {"input": self.custom.input}, self.id)
        function = required(self.function, f"{where}.{self.type}")
        return ToolCall.parse(function.name, function.arguments, self.id)


def translate_calls(calls: list[PastToolCall], where: str) -> tuple[ToolCall, ...]:
    return tuple(call.translate(f"{where}.tool_calls[{index}]") for index, call in enumerate(calls))


class Attachments(Body):
    """Media beside a text, as Ollama takes them."""

    images: Items[str] = Field([], description="Base64 or URLs. Also a video, a WAV in base64 or a data:audio/ URI.")
    videos: Items[str] = []
    audios: Items[str] = []

    def attached(self, prefix: str = "") -> tuple[Media, ...]:
        given: dict[Modality, list[str]] = {"image": self.images, "video": self.videos, "audio": self.audios}
        return tuple(
            Media("audio" if kind == "image" and _is_audio(data) else kind, data, f"{prefix}{kind}s[{index}]")
            for kind, sources in given.items()
            for index, data in enumerate(sources)
        )

    def around(self, content: str | tuple[Part, ...], prefix: str = "") -> str | tuple[Part, ...]:
        """Images and videos go before the text and audio after it, as the model was trained."""
        if not (media := self.attached(prefix)):
            return content
        seen, heard = [item for item in media if item.kind != "audio"], [item for item in media if item.kind == "audio"]
        return (*seen, *filter(None, [content] if isinstance(content, str) else content), *heard)


def _is_audio(data: str) -> bool:
    """Ollama has no field for audio: its clients put a WAV file among the images."""
    if data.startswith("data:audio/"):
        return True
    try:
        head = base64.b64decode(data[:16])
    except ValueError:
        return False
    return head.startswith(b"RIFF") and head.endswith(b"WAVE")
