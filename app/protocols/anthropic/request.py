"""The body of a Messages API request."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from pydantic import ConfigDict, Field
from pydantic.config import JsonDict

from app.protocols.anthropic.tools import ToolChange, ToolDefinition, ToolUseChoice, catalog_of
from app.protocols.common.foreign_fields import IN_A_MESSAGE, IN_A_PROMPT, IN_A_REQUEST
from app.protocols.common.media_fields import MediaFields
from app.protocols.common.messages import Attachments, Detail, as_data_uri, with_detail
from app.protocols.common.options import ThinkingOptions
from app.protocols.common.tool_catalog import ToolCatalog
from app.protocols.common.wire import (
    Body,
    CacheSalt,
    Integer,
    Items,
    JsonObject,
    ModelName,
    Number,
    prefilled,
    required,
    stop_strings,
    unsupported,
)
from engine import Chat, Document, Guide, Media, Message, Part, Request, Sampling, ToolCall


class Source(Body):
    type: Literal["base64", "url", "text", "content"]
    data: str | None = None
    content: "str | Items[PlainBlock]" = ""
    url: str | None = None


class Citations(Body):
    refused = {"enabled": "the model cannot cite documents"}


class Transformations(Body):
    oversized_image: Literal["downsize"] = Field("downsize", description="An image is always scaled to its budget.")


class _Block(Body):
    text: str | None = None
    source: Source | None = None
    title: str = ""
    context: str = ""
    detail: Detail | None = Field(None, description="Our addition: `high` adds a picture of each page of a PDF.")
    citations: Citations | Items[JsonObject] | None = None
    transformations: Transformations | None = None


class PlainBlock(_Block):
    """Text, media, a document or a tool that a search found. `audio` and `video` are ours, shaped like `image`."""

    type: Literal["text", "image", "audio", "video", "document", "tool_reference"]
    tool_name: str | None = None


class ContentBlock(_Block):
    type: Literal[
        "text",
        "image",
        "audio",
        "video",
        "document",
        "thinking",
        "tool_use",
        "tool_result",
        "tool_addition",
        "tool_removal",
    ]
    thinking: str = ""
    id: str = ""
    name: str | None = None
    input: JsonObject = Field(default_factory=dict)
    tool_use_id: str | None = None
    content: str | Items[PlainBlock] = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = Field("completed", description="`failed` is the same as is_error.")
    tool: ToolChange | None = Field(None, description="The one that is added or removed.")

    def result(self, where: str, catalog: ToolCatalog) -> Message:
        for block in () if isinstance(self.content, str) else self.content:
            catalog.load(block.tool_name)
        result = Message("tool", _parts(self.content, f"{where}.content"), tool_call_id=self.tool_use_id)
        if self.is_error or self.status == "failed":
            return replace(result, content=("Error: ", *result.parts))
        return result


def _block_parts(block: PlainBlock | ContentBlock, where: str) -> list[Part]:
    if block.type == "text":
        return [required(block.text, f"{where}.text")]
    if block.type == "tool_reference":
        return [f"The tool {required(block.tool_name, f'{where}.tool_name')} can now be called.\n"]
    source = required(block.source, f"{where}.source")
    preface = "".join(f"{text}\n\n" for text in (block.title, block.context) if text)
    if block.type == "document" and source.type == "content":
        return [preface, *Message("user", _parts(source.content, f"{where}.source.content")).parts]
    key = "url" if source.type == "url" else "data"
    data: str = required(getattr(source, key), f"{where}.source.{key}")
    if block.type in ("image", "audio", "video"):
        return [Media(block.type, data, where)]
    if source.type == "text":
        return [preface + data]
    document = Document(data if source.type == "url" else as_data_uri(data), block.title, where)
    return [block.context, with_detail(document, block.detail)]


def _parts(content: str | list[PlainBlock], where: str) -> str | tuple[Part, ...]:
    if isinstance(content, str):
        return content
    return tuple(part for index, block in enumerate(content) for part in _block_parts(block, f"{where}[{index}]"))


class Turn(Attachments):
    foreign = IN_A_MESSAGE

    role: Literal["user", "assistant", "system"]
    content: str | Items[ContentBlock] | None = Field(None, description="Required, except in a system turn.")
    name: str | None = Field(None, description="Our addition: who speaks.")
    clear_at: Literal["next_user_message", "never"] = Field("never", description="When a system turn's text expires.")

    def translate(self, where: str, catalog: ToolCatalog) -> Iterator[Message]:
        """Tool results are blocks of a user's turn here, and messages of their own to the model."""
        if isinstance(self.content, str):
            yield Message(self.role, self.around(self.content, f"{where}."), name=self.name)
            return
        blocks = (self.content or []) if self.role == "system" else required(self.content, f"{where}.content")
        parts, thoughts, calls, results = [], [], [], []
        for index, block in enumerate(blocks):
            place = f"{where}.content[{index}]"
            if block.type in ("thinking", "tool_use") and self.role != "assistant":
                raise unsupported(place, f"only an assistant's turn can hold a {block.type} block")
            if block.type == "thinking":
                thoughts.append(block.thinking)
            elif block.type == "tool_use":
                catalog.load(block.name)
                calls.append(ToolCall(required(block.name, f"{place}.name"), block.input, block.id))
            elif block.type == "tool_result":
                results.append(block.result(place, catalog))
            elif block.type in ("tool_addition", "tool_removal"):
                change = required(block.tool, f"{place}.tool")
                change.apply(catalog, block.type == "tool_addition", f"{place}.tool")
            else:
                parts += _block_parts(block, place)
        yield from results
        content = self.around(tuple(parts), f"{where}.")
        if content or thoughts or calls or not (results or self.role == "system"):
            yield Message(self.role, content, "\n".join(thoughts), tuple(calls), name=self.name)


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: JsonObject = Field(alias="schema")


