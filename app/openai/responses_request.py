"""The body of a Responses API request."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Literal

from pydantic import ConfigDict, Field

from app.media_fields import MediaFields
from app.openai.guides import GuideOptions, ResponseFormat
from app.openai.messages import Content, translate_content, translate_role
from app.openai.options import SamplingOptions, ThinkingOptions
from app.openai.tools import ToolOptions
from app.wire import Body, Integer, Items, JsonObjectOrText, only_guide, required
from engine import Chat, Message, Request, ToolCall

_STATELESS = "the server stores nothing, so send the earlier items in input"


class ThoughtPart(Body):
    text: str


class InputItem(Body):
    """A message has `role` and `content`; a call `call_id`, `name` and `arguments`; a result `call_id` and `output`."""

    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    summary: Items[ThoughtPart] = Field([], description="A thought, if `content` does not hold it.")
    call_id: str | None = None
    name: str | None = None
    arguments: JsonObjectOrText = Field(default_factory=dict)
    output: Content | None = None

    def translate(self, where: str) -> Message:
        if self.type == "function_call":
            call = ToolCall(required(self.name, f"{where}.name"), self.arguments, self.call_id or "")
            return Message("assistant", tool_calls=(call,))
        if self.type == "function_call_output":
            output = translate_content(required(self.output, f"{where}.output"), f"{where}.output")
            return Message("tool", output, tool_call_id=self.call_id)
        if self.type == "reasoning":
            parts = self.content or self.summary
            thought = parts if isinstance(parts, str) else "\n".join(part.text or "" for part in parts)
            return Message("assistant", reasoning=thought)
        content = translate_content(required(self.content, f"{where}.content"), f"{where}.content")
        return Message(translate_role(required(self.role, f"{where}.role")), content)


class TextOptions(Body):
    format: ResponseFormat | None = None


class ResponsesRequest(GuideOptions, MediaFields, ThinkingOptions, ToolOptions, SamplingOptions):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "Why is the sky blue?"}]})
    refused = {
        **SamplingOptions.refused,
        "previous_response_id": _STATELESS,
        "conversation": _STATELESS,
        "prompt": "the server stores no prompts, so use instructions and input",
        "background": "the server stores nothing, so wait for the reply or stream it",
        "context_management": "a prompt is never shortened",
        "moderation": "the server has no moderation model",
    }

    input: str | Items[InputItem]
    instructions: str | None = None
    max_output_tokens: Integer | None = Field(None, description="Thought included. By default, the whole context.")
    text: TextOptions | None = None
    truncation: Literal["auto", "disabled"] = Field("disabled", description="`auto` leaves the oldest turns out.")
    include: Items[str] = Field([], description="`message.output_text.logprobs` is the one value with an effect.")
    top_logprobs: Integer | None = None
    metadata: dict[str, str] = Field({}, fail_fast=True, description="Returned as it is.")

    @property
    def logprobs(self) -> int | None:
        return self.top_logprobs or (0 if "message.output_text.logprobs" in self.include else None)

    def chat(self) -> Chat:
        messages = [Message("system", self.instructions)] if self.instructions else []
        if isinstance(self.input, str):
            messages.append(Message("user", self.input))
        else:
            messages += _joined(item.translate(f"input[{index}]") for index, item in enumerate(self.input))
        chat = Chat(
            messages, thinking=self.thinks(), thinking_budget=self.thinking_budget(), truncate=self.truncation == "auto"
        )
        return self.with_tools(chat)

    def translate(self, id: str) -> Request:
        guides = [*self.guides(), *(self.text.format.guides("text.format") if self.text and self.text.format else ())]
        sampling = self.sampling(self.max_output_tokens, self.logprobs)
        return Request(self.chat(), sampling, only_guide(guides), self.media(), id=id)


def _joined(items: Iterable[Message]) -> Iterator[Message]:
    """A thought, text and calls are separate items here, and one assistant message to the model."""
    for role, group in itertools.groupby(items, lambda item: item.role):
        run = list(group)
        if role != "assistant" or len(run) == 1:
            yield from run
        else:
            parts = tuple(part for item in run for part in item.parts)
            calls = tuple(call for item in run for call in item.tool_calls)
            yield Message(role, parts, "".join(item.reasoning for item in run), calls)
