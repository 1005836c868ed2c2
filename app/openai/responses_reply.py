"""What the Responses API answers with."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from app.errors import OpenAIErrorDetail
from app.openai.usage import CompletionTokensDetails, PromptTokensDetails, TokenLogprob
from app.wire import Omitted

ItemStatus = Literal["in_progress", "completed", "incomplete"]
ResponseStatus = ItemStatus | Literal["cancelled"]


class OutputText(BaseModel):
    type: Literal["output_text"] = "output_text"
    text: str
    annotations: tuple[()] = ()
    logprobs: list[TokenLogprob]


class ReasoningText(BaseModel):
    type: Literal["reasoning_text"] = "reasoning_text"
    text: str


class MessageItem(BaseModel):
    type: Literal["message"] = "message"
    id: str
    status: ItemStatus
    role: Literal["assistant"] = "assistant"
    content: list[OutputText]


class ReasoningItem(BaseModel):
    type: Literal["reasoning"] = "reasoning"
    id: str
    status: ItemStatus
    summary: tuple[()] = ()
    content: list[ReasoningText]


class FunctionCallItem(BaseModel):
    type: Literal["function_call"] = "function_call"
    id: str
    status: ItemStatus
    call_id: str
    name: str
    arguments: str


OutputItem = MessageItem | ReasoningItem | FunctionCallItem


class InputTokensDetails(PromptTokensDetails):
    cache_write_tokens: int = 0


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
    store: Literal[False] = False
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
    part: Omitted[OutputText | ReasoningText] = None
    delta: Omitted[str] = None
    text: Omitted[str] = None
    logprobs: Omitted[list[TokenLogprob]] = None
    name: Omitted[str] = None
    arguments: Omitted[str] = None
    code: Omitted[str] = None
    message: Omitted[str] = None
    error: Omitted[OpenAIErrorDetail] = Field(default=None, description="This key makes OpenAI's client raise.")


class InputTokens(BaseModel):
    object: Literal["response.input_tokens"] = "response.input_tokens"
    input_tokens: int
