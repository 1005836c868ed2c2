"""The one request type that every protocol translates into."""

import io
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar, get_args

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from pydantic_core import from_json

from engine.errors import InvalidRequest

Modality = Literal["image", "audio", "video"]
Role = Literal["system", "user", "assistant", "tool"]
Json = Mapping[str, Any]

_Given = TypeVar("_Given")
_Kept = TypeVar("_Kept")
_Source = str | bytes | NDArray[np.float32]


class _Converted(Generic[_Given, _Kept]):
    """A dataclass's field that takes what people have at hand, and holds the one form that the engine reads."""

    def __init__(self, convert: Callable[[_Given], _Kept], default: Any = MISSING) -> None:
        self._convert, self._default = convert, default

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> _Kept:
        value: _Kept = self._default if instance is None else vars(instance)[self._name]
        return value

    def __set__(self, instance: object, value: _Given) -> None:
        vars(instance)[self._name] = self._convert(value)


def _file(source: str | bytes | Path) -> str | bytes:
    try:
        return source.read_bytes() if isinstance(source, Path) else source
    except OSError as error:
        raise InvalidRequest(f"Cannot read {error.filename}: {error.strerror}.") from error


def _source(source: _Source | Path | Image.Image) -> _Source:
    if not isinstance(source, Image.Image):
        return _file(source) if isinstance(source, Path) else source
    image = ImageOps.exif_transpose(source)
    if image.mode not in ("1", "L", "LA", "I;16", "P", "RGB", "RGBA"):  # Those that a PNG can hold.
        image = image.convert("RGBA")
    image.save(file := io.BytesIO(), "PNG", compress_level=0)
    return file.getvalue()


@dataclass(frozen=True, eq=False)
class Media:
    """An image, a sound or a video."""

    kind: Modality
    source: _Converted[_Source | Path | Image.Image, _Source] = _Converted(_source)
    """A file's bytes, a Path or a PIL image; for audio, mono samples at the model's rate; or a string that holds a data
    URI, bare base64, a URL or a path inside `Options.media_dir`."""
    where: str = "media"
    """The caller's name for this part, such as `messages[0].content[1]`, for error messages."""
    image_tokens: int | None = None
    """This image's own token budget, which outranks the request's."""
    may_be_audio: bool = False
    """If its bytes are a recording, it is heard after the rest of its message. Ollama takes one as an image."""


@dataclass(frozen=True, eq=False)
class Document:
    """A PDF, a Word file or a text file. One whose bytes are an image, a sound or a video is taken as Media."""

    source: _Converted[str | bytes | Path, str | bytes] = _Converted(_file)
    """As for Media."""
    name: str = ""
    """What the model is told that it is called."""
    where: str = "document"
    pictures: bool = False
    """Show every page of a PDF as a picture too, not only those that have more than plain text."""
    image_tokens: int | None = None


Part = str | Media | Document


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
    grammar: "Guide | None" = None
    """For a tool whose one parameter is the string `input`: the regex or grammar that it must match."""


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Mapping[str, Any]
    id: str = ""
    unparsed: str | None = None
    """For a past call whose arguments were no JSON object: their text, which the model is shown as it is."""

    @classmethod
    def parse(cls, name: str, arguments: Json | str, id: str = "") -> "ToolCall":
        """A past call, with its arguments as an object or as JSON."""
        if not isinstance(arguments, str):
            return cls(name, arguments, id)
        try:
            parsed = from_json(arguments.strip() or "{}", allow_inf_nan=False)
        except ValueError:
            parsed = None
        return cls(name, parsed, id) if isinstance(parsed, dict) else cls(name, {}, id, arguments)


_GivenPart = Part | Path | Image.Image | Json


def _content(content: str | Iterable[_GivenPart]) -> str | tuple[Part, ...]:
    return content if isinstance(content, str) else tuple(map(_part, content))


def _part(part: _GivenPart) -> Part:
    if isinstance(part, Part):
        return part
    if isinstance(part, Image.Image):
        return Media("image", part)
    if isinstance(part, Path):
        return Document(part, part.name, part.name)
    name = part["type"]
    if name.endswith("text"):
        return str(part["text"])
    if name == "file":
        return Document(part["file"]["file_data"], part["file"].get("filename", ""), "file")
    for kind in get_args(Modality):
        if kind in name:
            source = next(part[key] for key in (name, f"{kind}_url", "url") if key in part or key == "url")
            return Media(kind, source.get("url") or source["data"] if isinstance(source, Mapping) else source)
    raise InvalidRequest(f"A part has the type {name!r}. Use text, image_url, input_audio, video_url or file.")


