"""The bodies of /api/chat and /api/generate."""

import base64
import re
from typing import Literal

from pydantic import ConfigDict, Field

from app.exchange import Exchange
from app.media_fields import MediaFields
from app.ollama.context import recalled
from app.openai.messages import PastToolCall, translate_calls, translate_role
from app.openai.options import Effort
from app.openai.tools import FunctionTool, Toolbox
from app.wire import (
    ADAPTERS,
    ANY_OBJECT,
    Body,
    Integer,
    Items,
    JsonObject,
    Number,
    TokenIds,
    logprob_count,
    prefilled,
    stop_strings,
    unsupported,
)
from engine import Chat, Guide, Media, Message, RawPrompt, Request, Sampling


class ModelOptions(Body):
    """What is left out comes from the model's generation_config.json."""

    refused = {"mirostat": "use top_k, top_p or min_p"}

    num_predict: Integer = Field(-1, description="Negative: to the end of the context.")
    temperature: Number | None = None
    top_k: Integer | None = None
    top_p: Number | None = None
    min_p: Number | None = None
    presence_penalty: Number = 0.0
    frequency_penalty: Number = 0.0
    repeat_penalty: Number | None = None
    repeat_last_n: Integer = Field(64, description="The latest tokens that penalties count: 0 for none, -1 for all.")
    seed: Integer = Field(-1, description="-1: a fresh one.")
    stop: str | Items[str] = []
    typical_p: Number = Field(1.0, description="Only 1, which is off.")
    tfs_z: Number = Field(1.0, description="Only 1, which is off.")

    def sampling(self, logprobs: int | None) -> Sampling:
        for name in ("typical_p", "tfs_z"):
            if getattr(self, name) != 1:
                raise unsupported(f"options.{name}", "use top_k, top_p or min_p")
        off = self.repeat_last_n == 0
        return Sampling(
            max_tokens=self.num_predict if self.num_predict >= 0 else None,
            max_tokens_must_fit=False,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            presence_penalty=0.0 if off else self.presence_penalty,
            frequency_penalty=0.0 if off else self.frequency_penalty,
            repetition_penalty=1.0 if off else self.repeat_penalty,
            penalty_window=self.repeat_last_n if self.repeat_last_n > 0 else None,
            seed=None if self.seed == -1 else self.seed,
            stop=stop_strings(self.stop),
            logprobs=logprobs,
        )


class WithImages(Body):
    images: Items[str] = Field([], description="Base64 or URLs. Also a video, a WAV in base64 or a data:audio/ URI.")

    def attached(self, prefix: str = "") -> tuple[Media, ...]:
        return tuple(
            Media("audio" if _is_audio(data) else "image", data, f"{prefix}images[{index}]")
            for index, data in enumerate(self.images)
        )

    def around(self, text: str, prefix: str = "") -> str | tuple[str | Media, ...]:
        """Images go before the text and audio after it, as the model was trained."""
        media = self.attached(prefix)
        images, audio = ([item for item in media if item.kind == kind] for kind in ("image", "audio"))
        return (*images, *([text] if text else []), *audio) if media else text


def _is_audio(data: str) -> bool:
    """Ollama has no field for audio: its clients put a WAV file among the images."""
    if data.startswith("data:audio/"):
        return True
    try:
        head = base64.b64decode(data[:16])
    except ValueError:
        return False
    return head.startswith(b"RIFF") and head.endswith(b"WAVE")


class OllamaMessage(WithImages):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    thinking: str = ""
    tool_calls: Items[PastToolCall] = []
    tool_name: str | None = None
    tool_call_id: str | None = None

    def translate(self, where: str) -> Message:
        calls = translate_calls(self.tool_calls, where)
        content = self.around(self.content, f"{where}.")
        return Message(translate_role(self.role), content, self.thinking, calls, self.tool_call_id, self.tool_name)


class OllamaRequest(MediaFields):
    refused = ADAPTERS

    model: str | None = Field(None, description="Any name is served by the loaded model.")
    stream: bool = True
    options: ModelOptions = ModelOptions.model_validate({})
    format: Literal["", "json"] | JsonObject = Field("", description="`json`, or a JSON schema.")
    think: bool | Effort | None = None
    truncate: bool = Field(True, description="Leave the oldest turns out where the context is too short.")
    keep_alive: Number | str = Field(-1, description="The model is never unloaded.")
    logprobs: bool = False
    top_logprobs: Integer | None = None

    @property
    def unloads(self) -> bool:
        """A duration of zero, such as 0 or `0s`."""
        return re.fullmatch(r"[+-]?[0.]+[a-zµ]{0,2}", str(self.keep_alive)) is not None

    def thinks(self) -> bool | None:
        return self.think != "none" if isinstance(self.think, str) else self.think

    def request(self, prompt: Chat | RawPrompt, id: str) -> Request:
        schema = ANY_OBJECT if isinstance(self.format, str) else self.format
        guide = None if self.format == "" else Guide("json", schema, "format")
        sampling = self.options.sampling(logprob_count(self.logprobs, self.top_logprobs))
        return Request(prompt, sampling, guide, self.media(), id=id)


class OllamaChatRequest(OllamaRequest):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Why is the sky blue?"}], "stream": False}]
        }
    )

    messages: Items[OllamaMessage] = Field([], description="A last message by the assistant is continued.")
    tools: Items[FunctionTool] = []

    def translate(self, exchange: Exchange) -> Request | None:
        """None for the empty request by which clients ask Ollama to load a model."""
        if not self.messages:
            return None
        messages = tuple(message.translate(f"messages[{index}]") for index, message in enumerate(self.messages))
        chat = Chat(
            messages, thinking=self.thinks(), continue_final_message=prefilled(messages), truncate=self.truncate
        )
        toolbox = Toolbox(self.tools)
        exchange.notices += toolbox.notices
        return self.request(toolbox.offered(chat), exchange.id)


class OllamaGenerateRequest(WithImages, OllamaRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Why is the sky blue?", "stream": False}]})
    refused = {
        **ADAPTERS,
        "suffix": "the model cannot fill in the middle",
        "template": "the model's own format is always used, so send a finished prompt with raw",
    }

    prompt: str = ""
    system: str = ""
    context: TokenIds = Field([], description="The last reply's, to go on with that talk.")
    raw: bool = Field(False, description="No template is applied: control tokens and media placeholders count.")

    def translate(self, exchange: Exchange) -> Request | None:
        if not (self.prompt or self.images):
            return None
        if self.raw:
            for name, given in (("system", self.system), ("think", self.thinks()), ("context", self.context)):
                if given:
                    raise unsupported(name, "with raw, write it into the prompt")
            return self.request(RawPrompt(self.prompt, self.attached()), exchange.id)
        turns = recalled(exchange.engine, self.context)
        if any(turn.media for turn in turns):
            exchange.notices.append("The images of earlier turns are not in context. Use /api/chat to keep them.")
        system = self.system or next((turn.system for turn in reversed(turns) if turn.system), "")
        messages = [Message("system", system)] if system else []
        for turn in turns:
            messages += Message("user", turn.user), Message("assistant", turn.assistant)
        messages.append(Message("user", self.around(self.prompt)))
        return self.request(Chat(messages, thinking=self.thinks(), truncate=self.truncate), exchange.id)
