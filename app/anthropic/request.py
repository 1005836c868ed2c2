"""The body of a Messages API request."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from pydantic import ConfigDict, Field
from pydantic.config import JsonDict

from app.media_fields import MediaFields
from app.openai.messages import Detail, with_detail
from app.openai.options import THINKS
from app.wire import Body, Integer, Items, JsonObject, Number, prefilled, required, stop_strings, unsupported
from engine import Chat, Guide, Media, Message, Request, Sampling, Tool, ToolCall
from engine.request import Document, Part


class Source(Body):
    type: Literal["base64", "url", "text", "content"]
    data: str | None = None
    content: "str | Items[PlainBlock]" = ""
    url: str | None = None


class Citations(Body):
    refused = {"enabled": "the model cannot cite documents"}


class _Block(Body):
    text: str | None = None
    source: Source | None = None
    title: str = ""
    context: str = ""
    detail: Detail | None = Field(None, description="Our addition: `high` adds a picture of each page of a PDF.")
    citations: Citations | Items[JsonObject] | None = None


class PlainBlock(_Block):
    """Text or a medium. `audio` and `video` are our additions, shaped like `image`."""

    type: Literal["text", "image", "audio", "video", "document"]


class ContentBlock(_Block):
    type: Literal["text", "image", "audio", "video", "document", "thinking", "tool_use", "tool_result"]
    thinking: str = ""
    id: str = ""
    name: str | None = None
    input: JsonObject = Field(default_factory=dict)
    tool_use_id: str | None = None
    content: str | Items[PlainBlock] = ""
    is_error: bool = False

    def result(self, where: str) -> Message:
        result = Message("tool", _parts(self.content, f"{where}.content"), tool_call_id=self.tool_use_id)
        return replace(result, content=("Error: ", *result.parts)) if self.is_error else result


def _block_parts(block: PlainBlock | ContentBlock, where: str) -> list[Part]:
    if block.type == "text":
        return [required(block.text, f"{where}.text")]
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
    return [block.context, with_detail(Document(data, block.title, where), block.detail)]


def _parts(content: str | list[PlainBlock], where: str) -> str | tuple[Part, ...]:
    if isinstance(content, str):
        return content
    return tuple(part for index, block in enumerate(content) for part in _block_parts(block, f"{where}[{index}]"))


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Items[ContentBlock]

    def translate(self, where: str) -> Iterator[Message]:
        """Tool results are blocks of a user's turn here, and messages of their own to the model."""
        if isinstance(self.content, str):
            yield Message(self.role, self.content)
            return
        parts, thoughts, calls, results = [], [], [], []
        for index, block in enumerate(self.content):
            place = f"{where}.content[{index}]"
            if block.type in ("thinking", "tool_use") and self.role != "assistant":
                raise unsupported(place, f"only an assistant's turn can hold a {block.type} block")
            if block.type == "thinking":
                thoughts.append(block.thinking)
            elif block.type == "tool_use":
                calls.append(ToolCall(required(block.name, f"{place}.name"), block.input, block.id))
            elif block.type == "tool_result":
                results.append(block.result(place))
            else:
                parts += _block_parts(block, place)
        yield from results
        if parts or thoughts or calls or not results:
            yield Message(self.role, tuple(parts), "\n".join(thoughts), tuple(calls))


class ToolDefinition(Body):
    type: Literal["custom"] = Field("custom", description="The server runs no tools itself.")
    name: str
    description: str = ""
    input_schema: JsonObject
    strict: bool = False


class ToolUseChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingConfig(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Integer | None = None
    display: Literal["summarized", "omitted"] = Field("summarized", description="The whole thought, or none of it.")


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: JsonObject = Field(alias="schema")


class OutputConfig(Body):
    format: OutputFormat | None = None


_EXAMPLE: JsonDict = {"max_tokens": 256, "messages": [{"role": "user", "content": "Why is the sky blue?"}]}


class CountRequest(MediaFields):
    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})
    refused = {
        "container": "the server runs no code",
        "mcp_servers": "the server runs no tools itself",
    }

    model: str | None = Field(None, description="Any name is served by the loaded model.")
    messages: Items[Turn] = Field(min_length=1, description="A last turn by the assistant is continued.")
    system: str | Items[PlainBlock] = ""
    tools: Items[ToolDefinition] = []
    tool_choice: ToolUseChoice = ToolUseChoice.model_validate({})
    thinking: ThinkingConfig | None = None

    def chat(self) -> Chat:
        messages = [Message("system", _parts(self.system, "system"))] if self.system else []
        for index, turn in enumerate(self.messages):
            messages += turn.translate(f"messages[{index}]")
        choice = self.tool_choice
        return Chat(
            tuple(messages),
            tuple(Tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools),
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            required_tool=required(choice.name, "tool_choice.name") if choice.type == "tool" else None,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            thinking=THINKS[self.thinking.type] if self.thinking else None,
            thinking_budget=self.thinking.budget_tokens if self.thinking else None,
            continue_final_message=prefilled(messages),
        )


class MessagesRequest(CountRequest):
    max_tokens: Integer = Field(description="Thought included.")
    stream: bool = False
    temperature: Number | None = None
    top_p: Number | None = None
    top_k: Integer | None = None
    stop_sequences: Items[str] = []
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = Field(None, description="The same as output_config.format.")

    def translate(self, id: str) -> Request:
        sampling = Sampling(
            max_tokens=self.max_tokens,
            max_tokens_must_fit=False,  # The field is required, so clients send a large number.
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            stop=stop_strings(self.stop_sequences),
        )
        output = (self.output_config and self.output_config.format) or self.output_format
        guide = Guide("json", output.schema_, "output_config.format.schema") if output else None
        return Request(self.chat(), sampling, guide, self.media(), id=id)
