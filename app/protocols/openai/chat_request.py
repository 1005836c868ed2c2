"""The body of a chat completion."""

from dataclasses import replace
from typing import Literal

from pydantic import ConfigDict, Field

from app.protocols.common.media_fields import MediaFields
from app.protocols.common.options import ThinkingOptions
from app.protocols.common.tools import ToolOptions
from app.protocols.common.wire import Integer, Items, logprob_count, unsupported
from app.protocols.openai.guides import GuideOptions
from app.protocols.openai.messages import ChatMessage, Content, translate_content
from app.protocols.openai.options import SamplingOptions
from engine import Chat, Message, Request


class ChatFields(MediaFields, ThinkingOptions, ToolOptions):
    """Everything that decides a chat's prompt."""

    messages: Items[ChatMessage] = []
    system: Content = Field("", description="A system message that goes before `messages`.")
    continue_final_message: bool = Field(False, description="Go on with the last message, which is the assistant's.")
    add_generation_prompt: bool = Field(True, description="It may be false only with continue_final_message.")

    def chat(self) -> Chat:
        if not (self.add_generation_prompt or self.continue_final_message):
            raise unsupported("add_generation_prompt", "it may be false only with continue_final_message")
        messages = [Message("system", translate_content(self.system, "system"))] if self.system else []
        messages += [message.translate(f"messages[{index}]") for index, message in enumerate(self.messages)]
        return self.with_tools(self.with_thinking(Chat(messages, continue_final_message=self.continue_final_message)))


class ChatRequest(GuideOptions, SamplingOptions, ChatFields):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Why is the sky blue?"}]}]}
    )
    refused = {
        "functions": "use tools",
        "function_call": "use tool_choice",
        "audio": "the model writes only text",
        "web_search_options": "the server runs no tools itself, so declare a function",
        "moderation": "the server has no moderation model",
        "echo": "a chat reply never repeats the prompt",
    }

    messages: Items[ChatMessage] = Field(min_length=1)
    max_completion_tokens: Integer | None = Field(None, description="Thought included. By default, the whole context.")
    max_tokens: Integer | None = Field(None, description="The same as max_completion_tokens. The lower one holds.")
    n: Integer = 1
    logprobs: bool = False
    top_logprobs: Integer | None = None
    prompt_logprobs: Integer | None = Field(None, description="Score the prompt, listing this many top tokens.")
    modalities: Items[Literal["text"]] = ["text"]
    include_reasoning: bool = Field(True, description="False leaves the thought out of the reply.")
    separate_reasoning: Literal[True] = True

    @property
    def limit(self) -> int | None:
        return min((each for each in (self.max_completion_tokens, self.max_tokens) if each is not None), default=None)

    def translate(self, id: str) -> Request:
        logprobs = logprob_count(self.logprobs, self.top_logprobs)
        sampling = self.sampling(self.limit, logprobs)
        if self.stream and self.prompt_logprobs is not None:
            raise unsupported("prompt_logprobs", "they cannot be streamed in a chat, so set stream to false")
        sampling = replace(sampling, prompt_logprobs=self.prompt_logprobs)
        return Request(self.chat(), sampling, self.guide(), self.media(), self.n, id, self.cache_salt)
