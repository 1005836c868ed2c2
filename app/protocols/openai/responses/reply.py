"""What the Responses API answers with."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from app.protocols.common.errors import OpenAIErrorDetail
from app.protocols.common.logprobs import ScoredToken
from app.protocols.common.tool_catalog import Entry
from app.protocols.common.wire import Omitted, arguments_text
from app.protocols.openai.usage import CompletionTokensDetails, PromptTokensDetails
from engine import ToolCall

ItemStatus = Literal["in_progress", "completed", "incomplete"]
ResponseStatus = ItemStatus | Literal["cancelled"]


class OutputText(BaseModel):
    type: Literal["output_text"] = "output_text"
    text: str
    annotations: tuple[()] = ()
    logprobs: list[ScoredToken]


class ReasoningText(BaseModel):
    type: Literal["reasoning_text"] = "reasoning_text"
    text: str


class SummaryText(BaseModel):
    type: Literal["summary_text"] = "summary_text"
    text: str


class _Item(BaseModel):
    id: str
    status: ItemStatus


class _CallItem(_Item):
    call_id: str


class MessageItem(_Item):
    type: Literal["message"] = "message"
    role: Literal["assistant"] = "assistant"
    content: list[OutputText]


class ReasoningItem(_Item):
    type: Literal["reasoning"] = "reasoning"
    summary: list[SummaryText] = Field(description="The whole thought again, if `reasoning.summary` asks for one.")
    content: list[ReasoningText]


class FunctionCallItem(_CallItem):
    type: Literal["function_call"] = "function_call"
    name: str
    namespace: Omitted[str] = None
    arguments: str


class CustomCallItem(_CallItem):
    type: Literal["custom_tool_call"] = "custom_tool_call"
    name: str
    namespace: Omitted[str] = None
    input: str


class ClientCallItem(_CallItem):
    """A shell's has `action`, apply_patch's `operation`, and a search's `arguments` and `execution`."""

    type: Literal["shell_call", "local_shell_call", "apply_patch_call", "tool_search_call"]
    action: Omitted[dict[str, Any]] = None
    operation: Omitted[dict[str, Any]] = None
    arguments: Omitted[dict[str, Any]] = None
    execution: Omitted[Literal["client"]] = None


OutputItem = MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | ClientCallItem


def call_item(call: ToolCall, entry: Entry, id: str, status: ItemStatus) -> OutputItem:
    """In progress, it lacks the text that deltas will bring."""
    common: dict[str, Any] = {"id": id, "status": status, "call_id": call.id}
    named: dict[str, Any] = common | {"name": entry.name, "namespace": entry.namespace}
    arguments, done = dict(call.arguments), status != "in_progress"
    match entry.type:
        case "shell":
            return ClientCallItem(type="shell_call", action=arguments, **common)
        case "local_shell":
            return ClientCallItem(type="local_shell_call", action={"type": "exec", "env": {}, **arguments}, **common)
        case "apply_patch":
            return ClientCallItem(type="apply_patch_call", operation=arguments, **common)
        case "tool_search":
            return ClientCallItem(type="tool_search_call", arguments=arguments, execution="client", **common)
        case "custom":
            return CustomCallItem(input=arguments["input"] if done else "", **named)
    return FunctionCallItem(arguments=arguments_text(call) if done else "", **named)


class InputTokensDetails(PromptTokensDetails):
    cache_write_tokens: int


class ResponseUsage(BaseModel):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: CompletionTokensDetails
    total_tokens: int


class IncompleteDetails(BaseModel):
    reason: Literal["max_output_tokens"] = "max_output_tokens"


class ResponseObject(BaseModel):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    model: str
    status: ResponseStatus
    output: list[OutputItem]
    usage: ResponseUsage | None
    incomplete_details: IncompleteDetails | None
    error: None = None
    store: bool
    previous_response_id: str | None
    truncation: Literal["auto", "disabled"]
    instructions: str | None
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    metadata: dict[str, str]


class ResponseEvent(BaseModel):
    """Each type of event has some of these fields."""

    type: str
    sequence_number: int
    response: Omitted[ResponseObject] = None
    output_index: Omitted[int] = None
    item: Omitted[OutputItem] = None
    item_id: Omitted[str] = None
    content_index: Omitted[int] = None
    summary_index: Omitted[int] = None
    part: Omitted[OutputText | ReasoningText | SummaryText] = None
    delta: Omitted[str] = None
    text: Omitted[str] = None
    logprobs: Omitted[list[ScoredToken]] = None
    name: Omitted[str] = None
    arguments: Omitted[str] = None
    input: Omitted[str] = None
    code: Omitted[str] = None
    message: Omitted[str] = None
    error: Omitted[OpenAIErrorDetail] = Field(default=None, description="This key makes OpenAI's client raise.")


class DeletedResponse(BaseModel):
    id: str
    object: Literal["response"] = "response"
    deleted: bool = True


class InputTokens(BaseModel):
    object: Literal["response.input_tokens"] = "response.input_tokens"
    input_tokens: int
