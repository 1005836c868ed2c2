"""The one request type that every protocol translates into."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Modality = Literal["image", "audio", "video"]
Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True, eq=False)
class Media:
    """An image, a sound or a video."""

    kind: Modality
    source: str | bytes | NDArray[np.float32]
    """A data URI, bare base64, a URL or a path; a file's bytes; or, for audio, mono samples at the model's rate."""
    where: str = "media"
    """The caller's name for this part, such as `messages[0].content[1]`, for error messages."""
    image_tokens: int | None = None
    """This image's own token budget, which outranks the request's."""


@dataclass(frozen=True)
class MediaOptions:
    """None means the server's default."""

    image_tokens: int | None = None
    video_fps: float | None = None
    video_frames: int | None = None
    use_audio_in_video: bool | None = None


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    strict: bool = False


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Mapping[str, Any]
    id: str = ""


@dataclass(frozen=True)
class Message:
    role: Role
    content: str | tuple[str | Media, ...] = ()
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    """For a tool's result: the call it answers. Without it, `name` or the order of the calls decides."""
    name: str | None = None

    @property
    def parts(self) -> tuple[str | Media, ...]:
        return (self.content,) if isinstance(self.content, str) else self.content


@dataclass(frozen=True)
class Chat:
    """A conversation for the model's own prompt format. Its text can never become a control token."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    required_tool: str | None = None
    """The one tool that must be called; it implies `required`."""
    parallel_tool_calls: bool = True
    thinking: bool | None = None
    """None means the server's default."""
    thinking_budget: int | None = None
    continue_final_message: bool = False


@dataclass(frozen=True)
class RawPrompt:
    """A prompt that the caller has already formatted, as text or ids: control tokens count."""

    content: str | tuple[int, ...]
    media: tuple[Media, ...] = ()
    """One for each of the model's placeholders in `content`, in order within each kind."""


@dataclass(frozen=True)
class Sampling:
    """None means the model's default, from its generation_config.json."""

    max_tokens: int | None = None
    """None runs to the end of the context."""
    max_tokens_must_fit: bool = True
    """False: a `max_tokens` past the end of the context is not refused, and the reply ends there at the latest."""
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    """0 and -1 switch it off."""
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    include_stop: bool = False
    """Keep the matched stop string or token in the text."""
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    """False, for a raw prompt: the reply is not parsed, and its control tokens are spelled out in the text."""
    logprobs: int | None = None
    """None: no log-probabilities. N: the chosen token's and the N likeliest tokens'."""
    prompt_logprobs: int | None = None
    """The same for the prompt's own tokens."""
    prompt_logprobs_start: int = 0
    """The first position of the prompt that gets them."""


@dataclass(frozen=True)
class Guide:
    """What the answer must match. The thought stays free."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Mapping[str, Any] | str | tuple[str, ...]
    """A JSON schema, a pattern, the choices, or a grammar in GBNF or Lark."""
    where: str = "guide"
    """The caller's name for this field, for error messages."""


@dataclass(frozen=True)
class Request:
    prompt: Chat | RawPrompt
    sampling: Sampling = field(default_factory=Sampling)
    guide: Guide | None = None
    media: MediaOptions = field(default_factory=MediaOptions)
    n: int = 1
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
