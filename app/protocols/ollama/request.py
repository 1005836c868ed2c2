"""The bodies of /api/chat and /api/generate."""

from dataclasses import replace
from typing import Literal

from pydantic import ConfigDict, Field

from app.protocols.common.exchange import Exchange
from app.protocols.common.foreign_fields import IN_A_MESSAGE, IN_A_REQUEST
from app.protocols.common.media_fields import MediaFields
from app.protocols.common.messages import Attachments, PastToolCall, translate_calls, translate_role
from app.protocols.common.options import SamplingFields, ThinkingOptions
from app.protocols.common.tools import ToolOptions
from app.protocols.common.wire import (
    ANY_OBJECT,
    CacheSalt,
    Integer,
    Items,
    JsonObject,
    ModelName,
    Number,
    TokenIds,
    first,
    logprob_count,
    prefilled,
    unsupported,
)
from app.protocols.ollama.context import digests, recalled
from app.protocols.ollama.durations import Duration
from engine import Chat, Guide, InvalidRequest, Message, RawPrompt, Request, Sampling


class ModelOptions(SamplingFields):
    """What is left out comes from the model's generation_config.json."""

    num_predict: Integer = Field(-1, description="Negative: to the end of the context.")
    repeat_penalty: Number | None = None
    repeat_last_n: Integer = Field(64, description="The latest tokens that penalties count: 0 for none, -1 for all.")
    seed: Integer = Field(-1, description="-1: a fresh one.")

    def translate(self, logprobs: int | None) -> Sampling:
        sampling = replace(
            self.sampling(self.num_predict if self.num_predict >= 0 else None, logprobs),
            repetition_penalty=first(self.repeat_penalty, self.repetition_penalty),
            penalty_window=self.repeat_last_n if self.repeat_last_n > 0 else None,
            seed=None if self.seed == -1 else self.seed,
        )
        if self.repeat_last_n == 0:
            return replace(sampling, presence_penalty=0.0, frequency_penalty=0.0, repetition_penalty=1.0)
        return sampling


class OllamaMessage(Attachments):
    foreign = IN_A_MESSAGE

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    thinking: str = ""
    tool_calls: Items[PastToolCall] = []
    tool_name: str | None = None
    tool_call_id: str | None = None
    name: str | None = Field(None, description="Our addition: who speaks.")

    def translate(self, where: str) -> Message:
        calls = translate_calls(self.tool_calls, where)
        content = self.around(self.content, f"{where}.")
        name = (self.tool_name if self.role == "tool" else None) or self.name
        return Message(translate_role(self.role), content, self.thinking, calls, self.tool_call_id, name)


class OllamaRequest(MediaFields, ThinkingOptions):
    foreign = IN_A_REQUEST
    sampling_object = "options"

    model: ModelName = None
    stream: bool = True
    options: ModelOptions = ModelOptions.model_validate({})
    format: Literal["", "json"] | JsonObject = Field("", description="`json`, or a JSON schema.")
    system: str = ""
    truncate: bool = Field(True, description="Leave the oldest turns out where the context is too short.")
    keep_alive: Duration | None = Field(None, description="How long the model stays loaded once it is idle.")
    logprobs: bool = False
    top_logprobs: Integer | None = None
    cache_salt: CacheSalt = ""

    def request(self, prompt: Chat | RawPrompt, id: str) -> Request:
        schema = ANY_OBJECT if isinstance(self.format, str) else self.format
        guide = None if self.format == "" else Guide("json", schema, "format")
        sampling = self.options.translate(logprob_count(self.logprobs, self.top_logprobs))
        return Request(prompt, sampling, guide, self.media(), id=id, cache_salt=self.cache_salt)


class OllamaChatRequest(OllamaRequest, ToolOptions):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Why is the sky blue?"}], "stream": False}]
        }
    )

    messages: Items[OllamaMessage] = Field([], description="A last message by the assistant is continued.")

    @property
    def is_empty(self) -> bool:
        """Clients send such a request to load or unload a model."""
        return not self.messages

    def translate(self, exchange: Exchange) -> Request:
        messages = [Message("system", self.system)] if self.system else []
        messages += [message.translate(f"messages[{index}]") for index, message in enumerate(self.messages)]
        chat = Chat(messages, continue_final_message=prefilled(messages), truncate=self.truncate)
        return self.request(self.with_tools(self.with_thinking(chat)), exchange.id)


class OllamaGenerateRequest(Attachments, OllamaRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Why is the sky blue?", "stream": False}]})
    refused = {
        "suffix": "the model cannot fill in the middle",
        **dict.fromkeys(("width", "height", "steps"), "the model writes only text"),
        "template": "the model's own format is always used, so send a finished prompt with raw",
    }

    prompt: str = ""
    context: TokenIds = Field([], description="The last reply's `context`, to continue that conversation.")
    raw: bool = Field(False, description="No template is applied: control tokens and media placeholders count.")

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.attached())

    def translate(self, exchange: Exchange) -> Request:
        if self.raw:
            for name, given in (("system", self.system), ("think", self.thinks()), ("context", self.context)):
                if given:
                    raise unsupported(name, "with raw, write it into the prompt")
            return self.request(RawPrompt(self.prompt, self.attached()), exchange.id)
        turns = recalled(exchange.engine, self.context)
        if {digest for turn in turns for digest in turn.media} - set(digests(self.attached())):
            raise InvalidRequest(
                "context cannot hold the images of earlier turns. Send them again, or use /api/chat.", "context"
            )
        system = self.system or next((turn.system for turn in reversed(turns) if turn.system), "")
        messages = [Message("system", system)] if system else []
        for turn in turns:
            messages += Message("user", turn.user), Message("assistant", turn.assistant)
        messages.append(Message("user", self.around(self.prompt)))
        return self.request(self.with_thinking(Chat(messages, truncate=self.truncate)), exchange.id)
