"""The pieces of a message that several protocols share: attachments, past tool calls and an image's detail."""

from dataclasses import replace
from typing import Literal

from pydantic import Field

from app.protocols.common.wire import Arguments, Body, Items, first, required
from engine import Document, Media, Modality, Part, Role, ToolCall

Detail = Literal["auto", "low", "high", "original"]
DETAIL_TOKENS: dict[Detail, int | None] = {"auto": None, "low": 70, "high": 560, "original": 1120}


def as_data_uri(data: str) -> str:
    """Without the prefix, the base64 of a short text file could be taken for a path."""
    return data if data.startswith("data:") else f"data:application/octet-stream;base64,{data}"


def with_detail(document: Document, detail: Detail | None, tokens: int | None = None) -> Document:
    tokens = first(tokens, DETAIL_TOKENS[detail or "auto"])
    return replace(document, image_tokens=tokens, pictures=detail in ("high", "original"))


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

    images: Items[str] = Field([], description="Base64 or URLs. Also a video or a recording.")
    videos: Items[str] = []
    audios: Items[str] = []

    def attached(self, prefix: str = "") -> tuple[Media, ...]:
        given: dict[Modality, list[str]] = {"image": self.images, "video": self.videos, "audio": self.audios}
        return tuple(
            Media(kind, data, f"{prefix}{kind}s[{index}]", may_be_audio=kind == "image")
            for kind, sources in given.items()
            for index, data in enumerate(sources)
        )

    def around(self, content: str | tuple[Part, ...], prefix: str = "") -> str | tuple[Part, ...]:
        """Images and videos go before the text and audio after it, as the model was trained."""
        if not (media := self.attached(prefix)):
            return content
        seen, heard = [item for item in media if item.kind != "audio"], [item for item in media if item.kind == "audio"]
        return (*seen, *filter(None, [content] if isinstance(content, str) else content), *heard)