class OutputConfig(Body):
    refused = {"task_budget": "use max_tokens"}

    format: OutputFormat | None = None


_BILLING = "x-anthropic-billing-header:"
_EXAMPLE: JsonDict = {"max_tokens": 256, "messages": [{"role": "user", "content": "Why is the sky blue?"}]}


class CountRequest(MediaFields, ThinkingOptions):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})
    foreign = IN_A_PROMPT
    refused = {
        "thread": "the server stores no conversations, so send the whole conversation",
        "compaction": "ask for a summary in a message",
        "container": "the server runs no code",
        "mcp_servers": "the server runs no tools itself",
    }

    model: ModelName = None
    messages: Items[Turn] = Field(min_length=1, description="A last turn by the assistant is continued.")
    system: str | Items[PlainBlock] = ""
    tools: Items[ToolDefinition] = []
    tool_choice: ToolUseChoice = ToolUseChoice.model_validate({})
    parallel_tool_calls: bool = Field(True, description="False is the same as tool_choice.disable_parallel_tool_use.")
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = Field(None, description="The same as output_config.format.")
    cache_salt: CacheSalt = ""

    def guide(self) -> Guide | None:
        output = (self.output_config and self.output_config.format) or self.output_format
        return Guide("json", output.schema_, "output_config.format.schema") if output else None

    def chat(self) -> Chat:
        system, catalog = self._system(), catalog_of(self.tools)
        messages = [Message("system", system)] if system else []
        last_user = max((index for index, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        for index, turn in enumerate(self.messages):
            expired = turn.clear_at == "next_user_message" and index < last_user
            translated = list(turn.translate(f"messages[{index}]", catalog))
            messages += [message for message in translated if not (expired and message.role == "system")]
        chat = self.with_thinking(Chat(messages, continue_final_message=bool(messages) and prefilled(messages)))
        parallel = self.parallel_tool_calls and not self.tool_choice.disable_parallel_tool_use
        return self.tool_choice.apply(catalog, replace(chat, parallel_tool_calls=parallel))

    def _system(self) -> str | tuple[Part, ...]:
        """Without Claude Code's billing line, which differs between requests and would defeat the prefix cache."""
        system = _parts(self.system, "system")
        first, *rest = [system] if isinstance(system, str) else system or [""]
        if not isinstance(first, str) or not first.startswith(_BILLING):
            return system
        text = first.partition("\n")[2]
        return text if isinstance(system, str) else tuple(filter(None, [text, *rest]))


class MessagesRequest(CountRequest):
    foreign = IN_A_REQUEST
    has_sampling = True

    max_tokens: Integer = Field(description="Thought included.")
    stream: bool = False
    temperature: Number | None = None
    top_p: Number | None = None
    top_k: Integer | None = None
    stop_sequences: Items[str] = []

    def translate(self, id: str) -> Request:
        sampling = Sampling(
            max_tokens=self.max_tokens,
            max_tokens_must_fit=False,  # The field is required, so clients send a large number.
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            stop=stop_strings(self.stop_sequences),
        )
        return Request(self.chat(), sampling, self.guide(), self.media(), id=id, cache_salt=self.cache_salt)
