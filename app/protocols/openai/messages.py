"""Chat messages, with every spelling of a media part that clients use."""

from typing import Literal

from pydantic import Field

from app.protocols.common.foreign_fields import IN_A_MESSAGE
from app.protocols.common.messages import (
    DETAIL_TOKENS,
    Attachments,
    Detail,
    PastToolCall,
    as_data_uri,
    translate_calls,
    translate_role,
    with_detail,
)
from app.protocols.common.wire import MODALITIES, Body, Integer, Items, first, required
from engine import Document, InvalidRequest, Media, Message, Part


class MediaSource(Body):
    url: str | None = Field(None, description="A data URI, bare base64, an http(s) URL or a path in GEMMA_MEDIA_DIR.")
    data: str | None = Field(None, description="Base64. The format is detected from the bytes.")
    detail: Detail | None = None


class File(Body):
    refused = {"file_id": "the server stores no files, so send the content as a data URI in file_data"}

    file_data: str | None = Field(None, description="A PDF, Word, text or media file, as a data URI or base64.")
    file_url: str | None = None
    filename: str = Field("", max_length=1024)
    detail: Detail | None = Field(None, description="`high` and `original` add a picture of each page of a PDF.")


class ContentPart(File):
    """Text, or a media file under the key that `type` names. `url` also holds one of any type."""

    type: Literal[
        "text",
        "input_text",
        "output_text",
        "reasoning_text",
        "refusal",
        "image_url",
        "input_image",
        "image",
        "audio_url",
        "input_audio",
        "audio",
        "video_url",
        "input_video",
        "video",
        "file",
        "input_file",
    ]
    text: str | None = None
    refusal: str | None = None
    image_url: str | MediaSource | None = None
    image: str | MediaSource | None = None
    audio_url: str | MediaSource | None = None
    input_audio: str | MediaSource | None = None
    audio: str | MediaSource | None = None
    video_url: str | MediaSource | None = None
    input_video: str | MediaSource | None = None
    video: str | MediaSource | None = None
    url: str | None = None
    file: File | None = None
    visual_token_budget: Integer | None = Field(None, description="This image's tokens: 70, 140, 280, 560 or 1120.")

    def translate(self, where: str) -> Part:
        if self.type == "refusal":
            return required(self.refusal, f"{where}.refusal")
        if self.type.endswith("text"):
            return required(self.text, f"{where}.text")
        if self.type.endswith("file"):
            return self._file(where)
        kind = next(kind for kind in MODALITIES if kind in self.type)
        keys = (self.type, kind, f"{kind}_url", f"input_{kind}", "url", "image_url")
        source = required(first(*(getattr(self, key, None) for key in keys)), f"{where}.{self.type}")
        detail = self.detail
        if isinstance(source, MediaSource):
            detail = source.detail or detail
            source = source.url or source.data
            if not source:
                raise InvalidRequest(f"{where} is empty. Put the {kind} in its url or data.", where)
        tokens = first(self.visual_token_budget, DETAIL_TOKENS[detail or "auto"])
        return Media(kind, source, where, tokens if kind != "audio" else None)

    def _file(self, where: str) -> Document:
        file = self.file or self
        place = f"{where}.file" if self.file else where
        source, name = required(file.file_url or file.file_data, f"{place}.file_data"), file.filename
        if file.file_url:
            name = name or source.partition("?")[0].rpartition("/")[2][:1024]
        else:
            source = as_data_uri(source)
        return with_detail(Document(source, name, where), file.detail or self.detail, self.visual_token_budget)


Content = str | Items[ContentPart]


def translate_content(content: Content, where: str) -> str | tuple[Part, ...]:
    if isinstance(content, str):
        return content
    return tuple(part.translate(f"{where}[{index}]") for index, part in enumerate(content))


class ChatMessage(Attachments):
    foreign = IN_A_MESSAGE
    refused = {"function_call": "use tool_calls", "audio": "the model writes only text"}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    reasoning_content: str = ""
    reasoning: str = Field("", description="The same as reasoning_content.")
    thinking: str = Field("", description="The same as reasoning_content.")
    refusal: str | None = Field(None, description="It is used if `content` is empty.")
    tool_calls: Items[PastToolCall] = []
    tool_call_id: str | None = None
    name: str | None = Field(None, description="Who speaks, which the model is told. For a result: the tool.")

    def translate(self, where: str) -> Message:
        optional = self.role in ("assistant", "tool") or self.attached()
        content = (self.content or self.refusal or "") if optional else required(self.content, f"{where}.content")
        return Message(
            translate_role(self.role),
            self.around(translate_content(content, f"{where}.content"), f"{where}."),
            reasoning=self.reasoning_content or self.reasoning or self.thinking,
            tool_calls=translate_calls(self.tool_calls, where),
            tool_call_id=self.tool_call_id,
            name=self.name,
        )