@dataclass(frozen=True)
class Message:
    role: Role
    content: _Converted[str | Iterable[_GivenPart], str | tuple[Part, ...]] = _Converted(_content, ())
    """Text, or parts. A part may also be a Path, a PIL image or a dictionary in OpenAI's form."""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    """For a tool's result: the call it answers. Without it, `name` or the order of the calls decides."""
    name: str | None = None
    """Who speaks, which the model is told. For a tool's result: the tool."""

    @property
    def parts(self) -> tuple[Part, ...]:
        return (self.content,) if isinstance(self.content, str) else self.content

    @classmethod
    def joined(cls, messages: Sequence["Message"]) -> "Message":
        """Several of one speaker's as one, with a blank line between their texts."""
        if len(messages) == 1:
            return messages[0]
        parts = [part for message in messages if any(message.parts) for part in ("\n\n", *message.parts)]
        thought = "\n\n".join(message.reasoning for message in messages if message.reasoning)
        calls = tuple(call for message in messages for call in message.tool_calls)
        return replace(messages[0], content=parts[1:], reasoning=thought, tool_calls=calls)


def _messages(messages: str | Iterable[Message | Json]) -> tuple[Message, ...]:
    if isinstance(messages, str):
        return (Message("user", messages),)
    return tuple(item if isinstance(item, Message) else _message(item, at) for at, item in enumerate(messages))


def _message(fields: Json, at: int) -> Message:
    try:
        role: Role = "system" if fields["role"] == "developer" else fields["role"]
        if role not in get_args(Role):
            raise InvalidRequest(f"messages[{at}] has the role {role!r}. Use system, user, assistant or tool.")
        for name in ("images", "videos", "audios"):
            if fields.get(name):
                raise InvalidRequest(f"messages[{at}] has {name}. Put each one in its content, as a part.")
        calls = tuple(
            ToolCall.parse(call["function"]["name"], call["function"].get("arguments", {}), call.get("id", ""))
            for call in fields.get("tool_calls") or ()
        )
        content = (fields.get("content") or "") if calls else fields["content"]
        thought = fields.get("reasoning_content") or fields.get("reasoning") or ""
        return Message(role, content, thought, calls, fields.get("tool_call_id"), fields.get("name"))
    except (KeyError, TypeError, AttributeError) as error:
        problem = f"lacks {error}" if isinstance(error, KeyError) else "is not a message"
        raise InvalidRequest(f'messages[{at}] {problem}. Write {{"role": "user", "content": "Hi."}}.') from error


@dataclass(frozen=True)
class Chat:
    """A conversation for the model's own prompt format. Its text can never become a control token."""

    messages: _Converted[str | Iterable[Message | Json], tuple[Message, ...]] = _Converted(_messages)
    """Messages, or dictionaries in OpenAI's form. A string is one message from the user."""
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    required_tool: str | None = None
    """The one tool that must be called; it implies `required`."""
    parallel_tool_calls: bool = True
    thinking: bool | Literal["auto"] | None = None
    """None means the server's default, and `auto` that the model thinks if it can."""
    thinking_budget: int | None = None
    continue_final_message: bool = False
    truncate: bool = False
    """Leave the oldest turns out, with a notice, where the whole would be refused or leave the reply little room."""
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    """For the chat template, as in transformers. Google's reads `preserve_thinking`."""


@dataclass(frozen=True)
class RawPrompt:
    """A prompt that the caller has already formatted, as text or ids: control tokens count."""

    content: str | tuple[int, ...]
    media: tuple[Media, ...] = ()
    """One for each of the model's placeholders in `content`, in order within each kind."""
    add_bos: bool = True
    """Start with exactly one BOS token, if the model has one. False: `content` is the whole prompt, as it is."""


@dataclass(frozen=True)
class Sampling:
    """None means the model's default, from its generation_config.json."""

    max_tokens: int | None = None
    """None runs to the end of the context. 0, for a raw prompt or with `prompt_logprobs`, only reads the prompt."""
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
    penalty_window: int | None = None
    """The three penalties count this many of the latest tokens, whether of the prompt or of the reply."""


@dataclass(frozen=True)
class Guide:
    """What the answer must match. The thought stays free."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Mapping[str, Any] | str | tuple[str, ...]
    """A JSON schema, a pattern, the choices, or a grammar in GBNF or Lark."""
    where: str = "guide"
    """The caller's name for this field, for error messages."""
    strict: bool = True
    """False: what a schema asks and no grammar can enforce is shown to the model, with a notice."""


def _prompt(prompt: Chat | RawPrompt | str | Iterable[Message | Json]) -> Chat | RawPrompt:
    return prompt if isinstance(prompt, Chat | RawPrompt) else Chat(prompt)


@dataclass(frozen=True)
class Request:
    prompt: _Converted[Chat | RawPrompt | str | Iterable[Message | Json], Chat | RawPrompt] = _Converted(_prompt)
    """A string or a list of messages becomes a Chat."""
    sampling: Sampling = field(default_factory=Sampling)
    guide: Guide | None = None
    media: MediaOptions = field(default_factory=MediaOptions)
    n: int = 1
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    cache_salt: str = ""
    """Only requests with the same salt share cached prefixes."""
